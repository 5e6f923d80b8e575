"""The attention layers and GINEConv, in pairs of the stock one and ours."""

import pytest
import torch

from tests.helpers.pyg.graphs import EDGES, NODES, WIDTH, edges, features

stock = pytest.importorskip("torch_geometric.nn")

from torch_tfops import pyg  # noqa: E402

GATS = ["GATConv", "GATv2Conv"]
ATTENTION = [*GATS, "TransformerConv"]
LAYERS = [*ATTENTION, "GINEConv"]
each_layer = pytest.mark.parametrize("name", LAYERS)


def both(name, channels=WIDTH, **options):
    """The stock layer, and ours with its state."""

    def build(module):
        if name == "GINEConv":
            return module.GINEConv(torch.nn.Linear(WIDTH, 3), **options).double()
        return getattr(module, name)(channels, 3, **{"heads": 2, **options}).double()

    theirs, ours = build(stock), build(pyg)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def sample(nodes=NODES, count=EDGES):
    return features(nodes), edges(nodes, nodes, count), features(count, width=2)

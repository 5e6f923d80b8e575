"""PyG's layers, unedited, give their eager values and gradients under the backend."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tests.helpers.backend.messages import each
from tests.helpers.inductor_graphs import Compiled
from torch_tfops._backend import compile_graph

conv = pytest.importorskip("torch_geometric.nn.conv")
layers = pytest.importorskip("tests.helpers.backend.layers")
pytestmark = pytest.mark.native


def assert_trains_as_eagerly(compiled, layer, args):
    tensors = tree_leaves([args, [*layer.parameters()]])
    leaves = [x for x in tensors if x.requires_grad]

    def outcome(function):
        outs = tree_leaves(function(*args))
        loss = sum(out.sin().sum() for out in outs)
        return outs, torch.autograd.grad(loss, leaves, materialize_grads=True)

    assert_close(outcome(compiled), outcome(layer))


def test_every_layer_is_listed():
    classes = {x for x in vars(conv).values() if isinstance(x, type)}
    names = {name.split()[0] for name in (*layers.LAYERS, *layers.LEFT_OUT)}
    assert {x.__name__ for x in classes} == names


@each(layers.LAYERS, ["GCNConv", "GATConv", "SAGEConv with max"])
def test_a_layer(name):
    layer, draw = layers.build(name)
    compiled = Compiled(layer, asked=True, fullgraph=False)
    assert_trains_as_eagerly(compiled, layer, draw())
    assert compiled.our_ops


@each(["ChebConv", "GATConv", "GCNConv", "GraphConv with max", "SAGEConv", "TransformerConv"], [])
def test_one_graph_of_dynamic_sizes(name):
    layer, draw = layers.build(name)
    compiled = Compiled(layer, asked=True, dynamic=True)
    for _ in range(2):
        assert_trains_as_eagerly(compiled, layer, draw())
    assert "_segment_gather_reduce" in compiled.our_ops


@each(layers.LAYERS, [])
def test_generated_code(name):
    torch.compiler.reset()
    layer, draw = layers.build(name)
    assert_trains_as_eagerly(torch.compile(layer, backend=compile_graph), layer, draw())

"""Layers that share a graph group it once, and never use a grouping that is out of date."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.helpers.pyg.graphs import EDGES, NODES, WIDTH, assert_all_agree, edges, features

torch_geometric = pytest.importorskip("torch_geometric")

from torch_geometric import nn as stock  # noqa: E402

from torch_tfops import pyg  # noqa: E402
from torch_tfops.segment._ids._primitives import Group  # noqa: E402


@pytest.fixture
def groupings(monkeypatch):
    """A weak reference to each grouping that is made."""
    made, original = [], Group.op

    def recording(*args):
        order, ends = original(*args)
        made.append(weakref.ref(order))
        return order, ends

    monkeypatch.setattr(Group, "op", recording)
    return made


def both(name):
    theirs, ours = (getattr(module, name)(WIDTH, WIDTH).double() for module in (stock, pyg))
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize(
    ("names", "convert"),
    [
        (["SAGEConv", "GraphConv", "TransformerConv"], torch.clone),
        (["GATConv", "GATv2Conv"], torch.clone),
        (["GCNConv", "GCNConv"], torch.clone),
        (["GATConv", "GATv2Conv"], torch_geometric.EdgeIndex),
        (["GATConv", "GATConv"], torch_geometric.utils.to_torch_csr_tensor),
    ],
)
def test_a_graph_is_grouped_once_in_each_direction(names, convert, groupings):
    layers, pairs = [both(name)[1] for name in names], edges()
    pairs[:, 0] = NODES - 1
    graph = convert(pairs)

    def model(x):
        for layer in layers:
            x = layer(x, graph)
        return x

    with torch.inference_mode():
        model(features(NODES))
    assert len(groupings) == 1
    for _ in range(2):
        model(features(NODES)).sum().backward()
    assert len(groupings) == 2


def in_inference_mode(graph):
    with torch.inference_mode():
        graph[1] = graph[1].flip(0)


@pytest.mark.parametrize("name", ["SAGEConv", "GCNConv", "GATConv", "TransformerConv"])
@pytest.mark.parametrize(
    "change",
    [
        lambda graph: graph[0].copy_(graph[1].roll(1)),
        lambda graph: graph.numpy()[1].sort(),
        lambda graph: graph.data[1].fill_(2),
        lambda graph: graph.set_(edges(count=EDGES + 1)),
        in_inference_mode,
    ],
)
def test_a_change_in_place_is_noticed(name, change):
    layers, x, graph = both(name), features(NODES), edges()
    assert_all_agree(layers, x, graph)
    change(graph)
    assert_all_agree(layers, x, graph)


def test_one_tensor_serves_other_sizes_and_directions():
    layers, graph = both("GATConv"), edges()
    for nodes in range(NODES, NODES + 3):
        for layer in layers:
            layer.flow = ["source_to_target", "target_to_source"][nodes % 2]
        assert_all_agree(layers, features(nodes), graph)
        assert_all_agree(both("SAGEConv"), features(nodes), graph)


def test_neither_the_edges_nor_the_returned_ones_alter_a_gradient_later():
    (theirs, ours), x, graph = both("GATConv"), features(NODES), edges()
    expected = torch.autograd.grad(theirs(x, graph).sin().sum(), x)
    out, (looped, _) = ours(x, graph, return_attention_weights=True)
    looped.zero_(), graph.zero_()
    assert_close(torch.autograd.grad(out.sin().sum(), x), expected)


def test_checkpointing_and_transforms_leave_nothing_behind():
    layers, x, graph = both("GATv2Conv"), features(NODES), edges()
    expected = torch.autograd.grad(layers[0](x, graph).sum(), x)
    assert_close(torch.func.grad(lambda x: layers[1](x, graph).sum())(x), expected[0])
    out = checkpoint(layers[1], x, graph, use_reentrant=False)
    assert_close(torch.autograd.grad(out.sum(), x), expected)
    assert_all_agree(layers, x, graph)


def test_a_grouping_dies_with_its_graph(groupings):
    layer, graph = both("SAGEConv")[1], edges()
    layer(features(NODES), graph)
    assert groupings[0]() is not None
    del graph
    gc.collect()
    assert [order() for order in groupings] == [None, None]


def test_two_checkpointed_layers_with_learned_weights():
    """Only the second layer's rows need a gradient, so only it groups the edges by source."""
    layers, x, graph = both("GraphConv"), features(NODES).detach(), edges()
    weights = features(width=EDGES)

    def gradient(layer):
        hidden = checkpoint(layer, x, graph, weights, use_reentrant=False)
        out = checkpoint(layer, hidden, graph, weights, use_reentrant=False)
        return torch.autograd.grad(out.sin().sum(), weights)

    assert_close(gradient(layers[1]), gradient(layers[0]))


@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "GATConv", "TransformerConv"])
def test_a_negative_target_is_an_error(name):
    layer, x, graph = both(name)[1], features(NODES), edges()
    graph[1, 3] = -1
    with pytest.raises(IndexError, match="a target must not be negative, got -1"):
        layer(x, graph)
    with pytest.raises(IndexError):
        torch.vmap(layer, (None, 0))(x, torch.stack([edges(), graph]))
    torch.compiler.reset()
    with pytest.raises(IndexError):
        torch.compile(layer, backend="eager", fullgraph=True)(x, graph)


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize("aggr", ["mul", "std"])
@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "GCNConv", "TransformerConv"])
def test_gradients_through_a_coo_matrix(name, aggr):
    layers = [getattr(module, name)(WIDTH, WIDTH, aggr=aggr).double() for module in (stock, pyg)]
    layers[1].load_state_dict(layers[0].state_dict())
    pairs = edges().unique(dim=1)
    x, values = features(NODES), torch.rand(pairs.shape[1]).double()
    # PyG's normalisation has no gradient in a matrix's values.
    inputs = [x] if name == "GCNConv" else [x, values.requires_grad_()]

    def gradients(layer):
        matrix = torch.sparse_coo_tensor(pairs, values, (NODES, NODES)).coalesce()
        out = layer(layer(x, matrix), matrix)
        return out, torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)

    assert_close(gradients(layers[1]), gradients(layers[0]))


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_an_uncoalesced_matrix_is_not_taken_for_a_coalesced_one():
    layers, x = both("GraphConv"), features(NODES)
    matrix = torch.sparse_coo_tensor(edges(), torch.rand(EDGES).double(), (NODES, NODES))
    assert_close(layers[1](x, matrix), layers[0](x, matrix.coalesce()))
    assert not matrix.is_coalesced()
    with pytest.raises(RuntimeError, match="uncoalesced"):
        pyg.GraphConv(WIDTH, WIDTH, aggr="mul").double()(x, matrix)


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_edge_features_in_a_coo_matrix_get_their_gradient(aggr):
    pairs, x = edges().unique(dim=1), features(NODES)
    values = features(pairs.shape[1])

    def gradients(module):
        matrix = torch.sparse_coo_tensor(pairs, values, (NODES, NODES, WIDTH)).coalesce()
        layer = module.GINEConv(torch.nn.Identity(), aggr=aggr).double()
        return torch.autograd.grad(layer(layer(x, matrix), matrix).sin().sum(), (x, values))

    assert_close(gradients(pyg), gradients(stock))

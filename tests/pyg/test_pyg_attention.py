"""The fused attention layers and GINEConv, beside the stock ones."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.pyg.attention import ATTENTION, GATS, LAYERS, both, each_layer, sample
from tests.helpers.pyg.graphs import (
    EDGES,
    NODES,
    WIDTH,
    Shapes,
    assert_all_agree,
    edges,
    features,
    with_gradients,
)

torch_geometric = pytest.importorskip("torch_geometric")

from torch_geometric import EdgeIndex, utils  # noqa: E402
from torch_geometric import nn as stock  # noqa: E402
from torch_geometric.explain.algorithm.utils import set_masks  # noqa: E402

from torch_tfops import pyg  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse")


@pytest.fixture
def fused(monkeypatch):
    """Fails a test in which one of our layers leaves the messages to PyG."""

    def refuse(*args, **options):
        raise AssertionError("not fused")

    for name in LAYERS:
        original = getattr(stock, name).message
        monkeypatch.setattr(getattr(pyg, name), "message", functools.wraps(original)(refuse), False)


@each_layer
def test_signatures_and_states_are_pygs(name):
    theirs, ours = both(name, edge_dim=2)
    assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))
    for method in "__init__", "forward":
        found, expected = (
            [(p.name, p.default) for p in inspect.signature(getattr(x, method)).parameters.values()]
            for x in (ours, theirs)
        )
        assert found == expected


OPTIONS = {
    "GATConv": [{"residual": True, "bias": False}, {"channels": (WIDTH, WIDTH)}],
    "GATv2Conv": [{"residual": True, "concat": False}, {"share_weights": True}],
    "TransformerConv": [{"beta": True}, {"root_weight": False, "bias": False}],
    "GINEConv": [{"eps": 0.3, "train_eps": True}],
}
for _name in LAYERS:
    OPTIONS[_name] += [{}, {"aggr": "mean"}, {"flow": "target_to_source"}]
for _name in ATTENTION:
    OPTIONS[_name] += [{"heads": 1}, {"concat": False}, {"dropout": 0.5}]
for _name in GATS:
    OPTIONS[_name] += [{"add_self_loops": False}, {"negative_slope": 0}, {"aggr": "max"}]
    OPTIONS[_name] += [{"fill_value": x} for x in (2.0, "add", "max", "mul", torch.ones(1) / 2)]


@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize(
    ("name", "options"), [(name, x) for name in LAYERS for x in OPTIONS[name]], ids=str
)
def test_values_and_gradients(name, options):
    x, graph, _ = sample()
    shown = {} if name == "GINEConv" else {"return_attention_weights": True}
    for edge_dim in None, 2, 5:
        layers = both(name, edge_dim=edge_dim, **options)
        has_rows = edge_dim or name == "GINEConv"
        rows = [features(EDGES, width=edge_dim or WIDTH)] if has_rows else []
        assert_all_agree(layers, x, graph, *rows)
        assert_all_agree(layers, x, graph, *rows, **shown)
    assert_all_agree(layers, x, graph[:, :0], rows[0][:0])
    assert_close(*(layer.eval()(x, graph, *rows) for layer in layers))


@pytest.mark.usefixtures("fused")
@each_layer
def test_bipartite_graphs(name):
    layers = both(name, (WIDTH, WIDTH), edge_dim=2)
    x, graph, rows = features(NODES), edges(targets=5), features(EDGES, width=2)
    assert_all_agree(layers, (x, features(5)), graph, rows)
    if name in ("GATConv", "GINEConv"):
        assert_all_agree(layers, (x, None), graph, rows)
        assert_all_agree(layers, (x, None), graph, rows, size=(NODES, 6))
        assert_all_agree(layers, (x, None), graph, rows, size=(NODES, graph[1].max() + 3))
        with pytest.raises(ValueError, match="but expected size 8"):
            layers[1]((x, features(5)), graph, rows, size=(8, 5))
    if name != "GINEConv":
        layers = both(name, (WIDTH, 6))
        assert_all_agree(layers, (x, features(12, width=6)), edges(targets=12))


@pytest.mark.usefixtures("fused")
@each_layer
def test_other_forms_of_a_graph(name):
    x, graph = features(NODES), edges().unique(dim=1).contiguous()
    rows = features(graph.shape[1], width=2)
    layers = both(name, edge_dim=2)
    known = EdgeIndex(graph, sparse_size=(NODES, NODES))
    for form in EdgeIndex(graph), known, known.sort_by("col")[0]:
        assert_all_agree(layers, x, form, rows)
    assert_close(layers[1](x, graph.int(), rows), layers[0](x, graph, rows))
    assert_close(layers[1](x, graph.T.contiguous().T, rows), layers[0](x, graph, rows))
    matrix = torch.sparse_coo_tensor(graph, rows.detach(), (NODES, NODES, 2)).coalesce()
    assert_all_agree(layers, x, matrix)


@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("convert", [utils.to_torch_coo_tensor, utils.to_torch_csr_tensor])
def test_sparse_matrices(name, convert):
    layers, x = both(name, dropout=0.3), features(NODES)
    for receivers in x, features(5):
        matrix = convert(edges(NODES, len(receivers)).flip(0), size=(len(receivers), NODES))
        assert_all_agree(layers, (x, receivers), matrix)
        assert_all_agree(layers, (x, receivers), matrix, return_attention_weights=True)


@pytest.mark.usefixtures("fused")
def test_gine_takes_batches_and_a_gat_takes_one_feature_as_a_vector():
    layers, graph = both("GINEConv"), edges()
    for rows in features(EDGES), features(2, 3, EDGES):
        assert_all_agree(layers, features(2, 3, NODES), graph, rows)
    for name in GATS:
        assert_all_agree(both(name, edge_dim=1), features(NODES), graph, features(width=EDGES))


@pytest.mark.usefixtures("fused")
@each_layer
def test_no_nodes_and_one_node(name):
    layers = both(name, edge_dim=2)
    for count in 0, 1:
        graph = torch.zeros(2, count, dtype=torch.int64)
        assert_all_agree(layers, features(count), graph, features(count, width=2))


def test_attention_by_arithmetic():
    layer = pyg.GATConv(1, 1, bias=False)
    weights = {"lin.weight": [[1.0]], "att_src": [[[1.0]]], "att_dst": [[[0.0]]]}
    layer.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    x = torch.tensor([[1.0], [3.0]]).log()
    out, (graph, shares) = layer(x, torch.tensor([[1, 0], [0, 0]]), return_attention_weights=True)
    assert graph.tolist() == [[1, 0, 1], [0, 0, 1]]
    assert_close(shares.flatten(), torch.tensor([0.75, 0.25, 1]))
    assert_close(out, x[1] * torch.tensor([[0.75], [1]]))


@each_layer
def test_no_row_is_built_for_each_edge(name):
    def largest(layer):
        # GATv2 cannot avoid projecting edge features, and GINE has them in any case.
        rows = {"GATv2Conv": [], "GINEConv": [torch.randn(200, WIDTH).double()]}
        with Shapes() as shapes:
            with_gradients(layer, features(NODES), graph, *rows.get(name, [features(200, width=2)]))
        return max(shape.numel() for shape in shapes.seen if shape != (200, 1, WIDTH))

    graph, (theirs, ours) = edges(count=200), both(name, edge_dim=2 if name != "GINEConv" else None)
    assert largest(pickle.loads(pickle.dumps(copy.deepcopy(ours)))) <= 2 * (200 + NODES)
    assert largest(theirs) >= 4 * 180


@each_layer
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_pyg_serves_hooks_patches_explainers_and_other_aggregations(name, flow):
    def check(change, **options):
        layers = both(name, edge_dim=2, flow=flow, **options)
        for layer in layers:
            change(layer)
        assert_all_agree(layers, *arguments)

    arguments, mask = sample(), torch.randn(EDGES)
    check(lambda layer: None, aggr="std")
    check(lambda layer: layer.register_message_forward_hook(lambda _, inputs, out: out.square()))
    if flow == "source_to_target":  # against it, PyG's explained layers swap a pair's parts
        check(lambda layer: set_masks(layer, mask, arguments[1]))
    if name in GATS:
        check(lambda layer: layer.register_edge_update_forward_hook(lambda _, x, out: out.square()))
    if name in ATTENTION:
        check(lambda layer: layer.lin_edge.register_forward_hook(lambda _, x, out: out.tanh()))
        check(lambda layer: layer.lin_edge.register_full_backward_hook(lambda _, x, y: (-x[0],)))
        check(lambda layer: squash(layer.lin_edge))


def squash(module):
    forward = module.forward
    module.forward = lambda x: forward(x).tanh()


def test_pyg_is_told_the_size_of_a_gats_result():
    layers = both("GATConv", aggr="std")
    assert_all_agree(layers, (features(5), None), edges(5, NODES), size=(5, NODES))
    graph = EdgeIndex(edges(NODES, 5), sparse_size=(NODES, 5))
    assert_all_agree(both("GATConv"), (features(NODES), None), graph)


@pytest.mark.parametrize("name", ATTENTION)
def test_lazy_sizes_and_to_hetero(name):
    class Model(torch.nn.Module):
        def __init__(self, module):
            super().__init__()
            options = {"add_self_loops": False} if name in GATS else {}
            self.layer = getattr(module, name)((-1, -1), 3, edge_dim=-1, **options)

        def forward(self, x, edge_index, edge_attr):
            return self.layer(x, edge_index, edge_attr)

    x = {"user": torch.randn(NODES, 2), "item": torch.randn(5, 6)}
    graph = {("user", "buys", "item"): edges(NODES, 5), ("item", "suits", "user"): edges(5, NODES)}
    arguments = x, graph, {kind: torch.randn(EDGES, 2) for kind in graph}
    ours, theirs = (
        stock.to_hetero(Model(module), (list(x), list(graph))) for module in (pyg, stock)
    )
    first = ours(*arguments)
    theirs.load_state_dict(ours.state_dict())
    assert_close([first, ours(*arguments)], [theirs(*arguments)] * 2)


@each_layer
def test_bad_edges_and_features_are_refused(name):
    (x, graph, rows), (_, layer) = sample(), both(name, edge_dim=2)
    for row, node in (0, NODES), (1, NODES), (0, -1):
        bad = graph.clone()
        bad[row, 3] = node
        with pytest.raises(IndexError, match=f"has {node} at position 3"):
            layer(x, bad, rows)
    with pytest.raises((RuntimeError, IndexError), match=r"size|shape"):
        layer(x, graph, rows[:5])

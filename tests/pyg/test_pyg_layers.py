"""PyTorch Geometric's layers with our aggregations, and our fused layers, beside the stock ones."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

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

from torch_geometric import EdgeIndex  # noqa: E402
from torch_geometric import nn as stock  # noqa: E402

from torch_tfops import pyg  # noqa: E402

LAYERS = ["SAGEConv", "GraphConv", "GINConv", "GCNConv"]
AGGREGATIONS = {
    "add": pyg.SumAggregation,
    "mean": pyg.MeanAggregation,
    "min": pyg.MinAggregation,
    "max": pyg.MaxAggregation,
    "mul": pyg.MulAggregation,
    "std": pyg.StdAggregation,
}


def build(module, name, **options):
    torch.manual_seed(1)
    sizes = [torch.nn.Linear(WIDTH, 3)] if name == "GINConv" else [WIDTH, 3]
    return getattr(module, name)(*sizes, **options).double()


def ways(name, aggr, **options):
    """The stock layer, the same with `aggr=` switched, and the fused one."""
    return (
        build(stock, name, aggr=aggr, **options),
        build(stock, name, aggr=AGGREGATIONS[aggr](), **options),
        build(pyg, name, aggr=aggr, **options),
    )


@pytest.mark.parametrize("aggr", AGGREGATIONS)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_values_and_gradients(name, aggr, flow):
    layers, graph = ways(name, aggr, flow=flow), edges()
    weights = torch.rand(EDGES, dtype=torch.float64, requires_grad=True)
    for x in features(NODES), features(2, NODES):
        assert_all_agree(layers, x, graph)
        assert_all_agree(layers, x, graph[:, :0])
        if name in ("GraphConv", "GCNConv"):
            assert_all_agree(layers, x, graph, weights)


@pytest.mark.parametrize("aggr", ["mean", "max", "std"])
@pytest.mark.parametrize("name", LAYERS[:3])
def test_bipartite_graphs(name, aggr):
    layers, graph, x = ways(name, aggr), edges(targets=5), features(NODES)
    assert_all_agree(layers, (x, features(5)), graph)
    assert_all_agree(layers, (x, None), graph, size=(NODES, 6))
    assert_all_agree(layers, (x, None), graph)
    for layer in layers:
        with pytest.raises(ValueError, match="size 5 in dimension -2, but expected size 6"):
            layer((x, features(5)), graph, size=(NODES, 6))
        with pytest.raises(ValueError, match="size 9 in dimension -2, but expected size 8"):
            layer((x, None), graph, size=(8, 5))


@pytest.mark.parametrize("aggr", ["mean", "std"])
def test_the_projected_rows_are_sent_against_the_flow(aggr):
    layers = ways("SAGEConv", aggr, project=True, flow="target_to_source")
    assert_all_agree(layers, features(NODES), edges())


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize("name", LAYERS)
def test_other_forms_of_a_graph(name):
    layers = [layer.float() for layer in ways(name, "add")]  # PyG's sorted form takes no float64
    x, graph = features(NODES).float(), edges().unique(dim=1).contiguous()
    known = EdgeIndex(graph, sparse_size=(NODES, NODES))
    for form in EdgeIndex(graph), known, known.sort_by("col")[0]:
        assert_all_agree(layers, x, form)
    assert_close(layers[2](x, graph.int()), layers[0](x, graph))
    weights = torch.rand(graph.shape[1])
    assert_all_agree(layers, x, torch_geometric.utils.to_torch_csr_tensor(graph, weights, NODES))
    with pytest.raises(ValueError, match="size '2' in the first dimension"):
        layers[2].propagate(graph.T, x=x)


@pytest.mark.parametrize(
    ("name", "aggr"), [*zip(LAYERS, ["mul", "mean", "add", "max"], strict=True)]
)
def test_fused_layers_build_no_row_for_each_edge(name, aggr):
    def builds_rows(layer):
        with Shapes() as shapes:
            with_gradients(layer, features(NODES), edges(count=100))
        return any(len(shape) == 2 and shape[0] > 50 and shape[1] > 1 for shape in shapes.seen)

    theirs, switched, fused = ways(name, aggr)
    restored = pickle.loads(pickle.dumps(copy.deepcopy(fused)))
    assert builds_rows(theirs)
    assert not any(map(builds_rows, [fused, restored, build(pyg, name, aggr=switched.aggr_module)]))


@pytest.mark.parametrize("aggrs", [["mean", "max", "sum"], ["mean", "std"]], ids=str)
def test_several_aggregations(aggrs):
    options = {"mode": "proj", "mode_kwargs": {"in_channels": WIDTH, "out_channels": 5}}
    layers = [build(module, "SAGEConv", aggr=aggrs, aggr_kwargs=options) for module in (stock, pyg)]
    assert_all_agree(layers, features(NODES), edges())


def test_layers_that_have_no_fused_form():
    x, graph = features(NODES), edges()
    assert_all_agree(ways_without_fusion("GATConv", "add", heads=2), x, graph)
    # This one compares its `aggr` with "mean".
    layers = ways_without_fusion("FastRGCNConv", "mean", num_relations=2)
    assert_all_agree(layers, x, graph, torch.randint(2, (EDGES,)))


def ways_without_fusion(name, aggr, **options):
    return [build(stock, name, aggr=choice, **options) for choice in (aggr, AGGREGATIONS[aggr]())]


@pytest.mark.parametrize("stage", ["message", "aggregate", "propagate"])
def test_hooks_still_run(stage):
    layers = ways("SAGEConv", "mean")
    for layer in layers:
        getattr(layer, f"register_{stage}_forward_hook")(lambda layer, inputs, out: out.square())
    assert_all_agree(layers, features(NODES), edges())


@pytest.mark.parametrize("patches", [False, True])
def test_a_hook_on_the_aggregation_or_a_patched_method_still_runs(patches):
    layers = ways("SAGEConv", "mean")
    for layer in layers:
        if patches:
            layer.message = lambda x_j: x_j.square()
        else:
            layer.aggr_module.register_forward_hook(lambda module, inputs, out: out.square())
    assert_all_agree(layers, features(NODES), edges())


def test_an_explainers_mask_still_applies():
    layers, graph, mask = ways("SAGEConv", "mean"), edges(), torch.randn(EDGES)
    for layer in layers:
        torch_geometric.explain.algorithm.utils.set_masks(layer, mask, graph)
    assert_all_agree(layers, features(NODES), graph)


def test_a_subclass_keeps_its_own_messages():
    class Doubling(pyg.SAGEConv):
        propagate = pyg.SAGEConv.propagate

        def message(self, x_j):
            return 2 * x_j

    layer, x, graph = Doubling(WIDTH, 3), features(NODES), edges()
    assert_close(layer.propagate(graph, x=x), build(stock, "SAGEConv").propagate(graph, (2 * x, x)))


def test_to_hetero():
    class Model(torch.nn.Module):
        def __init__(self, module):
            super().__init__()
            self.layer = build(module, "SAGEConv")

        def forward(self, x, edge_index):
            return self.layer(x, edge_index)

    x = {"user": features(NODES), "item": features(5)}
    graph = {("user", "buys", "item"): edges(NODES, 5), ("item", "suits", "user"): edges(5, NODES)}
    models = (stock.to_hetero(Model(module), (list(x), list(graph))) for module in (pyg, stock))
    assert_close(*(model(x, graph) for model in models))


def test_autocast():
    x, graph = torch.randn(NODES, WIDTH), edges()
    with torch.autocast("cpu", torch.bfloat16):
        for name in "SAGEConv", "GCNConv":
            theirs, *ours = (layer.float()(x, graph) for layer in ways(name, "mean"))
            assert_close(ours, [theirs] * 2)


@pytest.mark.parametrize(
    ("name", "aggr", "backend"),
    [
        ("SAGEConv", "mean", "aot_eager"),
        *[
            pytest.param(name, aggr, "inductor", marks=pytest.mark.exhaustive)
            for name, aggr in zip(LAYERS, ["std", "mean", "max", "add"], strict=True)
        ],
    ],
)
def test_one_compiled_graph_serves_every_size(name, aggr, backend):
    theirs, *ours = ways(name, aggr)
    for layer in ours:
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
        for nodes, count, stance in (NODES, EDGES, "default"), (12, 31, "fail_on_recompile"):
            weights = [torch.rand(count).double().requires_grad_()] * (name == "GraphConv")
            with torch.compiler.set_stance(stance):
                assert_all_agree([theirs, compiled], features(nodes), edges(count=count), *weights)

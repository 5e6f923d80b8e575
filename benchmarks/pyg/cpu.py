"""Times a training step of PyTorch Geometric models: stock, with `aggr=` switched, and fused."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric import nn as stock
from torch_geometric.utils import to_torch_csr_tensor

from benchmarks import harness
from benchmarks.figures import Figure
from benchmarks.segment.gather_workloads import random_ids
from torch_tfops import pyg

NODES, EDGES, WIDTH, CLASSES = 100_000, 1_000_000, 64, 16
HEADS, EDGE_WIDTH, SMALL_NODES = 8, 8, 600

ATTENTION = "GATConv", "GATv2Conv", "TransformerConv"
AGGREGATIONS = {"sum": pyg.SumAggregation, "mean": pyg.MeanAggregation, "max": pyg.MaxAggregation}

# Functions of the module that has the class, the output's width and `aggr`.
Layer = Callable[[Any, int, Any], nn.Module]


def attention(name: str, **options: Any) -> Layer:
    """Eight heads in the hidden layer, and one in the last, as in the paper on GATs."""

    def layer(module: Any, width: int, aggr: Any) -> nn.Module:
        heads = HEADS if width == WIDTH else 1
        return getattr(module, name)(WIDTH, width // heads, heads, aggr=aggr, **options)

    return layer


LAYERS: dict[str, Layer] = {
    "SAGEConv": lambda module, width, aggr: module.SAGEConv(WIDTH, width, aggr),
    "GINConv": lambda module, width, aggr: module.GINConv(nn.Linear(WIDTH, width), aggr=aggr),
    "GCNConv": lambda module, width, aggr: module.GCNConv(WIDTH, width, cached=True, aggr=aggr),
    "GraphConv": lambda module, width, aggr: module.GraphConv(WIDTH, width, aggr),
    "GINEConv": lambda module, width, aggr: module.GINEConv(
        nn.Linear(WIDTH, width), edge_dim=EDGE_WIDTH, aggr=aggr
    ),
    **{name: attention(name) for name in ATTENTION},
    **{f"{name} with edge features": attention(name, edge_dim=EDGE_WIDTH) for name in ATTENTION},
}
CASES = [("SAGEConv", "mean"), ("SAGEConv", "max"), *((name, "sum") for name in list(LAYERS)[1:])]


def training_step(
    layers: nn.ModuleList, x: Tensor, graph: Callable[[], tuple[Tensor, ...]], labels: Tensor
) -> harness.Contender:
    optimizer = torch.optim.Adam(layers.parameters(), lr=0)  # so that every step is the same

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        hidden, edges = x, graph()
        for layer in layers[:-1]:
            hidden = layer(hidden, *edges).relu()
        loss = functional.cross_entropy(layers[-1](hidden, *edges), labels)
        loss.backward()
        optimizer.step()
        return [loss.detach(), *(parameter.grad for parameter in layers.parameters())]

    return step


def random_graph(nodes: int) -> Tensor:
    """Both ends are skewed. No edge repeats, so that a sparse matrix is the same graph."""
    count = nodes * EDGES // NODES
    draws = count * (11 if nodes == NODES else 20) // 10
    ends = [random_ids(draws, nodes, skewed=True) for _ in range(2)]
    pairs = (ends[0] * nodes + ends[1]).unique()
    pairs = pairs[torch.randperm(len(pairs))[:count]]
    assert len(pairs) == count
    return torch.stack([pairs // nodes, pairs % nodes])


def cases(wanted: str, nodes: int = NODES) -> Iterator[harness.Case]:
    """A small graph is new in each step, as a batch would be."""
    torch.manual_seed(0)
    edge_index = random_graph(nodes)
    matrix = to_torch_csr_tensor(edge_index.flip(0), size=nodes)
    x, labels = torch.randn(nodes, WIDTH), torch.randint(CLASSES, (nodes,))
    edge_attr = torch.randn(edge_index.shape[1], EDGE_WIDTH)

    for layer, aggr in CASES:
        if wanted not in (name := f"{layer}, {aggr}"):
            continue
        rest = [edge_attr] * (layer == "GINEConv" or layer.endswith("edge features"))

        def edges(rest: list[Tensor] = rest) -> tuple[Tensor, ...]:
            return edge_index if nodes == NODES else edge_index.clone(), *rest

        ways: dict[str, Any] = {"stock": (stock, aggr, edges), harness.OURS: (pyg, aggr, edges)}
        if nodes == NODES:
            ways["aggr="] = stock, AGGREGATIONS[aggr](), edges
        # GCNConv would normalise a matrix differently, and the later layers never multiply by one.
        if nodes == NODES and layer in ("SAGEConv", "GINConv"):
            ways["stock, CSR"] = stock, aggr, lambda: (matrix,)
        steps = {}
        for way, (module, option, graph) in ways.items():
            torch.manual_seed(1)
            layers = [LAYERS[layer](module, width, option) for width in (WIDTH, CLASSES)]
            steps[way] = training_step(nn.ModuleList(layers), x, graph, labels)
        yield harness.Case(name, 0, steps)


@functools.cache
def measure(options: harness.Options) -> dict[str, dict[str, dict[str, float]]]:
    """By case, unit and way. One run fills every table."""
    found = {}
    for case in cases(options.wanted):
        harness.check_agreement(case)
        seconds = harness.race(case.contenders, min(options.rounds, 3), drops_slow_peers=False)
        found[case.name] = {
            "ms": {way: 1e3 * time for way, time in seconds.items()},
            "MB": {way: harness.peak_megabytes(step) for way, step in case.contenders.items()},
        }
    return found


def figures(way: str, peer: str, unit: str, options: harness.Options) -> Iterator[Figure]:
    for name, by_unit in measure(options).items():
        if peer in (amounts := by_unit[unit]):
            yield Figure(name, amounts[way], peer, amounts[peer], unit)


# For time, and for memory.
TARGETS = {
    "fused layers": ("1.5, and 3 for GATConv", "2 for GATConv"),
    "aggr= alone": ("1.5", ""),
}
TABLES = [
    *(
        harness.Table(
            f"{what}, {title}",
            functools.partial(figures, way, peer, unit),
            TARGETS.get(title, ("", ""))[unit == "MB"],
        )
        for what, unit in [("PyG step", "ms"), ("Peak memory of a PyG step", "MB")]
        for title, way, peer in [
            ("fused layers", harness.OURS, "stock"),
            ("aggr= alone", "aggr=", "stock"),
            ("fused beside CSR", harness.OURS, "stock, CSR"),
        ]
    ),
    harness.table_of(
        f"PyG step on {SMALL_NODES} nodes",
        functools.partial(cases, nodes=SMALL_NODES),
        "no case slower",
    ),
]

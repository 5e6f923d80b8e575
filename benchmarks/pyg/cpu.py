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

AGGREGATIONS = {"sum": pyg.SumAggregation, "mean": pyg.MeanAggregation, "max": pyg.MaxAggregation}

# Functions of the module that has the class, the output's width and `aggr`.
LAYERS: dict[str, Callable[[Any, int, Any], nn.Module]] = {
    "SAGEConv": lambda module, width, aggr: module.SAGEConv(WIDTH, width, aggr),
    "GINConv": lambda module, width, aggr: module.GINConv(nn.Linear(WIDTH, width), aggr=aggr),
    "GCNConv": lambda module, width, aggr: module.GCNConv(WIDTH, width, cached=True, aggr=aggr),
}
CASES = [("SAGEConv", "mean"), ("SAGEConv", "max"), ("GINConv", "sum"), ("GCNConv", "sum")]


def training_step(
    layers: nn.ModuleList, x: Tensor, graph: Tensor, labels: Tensor
) -> harness.Contender:
    optimizer = torch.optim.Adam(layers.parameters(), lr=0)  # so that every step is the same

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        hidden = x
        for layer in layers[:-1]:
            hidden = layer(hidden, graph).relu()
        loss = functional.cross_entropy(layers[-1](hidden, graph), labels)
        loss.backward()
        optimizer.step()
        return [loss.detach(), *(parameter.grad for parameter in layers.parameters())]

    return step


def cases(wanted: str) -> Iterator[harness.Case]:
    torch.manual_seed(0)
    # Both ends are skewed. No edge repeats, so that the sparse matrix is the same graph.
    ends = [random_ids(EDGES * 11 // 10, NODES, skewed=True) for _ in range(2)]
    pairs = (ends[0] * NODES + ends[1]).unique()
    pairs = pairs[torch.randperm(len(pairs))[:EDGES]]
    assert len(pairs) == EDGES
    edge_index = torch.stack([pairs // NODES, pairs % NODES])
    matrix = to_torch_csr_tensor(edge_index.flip(0), size=NODES)
    x, labels = torch.randn(NODES, WIDTH), torch.randint(CLASSES, (NODES,))

    for layer, aggr in CASES:
        if wanted not in (name := f"{layer}, {aggr}"):
            continue
        ways = {
            "stock": (stock, aggr, edge_index),
            "aggr=": (stock, AGGREGATIONS[aggr](), edge_index),
            harness.OURS: (pyg, aggr, edge_index),
        }
        if layer != "GCNConv":  # which would normalise a matrix differently
            ways["stock, CSR"] = stock, aggr, matrix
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


TABLES = [
    harness.Table(
        f"{what}, {title}", functools.partial(figures, way, peer, unit), target * (unit == "ms")
    )
    for what, unit in [("PyG step", "ms"), ("Peak memory of a PyG step", "MB")]
    for title, way, peer, target in [
        ("fused layers", harness.OURS, "stock", "1.5"),
        ("aggr= alone", "aggr=", "stock", "1.5"),
        ("fused beside CSR", harness.OURS, "stock, CSR", ""),
    ]
]

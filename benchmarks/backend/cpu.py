"""Times a training step of stock graph layers: eagerly, under Inductor, and under our backend."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor.utils import fresh_cache
from torch_geometric import nn as stock

from benchmarks import harness
from benchmarks.figures import OTHER_SHAPES, Figure
from benchmarks.harness import OURS
from benchmarks.segment.gather_workloads import random_ids
from torch_tfops.scatter import scatter_mean

WIDTH, RELATIONS = 64, 32
LARGE, SMALL = (100_000, 1_000_000), (600, 3_000)  # nodes and edges
BACKENDS = {OURS: "tfops", "Inductor": "inductor"}


class Relational(nn.Module):
    """A recommender's layer on a knowledge graph, written for torch_scatter."""

    def __init__(self) -> None:
        super().__init__()
        self.relations = nn.Parameter(torch.randn(RELATIONS, WIDTH))

    def forward(self, x: Tensor, edge_index: Tensor, types: Tensor) -> Tensor:
        sources, targets = edge_index
        return scatter_mean(x[sources] * self.relations[types], targets, 0, dim_size=x.shape[0])


class Unfused(Relational):
    """Plain Inductor fuses the drop-in too, so its peer is the same layer in torch's ops."""

    def forward(self, x: Tensor, edge_index: Tensor, types: Tensor) -> Tensor:
        sources, targets = edge_index
        sums = torch.zeros_like(x).index_add_(0, targets, x[sources] * self.relations[types])
        sizes = x.new_zeros(x.shape[0]).index_add_(0, targets, x.new_ones(targets.shape[0]))
        return sums / sizes.clamp(min=1).unsqueeze(1)


LAYERS: dict[str, Callable[[], nn.Module]] = {
    "GCNConv, cached": lambda: stock.GCNConv(WIDTH, WIDTH, cached=True),
    "SAGEConv, mean": lambda: stock.SAGEConv(WIDTH, WIDTH),
    "SAGEConv, max": lambda: stock.SAGEConv(WIDTH, WIDTH, "max"),
    "GINConv": lambda: stock.GINConv(nn.Linear(WIDTH, WIDTH)),
    "GATConv, 4 heads": lambda: stock.GATConv(WIDTH, WIDTH // 4, 4),
    "ChebConv, K=3": lambda: stock.ChebConv(WIDTH, WIDTH, 3),
    "SGConv, K=2": lambda: stock.SGConv(WIDTH, WIDTH, 2),
    "ARMAConv": lambda: stock.ARMAConv(WIDTH, WIDTH, act=nn.Tanh()),
    "LGConv": stock.LGConv,
    "GatedGraphConv, 2 layers": lambda: stock.GatedGraphConv(WIDTH, 2),
    "scatter_mean of relations": Relational,
}
# Most of these build a row for each edge in any case.
OTHER_LAYERS: dict[str, Callable[[], nn.Module]] = {
    # The gradient of its keys' bias would be nothing but rounding, which no two runs share.
    "TransformerConv, 4 heads": lambda: stock.TransformerConv(WIDTH, WIDTH // 4, 4, bias=False),
    "GATv2Conv, 4 heads": lambda: stock.GATv2Conv(WIDTH, WIDTH // 4, 4),
    "ResGatedGraphConv": lambda: stock.ResGatedGraphConv(WIDTH, WIDTH),
    "EdgeConv, mean": lambda: stock.EdgeConv(nn.Linear(2 * WIDTH, WIDTH), "mean"),
}


def contenders(make: Callable[[], nn.Module], nodes: int, edges: int) -> dict[str, Any]:
    torch.manual_seed(0)
    x, grad = torch.randn(nodes, WIDTH, requires_grad=True), torch.randn(nodes, WIDTH)
    graph = [torch.stack([random_ids(edges, nodes), random_ids(edges, nodes)])]
    graph += [random_ids(edges, RELATIONS)] * (make is Relational)

    def step(way: str) -> harness.Contender:
        torch.manual_seed(1)
        layer = Unfused() if make is Relational and way == "Inductor" else make()
        if getattr(layer, "cached", False):
            layer(x, *graph)
        model = torch.compile(layer, backend=BACKENDS[way]) if way in BACKENDS else layer

        def run() -> list[Tensor]:
            out = model(x, *graph)
            grads = torch.autograd.grad(out, [x, *layer.parameters()], grad, allow_unused=True)
            return [out.detach(), *(each for each in grads if each is not None)]

        return run

    torch.compiler.reset()
    return {way: step(way) for way in (*BACKENDS, "eager")}


def _first_step_seconds(step: harness.Contender, is_cold: bool) -> float:
    with fresh_cache() if is_cold else contextlib.nullcontext():
        start = time.perf_counter()
        step()
        return time.perf_counter() - start


@functools.cache
def _load_the_compiler() -> None:
    for step in contenders(lambda: stock.GraphConv(WIDTH, WIDTH), *SMALL).values():
        step()


@functools.cache
def measure(name: str, size: tuple[int, int], rounds: int) -> dict[str, dict[str, float]]:
    """By unit and way. The small graphs also serve to time a compilation with an empty cache."""
    _load_the_compiler()
    steps, is_cold = (
        contenders((LAYERS | OTHER_LAYERS)[name], *size),
        size == SMALL and name in LAYERS,
    )
    found = {"s": {way: _first_step_seconds(steps[way], is_cold) for way in BACKENDS}}
    harness.check_agreement(harness.Case(name, 0, steps))
    seconds = harness.race(steps, rounds if size == SMALL else min(rounds, 3), 0.05)
    found["ms"] = {way: 1e3 * each for way, each in seconds.items()}
    return found | {"MB": {way: harness.peak_megabytes(step) for way, step in steps.items()}}


def figures(
    layers: dict[str, Any], size: tuple[int, int], unit: str, options: harness.Options
) -> Iterator[Figure]:
    for name in (name for name in layers if options.wanted in name):
        amounts = dict(measure(name, size, options.rounds)[unit])
        ours, peer = amounts.pop(OURS), min(amounts, key=amounts.__getitem__)
        yield Figure(name, ours, peer, amounts[peer], unit)


_LARGE, _SMALL = "Stock graph layers", f"Stock graph layers on {SMALL[0]} nodes"
TABLES = [
    harness.Table(title, functools.partial(figures, *what), target)
    for title, *what, target in [
        (_LARGE, LAYERS, LARGE, "ms", "3"),
        ("Peak memory of stock graph layers", LAYERS, LARGE, "MB", "2"),
        (_SMALL, LAYERS, SMALL, "ms", "no case slower than under Inductor"),
        ("Compiling stock graph layers", LAYERS, SMALL, "s", "no case under 0.83"),
        (_LARGE + OTHER_SHAPES, OTHER_LAYERS, LARGE, "ms", "no case slower than under Inductor"),
        (_SMALL + OTHER_SHAPES, OTHER_LAYERS, SMALL, "ms", "no case slower than under Inductor"),
    ]
]

"""Times `nn.EmbeddingBag` beside torch's: a training step with its optimiser, and inference."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks import harness
from benchmarks.figures import Figure
from benchmarks.segment.gather_workloads import random_ids

LAYERS = {harness.OURS: tfops.nn.EmbeddingBag, "torch": torch.nn.EmbeddingBag}
OPTIMISERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD": torch.optim.SGD,
    "Adagrad": functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
    "SparseAdam": torch.optim.SparseAdam,
}
BATCHES = 4  # that take turns, so that no step finds the rows of the last in the cache


class Workload(NamedTuple):
    optimiser: str | None
    mode: str = "sum"
    skewed: bool = False
    sparse: bool = True
    weighted: bool = False
    rows: int = 1_000_000
    width: int = 64
    bag_size: int = 20  # on average

    def name(self, bags: int) -> str:
        kind = "skewed " * self.skewed + "weighted " * self.weighted + self.mode
        step = f", {'' if self.sparse else 'dense '}{self.optimiser}" if self.optimiser else ""
        return f"{kind}, {bags} bags of {self.bag_size} from {self.rows}x{self.width}{step}"

    def batch(self, bags: int) -> tuple[Any, ...]:
        length = bags * self.bag_size
        offsets = torch.searchsorted(random_ids(length, bags).sort().values, torch.arange(bags))
        weights = torch.rand(length) if self.weighted else None
        return random_ids(length, self.rows, self.skewed), offsets, weights


STEPS = [
    Workload("SGD"),
    Workload("SGD", "mean", skewed=True),
    Workload("SGD", weighted=True, rows=100_000, width=32),
    Workload("Adagrad", skewed=True),
    Workload("SparseAdam", "mean", rows=100_000),
    Workload("SGD", "mean", sparse=False, rows=100_000),
    Workload("SGD", "max", sparse=False, rows=100_000),
]
INFERENCE = [Workload(None), Workload(None, "mean", skewed=True), Workload(None, "max")]


def stepper(layer: Any, workload: Workload, batches: list[Any], grad: Tensor) -> Callable[[], Any]:
    turns = itertools.cycle(batches)
    if workload.optimiser is None:
        layer.requires_grad_(False)
        return lambda: layer(*next(turns))
    optimiser = OPTIMISERS[workload.optimiser](layer.parameters(), lr=1e-3)

    def step() -> Tensor:
        optimiser.zero_grad()
        layer(*next(turns)).backward(grad)
        optimiser.step()
        return layer.weight

    return step


def measure(workloads: list[Workload], bags: int, options: harness.Options) -> Iterator[Figure]:
    for workload in workloads:
        if options.wanted not in (name := workload.name(bags)):
            continue
        torch.manual_seed(0)
        table = torch.rand(workload.rows, workload.width)
        grad = torch.rand(bags, workload.width) + 0.5  # no sum cancels, which Adam would magnify
        batches = [workload.batch(bags) for _ in range(BATCHES)]
        sparse = workload.sparse and workload.optimiser is not None
        steps = {}
        for key, kind in LAYERS.items():
            layer = kind(workload.rows, workload.width, mode=workload.mode, sparse=sparse)
            layer.load_state_dict({"weight": table})
            steps[key] = stepper(layer, workload, batches, grad)
        if not torch.allclose(steps[harness.OURS](), steps["torch"](), 1e-4, 1e-5):
            raise AssertionError(f"{name}: torch disagrees with {harness.OURS}")
        ours, theirs = harness.race(steps, options.rounds).values()
        yield Figure(name, ours * 1e3, "torch", theirs * 1e3)


TABLES = [
    harness.Table(title, functools.partial(measure, workloads, bags), target)
    for title, workloads, bags, target in [
        ("Embedding steps, large batches", STEPS, 16_384, "2"),
        ("Embedding steps, 256 bags", STEPS, 256, "no case slower"),
        ("Embedding inference, large batches", INFERENCE, 16_384, ""),
        ("Embedding inference, 256 bags", INFERENCE, 256, ""),
    ]
]

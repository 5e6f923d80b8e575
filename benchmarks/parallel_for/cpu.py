"""Times per-example gradients and Jacobians, beside the loops that they replace."""

from collections.abc import Iterator

import torch

import torch_tfops as tfops
from benchmarks import harness
from benchmarks.harness import OURS, Case
from examples import per_example


def _per_example_gradients(size: int) -> Case:
    model, batch = per_example.RegionClassifier(), per_example.make_batch(size)
    contenders = {
        OURS: lambda: per_example.vectorized_gradients(model, batch),
        "loop": lambda: per_example.looped_gradients(model, batch),
    }
    return Case(f"per-example gradients, batch {size}", 0, contenders)


def _jacobian() -> Case:
    x = torch.randn(1, 16, 16, 4, requires_grad=True)
    y = tfops.max_pool2d(tfops.softsign(x), 3, 2, "SAME")
    jacobian = torch.no_grad()(tfops.jacobian)
    contenders = {OURS: lambda: jacobian(y, [x]), "loop": lambda: jacobian(y, [x], use_pfor=False)}
    return Case(f"jacobian, {y.numel()} x {x.numel()}", 0, contenders)


def cases(wanted: str) -> Iterator[Case]:
    every = _per_example_gradients(256), _per_example_gradients(32), _jacobian()
    return (case for case in every if wanted in case.name)


TABLES = [harness.table_of("Parallel for, beside a loop", cases, "10 at batch 256")]

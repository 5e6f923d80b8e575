"""The shapes and inputs on which the unsorted segment reductions are timed."""

from typing import NamedTuple

import torch
from torch import Tensor


class Workload(NamedTuple):
    reduction: str
    rows: int
    width: int
    segments: int
    ids: str = "uniform"
    with_backward: bool = True


CORE = [
    Workload("sum", 500_000, 64, 50_000),
    Workload("max", 500_000, 64, 50_000),
    Workload("prod", 500_000, 64, 50_000),
    Workload("mean", 500_000, 64, 50_000, "skewed"),
    Workload("sum", 5_000_000, 1, 100_000, with_backward=False),
    Workload("max", 500_000, 32, 16, with_backward=False),
    Workload("sum", 10_000, 16, 2_700, "skewed", with_backward=False),
]

OTHER_SHAPES = [
    Workload(reduction, rows, width, rows // 10, ids)
    for width, rows in {1: 4_000_000, 3: 2_000_000, 12: 1_000_000, 75: 200_000, 300: 50_000}.items()
    for reduction, ids in [("sum", "uniform"), ("mean", "sorted"), ("max", "skewed")]
]


def make_inputs(workload: Workload) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    _, rows, width, segments, kind, _ = workload
    position = torch.rand(rows, dtype=torch.float64)
    ids = (segments * (position**4 if kind == "skewed" else position)).long()
    if kind == "skewed":
        ids = torch.randperm(segments)[ids]
    return torch.randn(rows, width).squeeze(1), ids.sort().values if kind == "sorted" else ids

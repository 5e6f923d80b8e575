"""The workloads of the unsorted segment reductions."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks import harness, segment_peers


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


def cases(workloads: list[Workload], wanted: str) -> Iterator[harness.Case]:
    for workload in workloads:
        reduction, rows, width, segments, kind, with_backward = workload
        for backward in (False, True) if with_backward else (False,):
            name = f"{reduction} {rows}x{width} into {segments}, {kind}" + ", backward" * backward
            if wanted not in name:
                continue
            data, ids = make_inputs(workload)
            grad = torch.randn(segments, *data.shape[1:])
            moved = data.nbytes + ids.nbytes + grad.nbytes
            if backward:  # a nonlinear reduction also reads its input and result again
                moved += moved + (data.nbytes + grad.nbytes) * (reduction in ("max", "prod"))
            found = segment_peers.contenders(
                reduction, data, ids, segments, grad if backward else None
            )
            yield harness.Case(name, moved, found)


def report_overhead_and_growth(rounds: int) -> None:
    def seconds(workload: Workload) -> float:
        reduce = getattr(tfops, f"unsorted_segment_{workload.reduction}")
        call = functools.partial(reduce, *make_inputs(workload), workload.segments)
        return harness.race({harness.OURS: call}, rounds)[harness.OURS]

    print("\n### Overhead and growth\n")
    for reduction in ("sum", "mean", "max"):
        print(f"- {reduction} 8x4 into 3: {seconds(Workload(reduction, 8, 4, 3)) * 1e6:.1f} µs")
    for small in CORE[0], CORE[4], CORE[5]:
        for grown in small.segments, 10 * small.segments:
            large = small._replace(rows=10 * small.rows, segments=grown)
            print(
                f"- {small.reduction} {small.rows}x{small.width} into {small.segments}, with 10 "
                f"times the rows into {grown}: {seconds(large) / seconds(small):.1f} times as long"
            )


def run(wanted: str, rounds: int) -> None:
    harness.report("Core workloads", cases(CORE, wanted), rounds)
    harness.report("Other shapes", cases(OTHER_SHAPES, wanted), rounds)
    if wanted in "overhead":
        report_overhead_and_growth(rounds)

"""Times the unsorted segment reductions on the CPU."""

import functools
from collections.abc import Iterator

import torch

import torch_tfops as tfops
from benchmarks import harness
from benchmarks.segment import peers
from benchmarks.segment.workloads import CORE, OTHER_SHAPES, Workload, make_inputs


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
            found = peers.contenders(reduction, data, ids, segments, grad if backward else None)
            yield harness.Case(name, moved, found)


def report_overhead_and_growth(rounds: int) -> None:
    def seconds(workload: Workload, **options: float) -> float:
        reduce = getattr(tfops, f"unsorted_segment_{workload.reduction}")
        call = functools.partial(reduce, *make_inputs(workload), workload.segments, **options)
        return harness.race({harness.OURS: call}, rounds)[harness.OURS]

    print("\n### Overhead and growth\n")
    for reduction, options in ("sum", {}), ("mean", {}), ("max", {}), ("max", {"empty_value": 0}):
        microseconds = 1e6 * seconds(Workload(reduction, 8, 4, 3), **options)
        print(
            f"- {reduction} 8x4 into 3{', with empty_value' * len(options)}: {microseconds:.1f} µs"
        )
    data, ids = make_inputs(Workload("sum", 8, 4, 3))
    native = harness.race(
        {harness.OURS: lambda: torch.zeros(3, 4).index_add_(0, ids, data)}, rounds
    )
    print(f"- the same sum by index_add_: {1e6 * native[harness.OURS]:.1f} µs")
    for small in CORE[0], CORE[4], CORE[5]:
        for grown in small.segments, 10 * small.segments:
            large = small._replace(rows=10 * small.rows, segments=grown)
            print(
                f"- {small.reduction} {small.rows}x{small.width} into {small.segments}, with 10 "
                f"times the rows into {grown}: {seconds(large) / seconds(small):.1f} times as long"
            )


def run(wanted: str, rounds: int) -> None:
    harness.report("Unsorted: core workloads", cases(CORE, wanted), rounds)
    harness.report("Unsorted: other shapes", cases(OTHER_SHAPES, wanted), rounds)
    if wanted in "overhead":
        report_overhead_and_growth(rounds)

"""Times the unsorted segment reductions on the CPU."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks import harness
from benchmarks.figures import Figure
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


def growth(options: harness.Options) -> Iterator[Figure]:
    """Ten times the rows, beside ten calls. A ratio of 1 is linear."""

    def milliseconds(workload: Workload, data: Tensor, ids: Tensor) -> float:
        reduce = getattr(tfops, f"unsorted_segment_{workload.reduction}")
        call = functools.partial(reduce, data, ids, workload.segments)
        return 1e3 * harness.race({harness.OURS: call}, options.rounds)[harness.OURS]

    for small in CORE[0], CORE[4], CORE[5]:
        for count in small.segments, 10 * small.segments:
            name = f"{small.reduction} {10 * small.rows}x{small.width} into {count}"
            if options.wanted in name:
                data, ids = make_inputs(small)
                large = torch.cat([data] * 10), torch.randint(count, (10 * small.rows,))
                ours = milliseconds(small._replace(segments=count), *large)
                peer = f"10 calls of {small.rows} into {small.segments}"
                yield Figure(name, ours, peer, 10 * milliseconds(small, data, ids))


TABLES = [
    harness.table_of(
        "Unsorted reductions", functools.partial(cases, CORE), "3, and no case slower"
    ),
    harness.table_of(
        "Unsorted reductions: other shapes",
        functools.partial(cases, OTHER_SHAPES),
        "3, and no case slower",
    ),
    harness.Table("Growth", growth),
]

"""Times the unsorted segment reductions on a GPU: on wide rows, narrow rows and small inputs."""

from collections.abc import Iterator

import torch

from benchmarks.harness import Case, Options
from benchmarks.on_gpu import SEGMENT_TARGET, WIDE_ROW_BYTES, making, tables
from benchmarks.segment.torch_peers import torch_contenders
from benchmarks.segment.workloads import CORE, OTHER_SHAPES, Workload, make_inputs

NARROW = [each for each in OTHER_SHAPES if each.width == 3]
# These keep their size.
SMALL = [
    Workload("sum", 10_000, 16, 2_700),
    Workload("max", 10_000, 16, 2_700),
    Workload("mean", 50_000, 64, 5_000, "skewed"),
]


def cases(dtype: torch.dtype, is_other: bool, options: Options) -> Iterator[Case]:
    large = OTHER_SHAPES if is_other else CORE + NARROW
    scaled = [each._replace(rows=int(each.rows * options.scale)) for each in large]
    for workload in scaled if is_other else SMALL + scaled:
        reduction, rows, width, segments, kind, with_backward = workload
        for backward in (False, True) if with_backward else (False,):
            name = f"{reduction} {rows}x{width} into {segments}, {kind}" + ", backward" * backward
            if options.wanted not in name:
                continue
            with making(dtype, options):
                data, ids = make_inputs(workload)
                grad = torch.randn(segments, *data.shape[1:])
            moved = data.nbytes + ids.nbytes + grad.nbytes
            if backward:  # a nonlinear reduction also reads its input and result again
                moved += moved + (data.nbytes + grad.nbytes) * (reduction in ("max", "prod"))
            found = torch_contenders(reduction, data, ids, segments, grad if backward else None)
            is_wide = width * dtype.itemsize >= WIDE_ROW_BYTES and workload not in SMALL
            yield Case(name, moved * is_wide, found)


TABLES = tables("Unsorted reductions", cases, SEGMENT_TARGET)

"""Times pooling on a GPU, beside torch's own ops and a copy of as many bytes."""

from collections.abc import Iterator

import torch

from benchmarks.harness import Case, Options
from benchmarks.on_gpu import making, tables
from benchmarks.pooling.workloads import (
    CORE,
    OTHER_SHAPES,
    make_inputs,
    named_passes,
    torch_contenders,
)


def cases(dtype: torch.dtype, is_other: bool, options: Options) -> Iterator[Case]:
    workloads = [
        each._replace(shape=(max(1, round(each.shape[0] * options.scale)), *each.shape[1:]))
        for each in (OTHER_SHAPES if is_other else CORE)
        if each.dtype == torch.float32
    ]
    for name, workload, backward in named_passes(workloads, options.wanted):
        with making(dtype, options):
            input, grad, moved = make_inputs(workload, backward, dtype)
        yield Case(name, moved, torch_contenders(workload, input, grad))


TABLES = tables("Pooling", cases)

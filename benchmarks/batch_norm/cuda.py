"""Times fused batch norm on a GPU, beside torch's own and a copy of as many bytes."""

from collections.abc import Iterator

import torch

from benchmarks.batch_norm.workloads import (
    CORE,
    OTHER_SHAPES,
    Workload,
    named_inputs,
    torch_contenders,
)
from benchmarks.harness import Case, Options
from benchmarks.on_gpu import tables


def cases(dtype: torch.dtype, is_other: bool, options: Options) -> Iterator[Case]:
    workloads = [
        Workload((max(1, round(shape[0] * options.scale)), *shape[1:]), data_format)
        for shape, data_format in (OTHER_SHAPES if is_other else CORE)
    ]
    for name, workload, inputs in named_inputs(workloads, options.wanted, dtype, options.device):
        yield Case(name, inputs.bytes_moved, torch_contenders(workload, inputs))


TABLES = tables("Batch norm", cases)

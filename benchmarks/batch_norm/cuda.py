"""Times fused batch norm on a GPU, beside torch's own and a copy of as many bytes."""

from argparse import Namespace
from collections.abc import Iterator

import torch

from benchmarks.batch_norm.workloads import (
    CORE,
    OTHER_SHAPES,
    Workload,
    named_inputs,
    torch_contenders,
)
from benchmarks.harness_cuda import Trial, main


def trials(dtype: torch.dtype, options: Namespace) -> Iterator[Trial]:
    workloads = [
        Workload((max(1, round(shape[0] * options.scale)), *shape[1:]), data_format)
        for shape, data_format in (OTHER_SHAPES if options.other_shapes else CORE)
    ]
    for name, workload, inputs in named_inputs(workloads, options.k, dtype, options.device):
        yield Trial(name, inputs.bytes_moved, torch_contenders(workload, inputs))


if __name__ == "__main__":
    main("batch norm", trials)

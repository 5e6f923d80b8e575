"""Times pooling on a GPU, beside torch's own ops and a copy of as many bytes."""

from argparse import Namespace
from collections.abc import Iterator

import torch

from benchmarks.harness_cuda import Trial, main, making
from benchmarks.pooling.workloads import (
    CORE,
    OTHER_SHAPES,
    make_inputs,
    named_passes,
    torch_contenders,
)


def trials(dtype: torch.dtype, options: Namespace) -> Iterator[Trial]:
    workloads = [
        each._replace(shape=(max(1, round(each.shape[0] * options.scale)), *each.shape[1:]))
        for each in (OTHER_SHAPES if options.other_shapes else CORE)
        if each.dtype == torch.float32
    ]
    for name, workload, backward in named_passes(workloads, options.k):
        with making(dtype, options):
            input, grad, moved = make_inputs(workload, backward, dtype)
        yield Trial(name, moved, torch_contenders(workload, input, grad))


if __name__ == "__main__":
    main("pooling", trials)

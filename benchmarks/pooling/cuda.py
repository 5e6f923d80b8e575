"""Times pooling on a GPU, beside torch's own ops and a copy of as many bytes."""

from argparse import Namespace
from collections.abc import Iterator

import torch

from benchmarks.harness import OURS, Case
from benchmarks.harness_cuda import parse_options, report
from benchmarks.pooling.workloads import (
    CORE,
    OTHER_SHAPES,
    make_inputs,
    named_passes,
    torch_contenders,
)


def cases(dtype: torch.dtype, options: Namespace) -> Iterator[Case]:
    workloads = [
        each._replace(shape=(max(1, round(each.shape[0] * options.scale)), *each.shape[1:]))
        for each in (OTHER_SHAPES if options.other_shapes else CORE)
        if each.dtype == torch.float32
    ]
    for name, workload, backward in named_passes(workloads, options.k):
        with torch.device(options.device):
            input, grad, moved = make_inputs(workload, backward, dtype)
        contenders = torch_contenders(workload, input, grad)
        # In float32, because torch may round every step of a bfloat16 sum.
        wide = torch_contenders(workload, input.float(), None if grad is None else grad.float())
        for result, expected in zip(contenders[OURS](), wide["torch"](), strict=True):
            if not torch.allclose(result.float(), expected, rtol=1e-2, atol=1e-3):
                raise AssertionError(f"{name}: torch disagrees with {OURS}")
        del wide
        yield Case(name, moved, contenders)


if __name__ == "__main__":
    report(cases, parse_options(__doc__))

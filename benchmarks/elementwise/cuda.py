"""Times the gradient ops on a GPU, beside torch's own and a copy of as many bytes."""

from collections.abc import Iterator

import torch

from benchmarks.elementwise.workloads import ELEMENTS, torch_cases
from benchmarks.harness import Case, Options
from benchmarks.on_gpu import tables


def cases(dtype: torch.dtype, is_other: bool, options: Options) -> Iterator[Case]:
    for case, _ in torch_cases(
        int(ELEMENTS * options.scale), options.wanted, dtype, options.device
    ):
        yield case


TABLES = tables("Gradient ops", cases, shapes=[""])

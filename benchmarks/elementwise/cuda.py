"""Times the gradient ops on a GPU, beside torch's own and a copy of as many bytes."""

from argparse import Namespace
from collections.abc import Iterator

import torch

from benchmarks.elementwise.workloads import ELEMENTS, torch_cases
from benchmarks.harness_cuda import Trial, main


def trials(dtype: torch.dtype, options: Namespace) -> Iterator[Trial]:
    for case, _ in torch_cases(int(ELEMENTS * options.scale), options.k, dtype, options.device):
        yield Trial(case.name, case.bytes_moved, case.contenders)


if __name__ == "__main__":
    main("gradient ops", trials)

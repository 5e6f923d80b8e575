"""Times the gradient ops on a GPU, beside torch's own and a copy of as many bytes."""

from argparse import Namespace
from collections.abc import Iterator

import torch

from benchmarks.elementwise.workloads import ELEMENTS, torch_cases
from benchmarks.harness import Case
from benchmarks.harness_cuda import check_against_torch, parse_options, report


def cases(dtype: torch.dtype, options: Namespace) -> Iterator[Case]:
    for case, _ in torch_cases(int(ELEMENTS * options.scale), options.k, dtype, options.device):
        check_against_torch(case)
        yield case


if __name__ == "__main__":
    report(cases, parse_options(__doc__))

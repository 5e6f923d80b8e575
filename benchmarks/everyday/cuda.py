"""Times small calls on a GPU, where launches and the cost of a call decide."""

from argparse import Namespace
from collections.abc import Iterator

import torch

from benchmarks.everyday.calls import CORE, OTHER_SHAPES
from benchmarks.everyday.cpu import as_case
from benchmarks.harness_cuda import Trial, main, making


def trials(dtype: torch.dtype, options: Namespace) -> Iterator[Trial]:
    for title, make in (OTHER_SHAPES if options.other_shapes else CORE).items():
        for backward in False, True:
            if options.k in (name := title + ", backward" * backward):
                with making(dtype, options):
                    call = make()
                case = as_case(name, [call], backward, with_jax=False)
                yield Trial(name, 0, case.contenders, is_wide=False, calls=case.calls)


if __name__ == "__main__":
    main("everyday calls", trials, ["float32"])

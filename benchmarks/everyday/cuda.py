"""Times small calls on a GPU, where launches and the cost of a call decide."""

from collections.abc import Iterator

import torch

from benchmarks.everyday.calls import CORE, OTHER_SHAPES
from benchmarks.everyday.cpu import as_case
from benchmarks.harness import Case, Options
from benchmarks.on_gpu import making, tables


def cases(dtype: torch.dtype, is_other: bool, options: Options) -> Iterator[Case]:
    for title, make in (OTHER_SHAPES if is_other else CORE).items():
        for backward in False, True:
            if options.wanted in (name := title + ", backward" * backward):
                with making(dtype, options):
                    call = make()
                yield as_case(name, [call], backward, with_jax=False)


TABLES = tables("Everyday calls", cases, dtypes=["float32"])

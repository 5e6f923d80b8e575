"""Times the sorted and sparse reductions, softmax and message passing on a GPU."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.harness import OURS, Case, Options, run_torch
from benchmarks.on_gpu import SEGMENT_TARGET, WIDE_ROW_BYTES, making, tables
from benchmarks.segment.gather_workloads import Problem, attention, bags, messages, runs

# A name has a place for each size. The sizes are rows, a width, and then more numbers of rows.
Workload = tuple[str, Callable[..., Problem], tuple[int, ...]]

_SORTED_SUM = "sorted sum {}x{} into {}", partial(runs, "sum")
_SPARSE_SUM = "sparse sum, {2} of {0}x{1} into {3}", partial(bags, "sum")
_SPARSE_MEAN = "sparse mean, {2} of {0}x{1} into {3}", partial(bags, "mean")
_SOFTMAX = "softmax {}x{} in {}", partial(attention, is_sorted=False)
_MESSAGES = "messages, {0} edges, {2}x{1}", partial(messages, "sum")

CORE: list[Workload] = [
    (*_SORTED_SUM, (500_000, 64, 50_000)),
    ("sorted max {}x{} into {}", partial(runs, "max"), (500_000, 64, 50_000)),
    (*_SORTED_SUM, (2_000_000, 3, 200_000)),
    (*_SPARSE_SUM, (200_000, 64, 1_000_000, 50_000)),
    (*_SPARSE_MEAN, (200_000, 64, 1_000_000, 50_000)),
    (*_SOFTMAX, (1_000_000, 8, 100_000)),
    (*_MESSAGES, (1_000_000, 64, 100_000)),
]
# These keep their size.
SMALL: list[Workload] = [
    (*_SORTED_SUM, (10_000, 16, 500)),
    (*_SPARSE_MEAN, (50_000, 32, 20_000, 1_024)),
    (*_SOFTMAX, (10_000, 8, 2_700)),
]
OTHER_SHAPES: list[Workload] = [
    (f"{_SPARSE_SUM[0]}, skewed", partial(bags, "sum", skewed=True), (10**6, 12, 10**6, 200_000)),
    (*_SPARSE_MEAN, (50_000, 300, 100_000, 2_000)),
    (f"{_SOFTMAX[0]}, sorted", partial(attention, is_sorted=True), (2_000_000, 1, 100_000)),
    (f"{_MESSAGES[0]}, shuffled", partial(messages, "sum", is_sorted=False), (10**6, 64, 100_000)),
    (
        f"{_MESSAGES[0]}, skewed and learned",
        partial(messages, "sum", learns_weights=True, skewed=True),
        (500_000, 75, 50_000),
    ),
]


def cases(dtype: torch.dtype, is_other: bool, options: Options) -> Iterator[Case]:
    for workload in OTHER_SHAPES if is_other else SMALL + CORE:
        title, make, (rows, width, *counts) = workload
        scale = 1 if workload in SMALL else options.scale
        sizes = int(rows * scale), width, *(int(count * scale) for count in counts)
        for backward in False, True:
            if options.wanted not in (name := title.format(*sizes) + ", backward" * backward):
                continue
            with making(dtype, options):
                inputs, constants, spellings, *_ = make(*sizes)
            out = spellings[OURS](*inputs)
            grad = torch.randn_like(out) if backward else None
            found = {key: run_torch(call, inputs, grad) for key, call in spellings.items()}
            moved = sum(tensor.nbytes for tensor in (*inputs, *constants, out)) * (1 + backward)
            is_wide = width * dtype.itemsize >= WIDE_ROW_BYTES and workload not in SMALL
            yield Case(name, moved * is_wide, found)


TABLES = tables("Sorted, sparse and softmax ops", cases, SEGMENT_TARGET)

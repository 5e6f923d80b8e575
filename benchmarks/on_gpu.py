"""What the GPU's tables share: their dtypes, their inputs, and a check against the CPU kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.figures import OTHER_SHAPES, Figure
from benchmarks.harness import OURS, Case, Options, Table, compare, runnable

WIDE_ROW_BYTES = 128  # from which a case is compared with a copy
SEGMENT_TARGET = "on an H100, 1.5 over torch, 3 over deterministic torch, and 0.7 of a copy"

# Takes the dtype, whether to make the other shapes, and the options.
Cases = Callable[[torch.dtype, bool, Options], Iterable[Case]]


def tables(
    title: str,
    cases: Cases,
    target: str = "",
    dtypes: Iterable[str] = ("float32", "bfloat16"),
    shapes: Iterable[str] = ("", OTHER_SHAPES),
    check: Callable[[Case], None] | None = None,
) -> list[Table]:
    def measure(dtype: str, is_other: bool, options: Options) -> Iterator[Figure]:
        found = cases(getattr(torch, dtype), is_other, options)
        checked = check or check_against_cpu
        return compare(found, options.rounds, check=checked, also_deterministic=True)

    return [
        Table(f"{title}, {dtype}{kind}", functools.partial(measure, dtype, bool(kind)), target)
        for kind in shapes
        for dtype in dtypes
    ]


@contextlib.contextmanager
def making(dtype: torch.dtype, options: Options) -> Iterator[None]:
    """Sets the dtype and device of new tensors. Nothing may be timed in here."""
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with torch.device(options.device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


class _OnCpu(TorchDispatchMode):
    """Hands each of our primitives to its CPU kernel, which the tests compare with TensorFlow.

    Torch's CUDA kernels are no reference: the gradient of a padded average pool is wrong in 2.11.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "tfops":
            return op(*args, **kwargs or {})
        found = op(*tree_map_only(Tensor, Tensor.cpu, args))
        device = next(arg.device for arg in args if isinstance(arg, Tensor))
        return tree_map_only(Tensor, lambda out: out.to(device), found)


def check_against_cpu(case: Case) -> None:
    """Also runs each peer once, and leaves out one that torch refuses."""
    with _OnCpu():
        reference = case.contenders[OURS]()
    assert_near(case.contenders[OURS](), reference, "the CPU's")
    case.contenders = runnable(case.contenders)


def assert_near(results: Iterable[Tensor], reference: Iterable[Tensor], whose: str) -> None:
    for position, pair in enumerate(zip(results, reference, strict=True)):
        found, expected = (result.detach().to_dense() for result in pair)
        tolerance = 2e-2 if expected.itemsize < 4 else 1e-4
        sizes = expected.abs()
        largest = sizes.where(sizes < 1e30, 0).max().item()  # less the fill of empty segments
        if not torch.allclose(found, expected, tolerance, tolerance * largest, equal_nan=True):
            raise AssertionError(f"result {position} differs from {whose}")

"""The five ops that all the functions are built on. Exported programs name them, so they last.

Each function here compiles to its portable form under TorchScript, and a trace records that form,
so their files hold only torch's own ops. Any other call reaches the primitive.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import as_size
from torch_tfops._core.checks import check_beside, check_tensor
from torch_tfops._core.composite import composite
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.tracing import is_in_func_transform
from torch_tfops.scatter import _shortcuts
from torch_tfops.scatter._checks import as_index, fitted
from torch_tfops.segment._internal import (
    ALONG,
    AddAlong,
    ExtremumAlong,
    Reduce,
    RunIds,
    TakeAlong,
    along,
    as_rows,
    integers,
)


def add(
    op: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    size: int | None,
    is_mean: bool = False,
    may_drop: bool = False,
) -> Tensor:
    if torch.jit.is_scripting():
        return along.add(src, fitted(op, src, index, dim), dim, size, is_mean, may_drop, op)
    return _ADD(src, index, dim, size, is_mean, may_drop, op)


def take(op: str, src: Tensor, index: Tensor, dim: int, may_drop: bool = False) -> Tensor:
    if torch.jit.is_scripting():
        index = fitted(op, src, index, dim, True)
        return along.take(src, index, dim, None, False, may_drop, op)
    return _TAKE(src, index, dim, src.shape[dim], False, may_drop, op)


def extremum(
    op: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    size: int | None,
    largest: bool,
    may_drop: bool = False,
) -> tuple[Tensor, Tensor]:
    if torch.jit.is_scripting():
        index = fitted(op, src, index, dim)
        return along.extremum(src, index, dim, size, largest, may_drop, op)
    return _EXTREMUM(src, index, dim, size, largest, may_drop, op)


def product(op: str, src: Tensor, index: Tensor, dim: int, size: int | None) -> Tensor:
    if torch.jit.is_scripting():
        return along.product(src, fitted(op, src, index, dim), dim, size, op)
    return _PRODUCT(src, index, dim, size, op)


def run_ids(op: str, src: Tensor, indptr: Tensor, length: int | None) -> Tensor:
    if torch.jit.is_scripting():
        return along.run_ids(indptr, length, op)
    if src.is_cpu or src.is_cuda:
        ids = RunIds.attempt(indptr, length, op)
        if ids is not None:
            return ids
    indptr = _integers(op, "indptr", indptr, src)
    return (along.run_ids if torch.jit.is_tracing() else _RUN_IDS)(indptr, length, op)


def attempt_runs(op: str, src: Tensor, indptr: Tensor, is_mean: bool) -> Tensor | None:
    """The usual sum or mean of runs, whose kernels check it. Any other call gives None."""
    if not torch.jit.is_scripting():
        if is_ordinary(src) and src.is_cpu and src.is_floating_point() and src.ndim > 0:
            ids = RunIds.attempt(indptr, src.shape[0], op)
            if ids is not None and ids.ndim == 1:
                return AddAlong.attempt(src, ids, 0, indptr.numel() - 1, is_mean, True, op)
        return _shortcuts.add_runs(op, src, indptr, is_mean)
    return None


def _integers(op: str, name: str, ids: Tensor, src: Tensor) -> Tensor:
    check_beside(op, name, ids, "src", src)
    return integers(op, name, ids, src)


def _extent(op: str, index: Tensor) -> int:
    """Known before a primitive is traced, so that its derivatives share the symbol."""
    try:
        return along.extent(index)
    except RuntimeError as error:
        if type(error) is RuntimeError and (index.is_meta or is_in_func_transform()):
            message = f"{op}: dim_size must be given if index is batched by vmap, or on meta"
            raise ValueError(message) from error
        raise


def _define(
    schema: str,
    kinds: frozenset[torch.dtype],
    compute: Callable[..., Any],
    portable: Callable[..., Any],
    attempt: Callable[..., Any],
) -> Callable[..., Any]:
    allowed, takes = kinds - dtypes.WIDE_UNSIGNED, portable is along.take

    def checked(op: str, src: Tensor, index: Tensor, dim: Any) -> Tensor:
        check_tensor(op, "src", src, kinds)
        if src.dtype not in allowed:
            raise ValueError(f"{op}: src must have a dtype that torch can scatter, got {src.dtype}")
        return fitted(op, src, _integers(op, "index", index, src), dim, takes)

    def kernel(src: Tensor, index: Tensor, dim: int, size: int | None, *rest: Any) -> Any:
        op = rest[-1]
        index = checked(op, src, index, dim)
        if type(size) is int and size < 0:
            raise ValueError(f"{op}: dim_size must not be negative, got {size}")
        return compute(src, index, dim, _extent(op, index) if size is None else size, *rest)

    public = composite(schema, kernel)

    def call(*args: Any) -> Any:
        if (found := attempt(*args)) is not None:
            return found
        src, index, dim, size, *rest = args
        op = rest[-1]
        index, dim = as_index(op, "index", index, src), as_size(op, "dim", dim)
        if torch.jit.is_tracing():
            return portable(src, checked(op, src, index, dim), dim, size, *rest)
        if index.is_floating_point() and index.numel() == 0:  # as torch.tensor([]) is
            index = index.long()
        if isinstance(size, Tensor) and size.numel() == 1:  # such as the count of a batch of one
            size = size.reshape(())
        size = None if size is None else as_size(op, "dim_size", size)
        return public(src, index, dim, size, *rest)

    return call


def _product(src: Tensor, index: Tensor, dim: int, size: int, op: str) -> Tensor:
    rows, shape = as_rows(src, index, dim, size, False, op)
    out = Reduce.op(*rows, "prod", None)
    return out if out.ndim == len(shape) else out.view(shape)


def _attempt_product(src: Any, index: Any, dim: Any, size: Any, op: str) -> Tensor | None:
    if type(dim) is not int or not isinstance(src, Tensor) or dim not in (0, -src.ndim):
        return None
    # `Reduce` would drop a negative id. This sum checks the ids, and finds the size.
    sums = AddAlong.attempt(index, index, 0, size, False, False, op)
    if sums is None or src.dtype not in AddAlong.attempt_dtypes:
        return None
    return Reduce.attempt(src, index, sums.shape[0], "prod", None)


_LINEAR = f"({ALONG}, bool is_mean, bool may_drop, str caller) -> Tensor"
_ADD = _define(f"add_along{_LINEAR}", dtypes.NUMBERS, AddAlong.op, along.add, AddAlong.attempt)
_TAKE = _define(f"take_along{_LINEAR}", dtypes.NUMBERS, TakeAlong.op, along.take, TakeAlong.attempt)
_EXTREMUM = _define(
    f"extremum_along({ALONG}, bool largest, bool may_drop, str caller) -> (Tensor, Tensor)",
    dtypes.REALS,
    ExtremumAlong.op,
    along.extremum,
    ExtremumAlong.attempt,
)
_PRODUCT = _define(
    f"product_along({ALONG}, str caller) -> Tensor",
    dtypes.NUMBERS,
    _product,
    along.product,
    _attempt_product,
)
_RUN_IDS = composite("run_ids(Tensor indptr, SymInt? length, str caller) -> Tensor", RunIds.op)

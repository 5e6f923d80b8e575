"""Reductions along `dim`. `AddAlong` and `TakeAlong` are each other's transposes. Indexed by the
positions of the minima or maxima, they are also the derivatives of `ExtremumAlong`.

A 1-D index lies along `dim`. Any other has the leading dimensions of `src`, each of which but `dim`
may have size 1. An id outside the segments is an error, unless the call `may_drop` its element.
Without `dim_size`, the largest id names the last segment.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_one_device
from torch_tfops._core.primitive import Grads, Linear, Needs, NoDerivative, Primitive, Transpose
from torch_tfops._core.rules import batch_first
from torch_tfops._dtensor.rules import Layout, replicated
from torch_tfops._torch.tracing import is_static
from torch_tfops.segment._along import _portable
from torch_tfops.segment._ids._primitives import size_from_data

ALONG = "Tensor src, Tensor index, int dim, SymInt? dim_size"
_SAME_CALL = (..., "index", "dim", "dim_size", "is_mean", "may_drop", "caller")


class _Along(Primitive, is_base=True):
    attempt_dtypes = dtypes.NUMBERS - dtypes.WIDE_UNSIGNED

    @staticmethod
    def fake(src: Tensor, index: Tensor, dim: int, size: int | None, *, caller: str) -> Any:
        check_one_device(src, index)
        shape = list(src.shape)
        shape[dim] = size_from_data(caller, "dim_size must be given") if size is None else size
        return src.new_empty(shape)

    @classmethod
    def vmap(
        cls,
        info: Any,
        dims: Any,
        src: Tensor,
        index: Tensor,
        dim: int,
        *rest: Any,
        dim_size: Any,
        caller: str,
    ) -> Any:
        if dim_size is None and dims.index is not None:
            raise ValueError(f"{caller}: vmap over index needs dim_size")
        src = batch_first(src, dims.src, info.batch_size)
        dim = dim % (src.ndim - 1) + 1
        index = batch_first(index, dims.index, 1)
        for _ in range(dim - 1 if index.ndim == 2 else 0):
            index = index.unsqueeze(1)
        return cls.op(src, index, dim, *rest), 0

    @classmethod
    def sharding(cls, src: Tensor, index: Tensor, dim: int) -> Layout:
        names = [None if each == dim % src.ndim else each for each in range(src.ndim)]
        shared = zip(names, index.shape if index.ndim > 1 else (), strict=False)
        own = [None if size == 1 else name for name, size in shared]
        return Layout([names, own], [names] * (2 if cls is ExtremumAlong else 1))


class AddAlong(_Along, Linear):
    """The sum or mean of each segment."""

    schema = f"_segment_add_along({ALONG}, bool is_mean, bool may_drop, str caller) -> Tensor"
    transpose = Transpose("_segment_take_along", _SAME_CALL)
    portable = staticmethod(_portable.add)


class PlaceAlong(_Along, Linear):
    """`AddAlong`, where no two ids of a line are equal. A GPU then needs no sort."""

    schema = f"_segment_place_along({ALONG}, bool is_mean, bool may_drop, str caller) -> Tensor"
    transpose = AddAlong.transpose
    portable = staticmethod(lambda *args: AddAlong.op(*args))
    lowered = staticmethod(_portable.add)


class TakeAlong(_Along, Linear):
    """Gives each id its segment's value in `src`, divided as a mean divides. Dropped ones get 0."""

    schema = f"_segment_take_along({ALONG}, bool is_mean, bool may_drop, str caller) -> Tensor"
    transpose = Transpose("_segment_add_along", _SAME_CALL)
    portable = staticmethod(_portable.take)

    @staticmethod
    def fake(src: Tensor, index: Tensor, dim: int, size: int | None, *, caller: str) -> Tensor:
        size = index.shape[0 if index.ndim == 1 else dim % src.ndim]
        return _Along.fake(src, index, dim, size, caller=caller)


class ExtremumAlong(_Along):
    """Each segment's min or max, and the first position that holds it. NaNs are left out.

    A segment with no number gives 0, at the position after the last.
    """

    schema = (
        f"_segment_extremum_along({ALONG}, bool largest, bool may_drop, str caller) "
        "-> (Tensor best, Tensor winners)"
    )
    portable = staticmethod(_portable.extremum)
    attempt_dtypes = dtypes.REALS - dtypes.WIDE_UNSIGNED
    src_shape: torch.Size
    winners: Tensor
    dim: int
    caller: str

    @staticmethod
    def fake(src: Tensor, index: Tensor, dim: int, size: int | None, *, caller: str) -> Any:
        best = _Along.fake(src, index, dim, size, caller=caller)
        return best, torch.empty_like(best, dtype=torch.int64)

    def vjp(self, needs: Needs, grad: Tensor, _: Any) -> Grads:
        length = self.src_shape[self.dim]
        return (PlaceAlong.op(grad, self.winners, self.dim, length, False, True, self.caller),)

    def jvp(self, tangent: Tensor) -> tuple[Tensor, None]:
        length = self.src_shape[self.dim]
        return TakeAlong.op(tangent, self.winners, self.dim, length, False, True, self.caller), None


class RunIds(NoDerivative):
    """Checks the offsets in the last dimension, and returns the id of each position, or -1.

    Without `length`, there are as many positions as the largest offset says.
    """

    schema = "_segment_run_ids(Tensor indptr, SymInt? length, str caller) -> Tensor"
    portable = staticmethod(_portable.run_ids)
    sharding = staticmethod(replicated)
    attempt_dtypes = dtypes.INTEGERS

    @staticmethod
    def fake(indptr: Tensor, length: int | None, op: str) -> Tensor:
        length = size_from_data(op, "out must be given") if length is None else length
        return indptr.new_empty((*indptr.shape[:-1], length), dtype=torch.int64)

    @staticmethod
    def vmap(info: Any, dims: Any, indptr: Tensor, length: int | None, op: str) -> Any:
        if length is None:
            raise ValueError(f"{op}: vmap over indptr needs out, which gives the result's size")
        return RunIds.op(indptr.movedim(dims.indptr, 0), length, op), 0


def as_rows(
    src: Tensor, index: Tensor, dim: int, size: int, may_drop: bool, op: str
) -> tuple[tuple[Tensor, Tensor, int], list[int]]:
    """The arguments of the same reduction by a primitive of rows, and the shape of its result."""
    dim, index = dim % src.ndim, _portable.aligned(index, src.ndim, dim)
    varying = [each for each, n in enumerate(index.shape) if not (is_static(n) and n == 1)]
    rank, shape = max([dim, *varying]) + 1, [*src.shape[:dim], size, *src.shape[dim + 1 :]]
    count = math.prod(shape[:rank])
    numbers = torch.arange(1, count + 1, device=src.device).view(shape[:rank])  # 0 if dropped
    ids = TakeAlong.op(numbers, index.flatten(rank - 1), dim, size, False, may_drop, op) - 1
    return (src.flatten(0, rank - 1), ids.flatten(), count), shape


def without_repeats(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """Undoes an `expand` in the other dimensions. A graph must not depend on that."""
    index = _portable.aligned(index, src.ndim, dim)
    for each, (size, stride) in enumerate(zip(index.shape, index.stride(), strict=True)):
        if stride == 0 and size > 1 and each != dim % src.ndim:
            index = index.narrow(each, 0, 1)
    return index

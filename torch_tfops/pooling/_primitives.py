"""The pooling primitives. All return contiguous tensors; `_axes` explains their last arguments.

`Average` and `Spread` are each other's transposes. So are `Gather` and `Scatter`, which move values
along the choices of a max. A choice is a byte that numbers an element of its window (a tap), or an
int64 that numbers an element of the pooled and inner dimensions (an index).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_one_device
from torch_tfops._core.primitive import (
    Grads,
    Linear,
    Needs,
    NoDerivative,
    Primitive,
    Transpose,
    Transposed,
)
from torch_tfops._core.rules import all_batch_first
from torch_tfops._dtensor.rules import Layout
from torch_tfops.pooling import _lowered, _portable
from torch_tfops.pooling._axes import has_taps, input_shape, output_shape, unpack

_WINDOWS = "SymInt[] axes, int inner_dims"
_PLACES = "axes", "inner_dims"


def choose(input: Tensor, axes: list[int], inner_dims: int, propagate_nans: bool) -> Tensor:
    """The element that the max of each window takes."""
    input = input.detach()
    if has_taps(axes):
        return MaxWithTaps.op(input, axes, inner_dims, propagate_nans)[1]
    largest = Max.op(input, axes, inner_dims, propagate_nans)
    return Find.op(input, largest, axes, inner_dims, propagate_nans, False)


class _Pooling(Primitive, is_base=True):
    @classmethod
    def vmap(cls, info: Any, dims: Any, *args: Any) -> tuple[Any, int]:
        return cls.op(*all_batch_first(args, dims, info.batch_size)), 0

    @classmethod
    def sharding(cls, *args: Any, axes: list[int], inner_dims: int) -> Layout:
        """Nothing crosses between ranks, as long as the dimensions that windows span are whole."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        rank, pooled = tensors[0].ndim, len(unpack(axes))
        names: list[int | None] = [*range(rank - inner_dims - pooled)]
        # An index, unlike a tap, also counts along the inner dimensions.
        if cls not in (Find, Locate) and not any(x.dtype == torch.int64 for x in tensors[1:]):
            names += [*[None] * pooled, *range(rank - inner_dims, rank)]
        return Layout([names] * len(tensors), [names] * 2)


def _fake(
    shape: Callable[..., list[int]], dtype: torch.dtype | None = None
) -> Callable[..., Tensor]:
    def fake(first: Tensor, *others: Any, axes: list[int], inner_dims: int) -> Tensor:
        check_one_device(first, *others)
        return first.new_empty(shape(first, axes, inner_dims), dtype=dtype)

    return fake


class Max(_Pooling):
    """Writes nothing but the result, so its derivatives must make the choices again."""

    schema = f"_pool_max(Tensor input, {_WINDOWS}, bool propagate_nans) -> Tensor"
    fake = staticmethod(_fake(output_shape))
    portable = staticmethod(_portable.largest)
    lowered = staticmethod(_lowered.largest)
    attempt_dtypes = dtypes.FLOATS
    input: Tensor
    axes: list[int]
    inner_dims: int
    propagate_nans: bool

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        return (Scatter.op(grad, self._choices(), self.axes, self.inner_dims),)

    def jvp(self, tangent: Tensor) -> Tensor:
        return Gather.op(tangent, self._choices(), self.axes, self.inner_dims)

    def _choices(self) -> Tensor:
        return choose(self.input, self.axes, self.inner_dims, self.propagate_nans)


class MaxWithTaps(_Pooling, Transposed):
    """For training: backward needs a byte for each output, and not the input."""

    schema = (
        f"_pool_max_with_taps(Tensor input, {_WINDOWS}, bool propagate_nans) "
        "-> (Tensor largest, Tensor taps)"
    )
    transpose = Transpose("_pool_scatter", (..., "taps", *_PLACES))
    portable = staticmethod(_portable.largest_with_taps)
    lowered = staticmethod(_lowered.largest_with_taps)
    taps: Tensor
    axes: list[int]
    inner_dims: int

    @staticmethod
    def fake(input: Tensor, axes: list[int], inner_dims: int) -> tuple[Tensor, Tensor]:
        out = input.new_empty(output_shape(input, axes, inner_dims))
        return out, torch.empty_like(out, dtype=torch.uint8)

    def jvp(self, tangent: Tensor) -> tuple[Tensor, None]:
        return Gather.op(tangent, self.taps, self.axes, self.inner_dims), None


class Find(_Pooling, NoDerivative):
    """The index of the first element of each window that equals `wanted`.

    A window that has none gives its first index if `or_first`, and otherwise -1.
    """

    schema = (
        f"_pool_find(Tensor input, Tensor wanted, {_WINDOWS}, bool nans_match, bool or_first) "
        "-> Tensor"
    )
    fake = staticmethod(_fake(output_shape, torch.int64))
    portable = staticmethod(_portable.find)


class Locate(_Pooling, NoDerivative):
    """Turns taps into indices. A window that chose nothing gives its first index."""

    schema = f"_pool_locate(Tensor taps, {_WINDOWS}) -> Tensor"
    fake = staticmethod(_fake(output_shape, torch.int64))
    portable = staticmethod(_portable.locate)


class Gather(_Pooling, Linear):
    """The chosen element of each window, or 0 where there is none."""

    schema = f"_pool_gather(Tensor input, Tensor choices, {_WINDOWS}) -> Tensor"
    transpose = Transpose("_pool_scatter", (..., "choices", *_PLACES))
    fake = staticmethod(_fake(output_shape))
    portable = staticmethod(_portable.gather)


class Scatter(_Pooling, Linear):
    """Adds each window's value to its chosen element."""

    schema = f"_pool_scatter(Tensor input, Tensor choices, {_WINDOWS}) -> Tensor"
    transpose = Transpose("_pool_gather", (..., "choices", *_PLACES))
    fake = staticmethod(_fake(input_shape))
    portable = staticmethod(_portable.scatter)


class Average(_Pooling, Linear):
    schema = f"_pool_average(Tensor input, {_WINDOWS}) -> Tensor"
    transpose = Transpose("_pool_spread", (..., *_PLACES))
    fake = staticmethod(_fake(output_shape))
    portable = staticmethod(_portable.average)
    lowered = staticmethod(_lowered.average)
    attempt_dtypes = dtypes.FLOATS


class Spread(_Pooling, Linear):
    """Shares each window's value equally among its real elements."""

    schema = f"_pool_spread(Tensor input, {_WINDOWS}) -> Tensor"
    transpose = Transpose("_pool_average", (..., *_PLACES))
    fake = staticmethod(_fake(input_shape))
    portable = staticmethod(_portable.spread)

"""The pooling primitives. All return contiguous tensors; `_axes` explains their last arguments.

`Average` and `Spread` are each other's transposes. So are `Gather` and `Scatter`, which move values
along the choices of a max. A choice is a byte that numbers an element of its window (a tap), or an
int64 that numbers an element of the pooled and inner dimensions (an index).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import Grads, all_batch_first
from torch_tfops.pooling import _portable
from torch_tfops.pooling._axes import has_taps, input_shape, output_shape

_WINDOWS = "SymInt[] axes, int inner_dims"


def choose(input: Tensor, axes: list[int], inner_dims: int, propagate_nans: bool) -> Tensor:
    """The element that the max of each window takes."""
    input = input.detach()
    if has_taps(axes):
        return MaxWithTaps.op(input, axes, inner_dims, propagate_nans)[1]
    largest = Max.op(input, axes, inner_dims, propagate_nans)
    return Find.op(input, largest, axes, inner_dims, propagate_nans, False)


def _like_output(input: Tensor, axes: list[int], inner_dims: int, *_: Any) -> Tensor:
    return input.new_empty(output_shape(input, axes, inner_dims))


def _like_input(output: Tensor, axes: list[int], inner_dims: int) -> Tensor:
    return output.new_empty(input_shape(output, axes, inner_dims))


def _save_all_but_first(out: Tensor, first: Tensor, *args: Any) -> tuple[Any, ...]:
    return args


def _as_leading_dim(op: Callable[..., Any], info: Any, in_dims: Any, *args: Any) -> tuple[Any, int]:
    """The vmap rule of them all: the batch is one more leading dimension."""
    return op(*all_batch_first(args, in_dims, info.batch_size)), 0


def _check_same_device(tensor: Tensor, other: Tensor) -> None:
    if tensor.device != other.device:  # a meta tensor beside a real one comes to the fake kernel
        raise ValueError(f"tensors must be on one device, got {tensor.device} and {other.device}")


class Max(Primitive):
    """Writes nothing but the result, so its derivatives must make the choices again."""

    schema = f"_pool_max(Tensor input, {_WINDOWS}, bool propagate_nans) -> Tensor"
    fake = staticmethod(_like_output)
    portable = staticmethod(_portable.largest)

    @staticmethod
    def save(out: Tensor, *args: Any) -> tuple[Any, ...]:
        return args

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        return (Scatter.op(grad, choose(*saved), *saved[1:3]),)

    @staticmethod
    def jvp(saved: list[Any], tangent: Tensor, *_: None) -> Tensor:
        return Gather.op(tangent, choose(*saved), *saved[1:3])

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, int]:
        return _as_leading_dim(Max.op, *args)


class MaxWithTaps(Primitive):
    """For training: backward needs a byte for each output, and not the input."""

    schema = (
        f"_pool_max_with_taps(Tensor input, {_WINDOWS}, bool propagate_nans) -> (Tensor, Tensor)"
    )
    portable = staticmethod(_portable.largest_with_taps)

    @staticmethod
    def fake(*args: Any) -> tuple[Tensor, Tensor]:
        out = _like_output(*args)
        return out, torch.empty_like(out, dtype=torch.uint8)

    @staticmethod
    def save(
        outs: tuple[Tensor, Tensor], input: Tensor, axes: list[int], inner_dims: int, _: bool
    ) -> tuple[Any, ...]:
        return outs[1], axes, inner_dims

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor, _: None) -> Grads:
        return (Scatter.op(grad, *saved),)

    @staticmethod
    def jvp(saved: list[Any], tangent: Tensor, *_: None) -> tuple[Tensor, None]:
        return Gather.op(tangent, *saved), None

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, int]:
        return _as_leading_dim(MaxWithTaps.op, *args)


class Find(Primitive):
    """The index of the first element of each window that equals `wanted`.

    A window that has none gives its first index if `or_first`, and otherwise -1.
    """

    schema = (
        f"_pool_find(Tensor input, Tensor wanted, {_WINDOWS}, bool nans_match, bool or_first) "
        "-> Tensor"
    )
    portable = staticmethod(_portable.find)
    # Integers have no derivative.
    save = vjp = staticmethod(lambda *_: ())
    jvp = staticmethod(lambda *_: None)

    @staticmethod
    def fake(input: Tensor, wanted: Tensor, axes: list[int], inner_dims: int, *_: bool) -> Tensor:
        _check_same_device(input, wanted)
        return input.new_empty(output_shape(input, axes, inner_dims), dtype=torch.int64)

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, int]:
        return _as_leading_dim(Find.op, *args)


class Locate(Primitive):
    """Turns taps into indices. A window that chose nothing gives its first index."""

    schema = f"_pool_locate(Tensor taps, {_WINDOWS}) -> Tensor"
    portable = staticmethod(_portable.locate)
    # Integers have no derivative.
    save = vjp = jvp = staticmethod(lambda *_: ())

    @staticmethod
    def fake(taps: Tensor, axes: list[int], inner_dims: int) -> Tensor:
        return taps.new_empty(taps.shape, dtype=torch.int64)

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, int]:
        return _as_leading_dim(Locate.op, *args)


class Gather(Primitive):
    """The chosen element of each window, or 0 where there is none."""

    schema = f"_pool_gather(Tensor input, Tensor choices, {_WINDOWS}) -> Tensor"
    portable = staticmethod(_portable.gather)
    save = staticmethod(_save_all_but_first)

    @staticmethod
    def fake(input: Tensor, choices: Tensor, axes: list[int], inner_dims: int) -> Tensor:
        _check_same_device(input, choices)
        return _like_output(input, axes, inner_dims)

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        return (Scatter.op(grad, *saved),)

    @staticmethod
    def jvp(saved: list[Any], tangent: Tensor, *_: None) -> Tensor:
        return Gather.op(tangent, *saved)

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, int]:
        return _as_leading_dim(Gather.op, *args)


class Scatter(Primitive):
    """Adds each window's value to its chosen element."""

    schema = f"_pool_scatter(Tensor input, Tensor choices, {_WINDOWS}) -> Tensor"
    portable = staticmethod(_portable.scatter)
    save = staticmethod(_save_all_but_first)

    @staticmethod
    def fake(input: Tensor, choices: Tensor, axes: list[int], inner_dims: int) -> Tensor:
        _check_same_device(input, choices)
        return _like_input(input, axes, inner_dims)

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        return (Gather.op(grad, *saved),)

    @staticmethod
    def jvp(saved: list[Any], tangent: Tensor, *_: None) -> Tensor:
        return Scatter.op(tangent, *saved)

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, int]:
        return _as_leading_dim(Scatter.op, *args)


class Average(Primitive):
    schema = f"_pool_average(Tensor input, {_WINDOWS}) -> Tensor"
    fake = staticmethod(_like_output)
    portable = staticmethod(_portable.average)
    save = staticmethod(_save_all_but_first)

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        return (Spread.op(grad, *saved),)

    @staticmethod
    def jvp(saved: list[Any], tangent: Tensor, *_: None) -> Tensor:
        return Average.op(tangent, *saved)

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, int]:
        return _as_leading_dim(Average.op, *args)


class Spread(Primitive):
    """Shares each window's value equally among its real elements."""

    schema = f"_pool_spread(Tensor input, {_WINDOWS}) -> Tensor"
    fake = staticmethod(_like_input)
    portable = staticmethod(_portable.spread)
    save = staticmethod(_save_all_but_first)

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        return (Average.op(grad, *saved),)

    @staticmethod
    def jvp(saved: list[Any], tangent: Tensor, *_: None) -> Tensor:
        return Spread.op(tangent, *saved)

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, int]:
        return _as_leading_dim(Spread.op, *args)

"""Pools for a lowered program: torch's own, which ONNX has too, wherever they can serve."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_tfops._core.dtypes import widened
from torch_tfops._core.traceable import change_of, is_empty, with_gradient_of
from torch_tfops._torch.lowering import keeps_gradients
from torch_tfops._torch.rewriting import are_equal
from torch_tfops._torch.tracing import pytree
from torch_tfops.pooling import _portable
from torch_tfops.pooling._axes import Axis, output_shape, unpack

_WIDEST = 1024  # a SAME window may be of any size, and padding would follow it
# The first element of the highest rank decides what a window gives.
_SKIPPED, _MINUS_INFINITY, _NUMBER, _NAN = 0.0, 1.0, 2.0, 3.0


class _Planes:
    """Torch's view of one call: `[batch, channels, *space]`, padded by hand."""

    def __init__(self, input: Tensor, axes: list[int], inner_dims: int) -> None:
        self.axes, self.shape = unpack(axes), output_shape(input, axes, inner_dims)
        self.pads = [(axis.before, _pad_after(axis)) for axis in self.axes]
        self.can_serve = not is_empty(input) and all(after is not None for _, after in self.pads)
        self.is_padded = self.can_serve and not all(are_equal(pads, (0, 0)) for pads in self.pads)
        outer = input.ndim - inner_dims - len(self.axes)
        self.inner = tuple(range(input.ndim - inner_dims, input.ndim))
        self.moved = tuple(range(outer, outer + inner_dims))

    def padded(self, input: Tensor, value: float) -> Tensor:
        x = input.movedim(self.inner, self.moved)
        leading = x.shape[: -len(self.axes)]
        if len(leading) != 2:
            x = x.reshape(math.prod(leading), 1, *x.shape[len(leading) :])
        sides: list[Any] = [side for pads in self.pads[::-1] for side in pads]
        return functional.pad(x, sides, value=value) if self.is_padded else x

    def pool(self, kind: str, padded: Tensor, **options: Any) -> Any:
        # Torch's 1-D pools would fix the length, so a line is a plane with one row.
        is_line = len(self.axes) == 1
        axes = [Axis(1, 1, 1, 1, 1, 0), *self.axes] if is_line else self.axes
        function = getattr(functional, f"{kind}_pool{len(axes)}d")
        if kind == "max":
            options["dilation"] = [axis.dilation for axis in axes]
        steps = [axis.window for axis in axes], [axis.stride for axis in axes]
        found = function(padded.unsqueeze(2) if is_line else padded, *steps, **options)
        return pytree.tree_map(lambda out: out.squeeze(2), found) if is_line else found

    def restored(self, pooled: Tensor) -> Tensor:
        outer = len(self.shape) - len(self.inner) - len(self.axes)
        leading = [*self.shape[:outer], *(self.shape[dim] for dim in self.inner)]
        if len(leading) != 2:
            pooled = pooled.reshape(*leading, *pooled.shape[2:])
        return pooled.movedim(self.moved, self.inner)


def largest(input: Tensor, axes: list[int], inner_dims: int, propagate_nans: bool) -> Tensor:
    """Runtimes differ on NaN, and ONNX Runtime never gives -inf, so a second pool ranks those."""
    if not input.is_floating_point() or is_empty(input):
        return _portable.largest(input, axes, inner_dims, propagate_nans)
    x, planes = widened(input), _Planes(input, axes, inner_dims)
    if planes.can_serve:
        out = planes.restored(_largest_of_planes(planes, x, propagate_nans))
    else:
        point = x.detach()
        out = _by_rank(
            lambda values: _portable.largest(values, axes, inner_dims, True), point, propagate_nans
        )
        if keeps_gradients():
            choices = _portable.find(point, out, axes, inner_dims, propagate_nans, False)
            out = with_gradient_of(_portable.gather(change_of(x), choices, axes, inner_dims), out)
    return out.to(input.dtype).contiguous()


def largest_with_taps(input: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    out = largest(input, *args)
    return out, _portable.taps_of(input.detach(), out.detach(), *args)


def average(input: Tensor, axes: list[int], inner_dims: int) -> Tensor:
    planes = _Planes(input, axes, inner_dims)
    # Torch has no average with gaps, and ONNX Runtime has none in float64.
    has_gaps = planes.can_serve and any(axis.dilation > 1 for axis in planes.axes)
    if not planes.can_serve or has_gaps or input.dtype == torch.float64:
        return _portable.average(input, axes, inner_dims)
    out = planes.restored(planes.pool("avg", planes.padded(widened(input), 0.0)))
    if planes.is_padded:
        window = math.prod(axis.window for axis in planes.axes)
        out = out * (window / _portable.counts(input, axes, inner_dims).float())
    return out.to(input.dtype).contiguous()


def _largest_of_planes(planes: _Planes, x: Tensor, propagate_nans: bool) -> Tensor:
    def pool(values: Tensor, **options: Any) -> Any:
        return planes.pool("max", planes.padded(values, -math.inf), **options)

    if not keeps_gradients():
        return _by_rank(pool, x, propagate_nans)
    rank, first = pool(_ranks(x.detach(), propagate_nans), return_indices=True)
    # Where no number wins, torch would give the gradient to the padding, or to the last NaN.
    chosen = planes.padded(x, -math.inf).flatten(2).gather(2, first.flatten(2)).view_as(first)
    numbers = pool(x.masked_fill(x.isnan(), -math.inf))
    return torch.where(rank == _NUMBER, numbers, chosen.masked_fill(rank == _SKIPPED, -math.inf))


def _by_rank(pool: Callable[[Tensor], Tensor], x: Tensor, propagate_nans: bool) -> Tensor:
    rank, numbers = pool(_ranks(x, propagate_nans)), pool(x.masked_fill(x.isnan(), -math.inf))
    out = numbers.masked_fill(rank < _NUMBER, -math.inf)
    return out.masked_fill(rank == _NAN, math.nan) if propagate_nans else out


def _ranks(x: Tensor, propagate_nans: bool) -> Tensor:
    ranks = (x > -math.inf).float() + _MINUS_INFINITY
    return ranks.masked_fill(x.isnan(), _NAN if propagate_nans else _SKIPPED)


def _pad_after(axis: Axis) -> int | None:
    """The padding that gives the right number of windows at every size, if torch can pool so."""
    if not all(type(step) is int for step in (axis.window, axis.stride, axis.dilation)):
        return None
    extent = (axis.window - 1) * axis.dilation + 1
    if max(extent, axis.stride) > _WIDEST:
        return None
    for after in range(extent if type(axis.before) is int else 0):
        windows = (axis.before + axis.input + after - extent) // axis.stride + 1
        if are_equal([axis.output], [windows]):
            return after
    is_same = are_equal([axis.output], [(axis.input + axis.stride - 1) // axis.stride])
    return extent - 1 - axis.before if is_same else None

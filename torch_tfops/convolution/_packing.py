"""Keeps convolutions away from the geometries on which oneDNN's x86 kernels go wrong.

A *tap* is an element of a window. oneDNN 3.12 mishandles these cases:

- A strided 1x1 filter on fewer channels than a vector holds: its gradient overruns a buffer.
- One window along an axis, with a stride above 1: AVX-512 kernels read the wrong rows.
- A stride above the number of taps: AVX-512 and AMX kernels overrun their copy of the input.
- In 3-D, a depth below taps + stride, with padding above a stride above 1: the AVX-512 kernel of
  the filters' gradient counts the wrong planes, and may write past its buffer.
- Windows that lie wholly in the padding: it calls a kernel that it has not built.

Each has an equivalent convolution on a *packed* input, which holds the taps of the windows side by
side. Choosing another memory format would not do, since Inductor and torch choose again.

Torch's second derivative is a convolution that swaps strides with dilations, and taps with windows.
So the same cases are avoided with those swapped.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tfops._torch.tracing import is_exporting, is_known, larger, may_hold
from torch_tfops.convolution._arguments import Geometry

_VECTOR_CHANNELS = 16  # floats in an AVX-512 register


class Axis(NamedTuple):
    """The windows along one spatial axis of a convolution's input."""

    number: int
    size: int  # without padding
    before: int  # padding
    windows: int
    taps: int
    stride: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def positions(self, device: torch.device) -> Tensor:
        """Of each window's taps in the padded input."""
        starts = torch.arange(self.windows, device=device) * self.stride
        return (starts[:, None] + torch.arange(self.taps, device=device) * self.dilation).flatten()


def axes_to_pack(
    sizes: Sequence[int], placements: list[tuple[int, int]], filters: Tensor, geometry: Geometry
) -> list[Axis]:
    """`placements` has the padding before each axis, and its number of windows."""
    axes = []
    for number, placement in enumerate(placements):
        stride, dilation = geometry.strides[number], geometry.dilations[number]
        if stride > 1 or dilation > 1:
            taps = operator.index(filters.shape[number])
            axis = Axis(number, sizes[number], *placement, taps, stride, dilation)
            if _is_unsafe(axis, filters, geometry):
                axes.append(axis)
    return axes


def packed_geometry(geometry: Geometry, axes: list[Axis]) -> Geometry:
    strides, dilations = list(geometry.strides), list(geometry.dilations)
    for axis in axes:
        strides[axis.number] = 1 if _is_less(axis.windows, 2) else axis.taps
        dilations[axis.number] = 1
    return Geometry(geometry.channel_dim, strides, dilations, geometry.pads)


def pack(x: Tensor, axes: list[Axis], channel_dim: int) -> Tensor:
    """`x` is padded, and has its channels in dimension 1, and at `channel_dim` in memory."""
    x = x.movedim(1, channel_dim)
    for axis in axes:
        dim = _dim_of(axis, channel_dim)
        others = [slice(None)] * dim
        if axis.taps == 1:
            x = x[(*others, slice(None, None, axis.stride))]
        elif _is_less(axis.windows, 2):
            x = x[(*others, slice(None, axis.span, axis.dilation))]
        else:
            x = x.index_select(dim, axis.positions(x.device))
    return x.contiguous().movedim(channel_dim, 1)


def unpack(x: Tensor, axes: list[Axis], channel_dim: int) -> Tensor:
    """The transpose of `pack`. The result starts with the padding, and covers the input."""
    x = x.movedim(1, channel_dim)
    for axis in axes:
        dim, shape = _dim_of(axis, channel_dim), list(x.shape)
        shape[dim] = larger(axis.span, axis.before + axis.size)
        x = x.new_zeros(shape).index_add(dim, axis.positions(x.device), x)
    return x.movedim(channel_dim, 1)


def needs_spare_window(x: Tensor, windows: int, geometry: Geometry) -> bool:
    """Whether an exported program could meet the fault of a single window along the last axis.

    It cannot branch on a size, so it computes one window more, and drops it. In float32 the fault
    also takes a stride of 1 along the axis before.
    """
    strides = geometry.strides
    if len(strides) == 1 or strides[-1] == 1 or not is_exporting() or is_known(windows > 1):
        return False
    return strides[-2] == 1 or x.dtype in (torch.float16, torch.bfloat16)


def is_unsafe_in_bfloat16(sizes: Sequence[int], weight: Tensor, geometry: Geometry) -> bool:
    """Whether the AVX-512 kernel of the filters' gradient would read memory that it has not filled.

    It does with dilated rows, and with more taps than elements. Packing would multiply the
    size of an ordinary dilated layer's input, so such a convolution runs in float32 instead.
    """
    if any(dilation > 1 for dilation in geometry.dilations[:-1]):
        return True
    return any(map(_is_less, sizes, weight.shape[-len(sizes) :]))


def _is_unsafe(axis: Axis, filters: Tensor, geometry: Geometry) -> bool:
    if _is_less(axis.windows, 2):
        return True
    if axis.taps == 1:
        # A ResNet's shortcut has a kernel of its own, which is sound for this many channels.
        *window, channels, _ = filters.shape
        is_pointwise = all(taps == 1 for taps in window) and max(geometry.dilations) == 1
        is_unpadded = geometry.pads is None or not any(map(any, geometry.pads))
        return not (is_pointwise and is_unpadded and channels >= _VECTOR_CHANNELS)
    if axis.stride > axis.taps:
        return True
    may_pad_past_stride = filters.ndim == 5 and axis.number == 0 and 1 < axis.stride < axis.taps - 1
    if may_pad_past_stride and _is_less(axis.size, axis.taps + axis.stride):
        return True
    # If the middle taps cover the input, no window lies in the padding, and buffers have room.
    half = axis.taps // 2 * axis.dilation
    is_centred = geometry.pads is None or geometry.pads[axis.number] == [half, half]
    if is_centred and axis.taps % 2 == 1 and axis.stride == 1:
        return False
    return axis.dilation > 1 and any(_is_less(n, axis.dilation) for n in (axis.windows, axis.size))


def _is_less(size: int, limit: int) -> bool:
    """`torch.compile` guards on the answer, but an exported program must take every size."""
    return is_known(size < limit) if is_exporting() else not may_hold(size >= limit)


def _dim_of(axis: Axis, channel_dim: int) -> int:
    return axis.number + (1 if channel_dim == -1 else 2)

"""TensorFlow's padding along one axis, in the terms of torch, which pads both sides alike."""

import operator
from typing import NamedTuple

from torch import Tensor

from torch_tfops._core.windows import same_pad_before
from torch_tfops._torch.tracing import holds, is_static
from torch_tfops.convolution._arguments import Geometry


class Padding(NamedTuple):
    windows: int  # that torch computes, which is at least 1
    both_sides: int = 0  # which the convolution adds itself
    before: int = 0
    after: int = 0
    needs_copy: bool = False
    has_windows: bool = True

    def by_copy(self) -> "Padding":
        """The same padding, none of it left to the convolution."""
        before, after = self.before + self.both_sides, self.after + self.both_sides
        needs_copy = self.needs_copy or self.both_sides > 0
        return Padding(self.windows, 0, before, after, needs_copy, self.has_windows)


class Crop(NamedTuple):
    """Where a transposed convolution's result lies in torch's."""

    start: int
    both_sides: int  # which the convolution cuts off itself
    extra: int  # elements at the end, which no window reaches
    is_empty: bool = False


def padding_for(op: str, axis: int, size: int, filters: Tensor, geometry: Geometry) -> Padding:
    stride, extent = geometry.strides[axis], _extent(axis, filters, geometry)
    if geometry.pads is None:
        # The last window may not reach the end of this, but the total is the same for every size.
        # That keeps a symbolic output size simple.
        before = same_pad_before(size, extent, stride) if extent > 2 else 0
        after = extent - 1 - before
    else:
        before, after = geometry.pads[axis]

    padded = before + size + after
    if size == 0:  # which torch refuses, so give it zeros
        zeros = max(padded, extent)
        windows = (zeros - extent) // stride + 1
        return Padding(windows, after=zeros, needs_copy=True, has_windows=padded >= extent)
    if padded < extent:
        raise ValueError(
            f"{op}: the filter must fit in the input: in spatial dimension {axis} it spans "
            f"{extent}, but the input has {padded} with its padding"
        )

    last_window = (padded - extent) // stride
    # Even padding serves if it gives as many windows. Asking a symbolic size would add a guard.
    if is_static(before) and is_static(after):
        is_even = before == after or (
            is_static(size) and (size + 2 * before - extent) // stride == last_window
        )
        if is_even and before < extent:  # oneDNN can crash on a window that is all padding
            return Padding(last_window + 1, both_sides=operator.index(before))
    return Padding(last_window + 1, before=before, after=after, needs_copy=True)


def crop_for(
    op: str, axis: int, windows: int, size: int, filters: Tensor, geometry: Geometry
) -> Crop:
    """Checks that convolving `size` elements would give `windows` outputs."""
    stride, extent = geometry.strides[axis], _extent(axis, filters, geometry)
    if geometry.pads is None:
        before = same_pad_before(size, extent, stride) if extent > 2 else 0
        expected = (size + stride - 1) // stride
    else:
        before, after = geometry.pads[axis]
        expected = (before + size + after - extent) // stride + 1
    if not (holds(size >= 0) and holds(expected == windows)):
        raise ValueError(
            f"{op}: output_shape must be a shape whose convolution has the input's; in spatial "
            f"dimension {axis}, {size} gives {max(expected, 0)}, but the input has {windows}"
        )

    if windows == 0:
        return Crop(0, 0, 0, is_empty=True)
    beyond = (windows - 1) * stride + extent - before - size
    if not (is_static(before) and is_static(beyond)) or size == 0:
        return Crop(before, 0, stride - 1)
    before, beyond = operator.index(before), operator.index(beyond)
    both_sides = max(min(before, beyond, extent - 1), 0)
    return Crop(before - both_sides, both_sides, max(-beyond, 0))


def _extent(axis: int, filters: Tensor, geometry: Geometry) -> int:
    return (operator.index(filters.shape[axis]) - 1) * geometry.dilations[axis] + 1

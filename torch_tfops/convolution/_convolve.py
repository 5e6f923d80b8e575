"""Hands a checked call to torch's convolution.

Moving the channels makes a view, which torch takes as its channels-last format. Torch pads both
sides alike, so only uneven padding costs a copy of the input.
"""

import operator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_tfops._core.windows import same_pad_before
from torch_tfops._dtensor.detection import has_dtensor, is_dtensor
from torch_tfops._torch import strides
from torch_tfops._torch.tracing import is_compiling, is_exporting, is_in_func_transform, is_static
from torch_tfops.convolution._arguments import Geometry


class _Padding(NamedTuple):
    both_sides: int = 0  # which the convolution adds itself
    before: int = 0
    after: int = 0
    needs_copy: bool = False
    has_windows: bool = True


def convolve(op: str, input: Tensor, filters: Tensor, geometry: Geometry, groups: int) -> Tensor:
    # Dynamo can trace only the first test, and only the second sees through torch.func's wrappers.
    if (
        is_dtensor(input) or is_dtensor(filters)
        if is_compiling()
        else has_dtensor((input, filters))
    ):
        from torch_tfops._dtensor.by_batch import by_batch  # slow to import

        return by_batch(convolve, op, input, filters, geometry, groups)
    spatial_dims = filters.ndim - 2
    batch_shape = input.shape[: -spatial_dims - 1]
    if is_compiling() and not is_exporting():
        _prepare_for_inductor(input, filters)
    x = input.movedim(geometry.channel_dim, len(batch_shape)).flatten(0, len(batch_shape) - 1)
    # With groups, which vmap also makes, torch's filter gradient is silently wrong if the weight is
    # channels-last and the input only nearly so, as with an odd stride for a batch of one.
    may_have_groups = groups > 1 or is_in_func_transform()
    weight = _as_weight(filters, 1 if may_have_groups else geometry.channel_dim)

    pads = [
        _padding(op, axis, x.shape[2 + axis], operator.index(filters.shape[axis]), geometry)
        for axis in range(spatial_dims)
    ]
    steps = geometry.strides, [pad.both_sides for pad in pads], geometry.dilations
    if spatial_dims == 1:  # torch's conv1d would copy a channels-last input
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        steps = [1, *steps[0]], [0, *steps[1]], [1, *steps[2]]
    if any(pad.needs_copy for pad in pads):
        x = functional.pad(x, [side for pad in pads[::-1] for side in (pad.before, pad.after)])

    function = functional.conv3d if spatial_dims == 3 else functional.conv2d
    if x.is_floating_point():
        out = function(x, weight, None, *steps, operator.index(groups))
    else:  # torch dilates no narrower integer, and narrowing wraps as their sums would
        out = function(x.long(), weight.long(), None, *steps, operator.index(groups)).to(x.dtype)

    out = out.squeeze(2) if spatial_dims == 1 else out
    for axis, pad in enumerate(pads):
        out = out if pad.has_windows else out.narrow(2 + axis, 0, 0)
    out = out.movedim(1, geometry.channel_dim)
    return out if len(batch_shape) == 1 else out.unflatten(0, batch_shape)


def _prepare_for_inductor(input: Tensor, filters: Tensor) -> None:
    """Inductor can fail on the symbolic strides of a channels-last view.

    For a backward pass it would go on to fix the sizes anyway, as it does for any convolution.
    """
    sizes = *input.shape[1 - filters.ndim :], *filters.shape
    if torch.is_grad_enabled() and (input.requires_grad or filters.requires_grad):
        for size in sizes:
            operator.index(size)  # adds a guard
    elif not all(is_static(size) for size in sizes):
        strides.mend_traced_graph()


def _as_weight(filters: Tensor, channel_dim: int) -> Tensor:
    """Torch's `[out, in, *window]`, with the channels at `channel_dim` in memory.

    Torch would copy it to the input's order itself, once for each pass. But it misreads the strides
    of a view with one output channel, and its backward pass then fails.
    """
    ordered = filters.movedim((-1, -2), (0, channel_dim))
    return ordered.flatten().view(ordered.shape).movedim(channel_dim, 1)


def _padding(op: str, axis: int, size: int, window: int, geometry: Geometry) -> _Padding:
    stride, extent = geometry.strides[axis], (window - 1) * geometry.dilations[axis] + 1
    if geometry.pads is None:
        # The last window may not reach the end of this, but the total is the same for every size.
        # That keeps a symbolic output size simple.
        before = same_pad_before(size, extent, stride) if extent > 2 else 0
        after = extent - 1 - before
    else:
        before, after = geometry.pads[axis]

    padded = before + size + after
    if size == 0:  # which torch refuses, so give it zeros
        return _Padding(after=max(padded, extent), needs_copy=True, has_windows=padded >= extent)
    if padded < extent:
        raise ValueError(
            f"{op}: the filter must fit in the input: in spatial dimension {axis} it spans "
            f"{extent}, but the input has {padded} with its padding"
        )

    # Even padding serves if it gives as many windows. Asking a symbolic size would add a guard.
    if is_static(before) and is_static(after):
        last_window = (padded - extent) // stride
        if before == after or (
            is_static(size) and (size + 2 * before - extent) // stride == last_window
        ):
            return _Padding(both_sides=operator.index(before))
    return _Padding(before=before, after=after, needs_copy=True)

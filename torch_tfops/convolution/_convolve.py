"""Hands a checked call to torch's convolution.

Moving the channels makes a view, which torch takes as its channels-last format. Torch pads both
sides alike, so only uneven padding, or a geometry that `_packing.py` avoids, costs a copy.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_tfops._dtensor.detection import has_dtensor, is_dtensor
from torch_tfops._torch import strides
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.tracing import is_compiling, is_exporting, is_in_func_transform, is_static
from torch_tfops.convolution import _packing
from torch_tfops.convolution._arguments import Geometry, is_autocast
from torch_tfops.convolution._padding import Crop, Padding, crop_for, padding_for


def convolve(
    op: str, input: Tensor, filters: Tensor, bias: Tensor | None, geometry: Geometry, groups: int
) -> Tensor:
    if _is_distributed(input, filters, bias):
        from torch_tfops._dtensor.by_batch import by_batch  # slow to import

        return by_batch(convolve, op, input, filters, bias, geometry, groups)
    x, weight = _to_torch(input, filters, geometry, groups)
    pads, packed = plan(op, x.shape[2:], filters, geometry)
    if packed:
        geometry = _packing.packed_geometry(geometry, packed)
    has_spare = _packing.needs_spare_window(x, pads[-1].windows, geometry)
    if any(pad.needs_copy for pad in pads):
        x = functional.pad(x, [side for pad in pads[::-1] for side in (pad.before, pad.after)])
    if packed:
        x = _packing.pack(x, packed, geometry.channel_dim)
    if has_spare:
        x = functional.pad(x, [0, geometry.strides[-1]])
    both_sides = [pad.both_sides for pad in pads]
    out = _call_torch(x, weight, bias, geometry, groups, x.shape[2:], both_sides)
    if has_spare:
        out = out.narrow(-1, 0, pads[-1].windows)
    for axis, pad in enumerate(pads):
        out = out if pad.has_windows else out.narrow(2 + axis, 0, 0)
    return _from_torch(out, input, geometry)


def plan(
    op: str, sizes: Sequence[int], filters: Tensor, geometry: Geometry
) -> tuple[list[Padding], list[_packing.Axis]]:
    """The padding of each spatial axis, and the axes to pack."""
    pads = [padding_for(op, axis, size, filters, geometry) for axis, size in enumerate(sizes)]
    placements = [(pad.before + pad.both_sides, pad.windows) for pad in pads]
    packed = _packing.axes_to_pack(sizes, placements, filters, geometry)
    for each in packed:
        pads[each.number] = pads[each.number].by_copy()
    return pads, packed


def convolve_transposed(
    op: str,
    input: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    sizes: list[int],
) -> Tensor:
    """`sizes` are the result's spatial sizes."""
    if _is_distributed(input, filters, bias):
        from torch_tfops._dtensor.by_batch import by_batch

        return by_batch(convolve_transposed, op, input, filters, bias, geometry, groups, sizes)
    x, weight = _to_torch(input, filters, geometry, groups)
    crops = [
        crop_for(op, axis, x.shape[2 + axis], size, filters, geometry)
        for axis, size in enumerate(sizes)
    ]
    if any(crop.is_empty for crop in crops):  # which torch refuses, so give it zeros
        x = functional.pad(x, [side for crop in crops[::-1] for side in (0, int(crop.is_empty))])
    placements = [(c.start + c.both_sides, n) for c, n in zip(crops, x.shape[2:], strict=True)]
    if packed := _packing.axes_to_pack(sizes, placements, filters, geometry):
        for each in packed:
            crops[each.number] = Crop(each.before, 0, 0)
        geometry = _packing.packed_geometry(geometry, packed)
    both_sides, extra = [crop.both_sides for crop in crops], [crop.extra for crop in crops]
    out = _call_torch(
        x, weight, None if packed else bias, geometry, groups, sizes, both_sides, extra
    )
    if packed:
        out = _packing.unpack(out, packed, geometry.channel_dim)
        out = out if bias is None else out + bias.to(out.dtype).view(-1, *[1] * len(sizes))
    for axis, crop in enumerate(crops):
        out = out.narrow(2 + axis, crop.start, sizes[axis])
    return _from_torch(out, input, geometry)


def _is_distributed(input: Tensor, filters: Tensor, bias: Tensor | None) -> bool:
    # Dynamo can trace only the first test, and only the second sees through torch.func's wrappers.
    if is_compiling():
        return is_dtensor(input) or is_dtensor(filters) or is_dtensor(bias)
    return has_dtensor((input, filters, bias))


def _to_torch(
    input: Tensor, filters: Tensor, geometry: Geometry, groups: int
) -> tuple[Tensor, Tensor]:
    if is_compiling() and not is_exporting():
        _prepare_for_inductor(input, filters, geometry)
    batch_dims = input.ndim - filters.ndim + 1
    x = input.movedim(geometry.channel_dim, batch_dims).flatten(0, batch_dims - 1)
    return x, as_weight(filters, geometry.channel_dim, groups)


def _from_torch(out: Tensor, input: Tensor, geometry: Geometry) -> Tensor:
    batch_shape = input.shape[: 1 - out.ndim]
    out = out.movedim(1, geometry.channel_dim)
    return out if len(batch_shape) == 1 else out.unflatten(0, batch_shape)


def _call_torch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    sizes: Sequence[int],
    padding: list[int],
    output_padding: list[int] | None = None,
) -> Tensor:
    """With `output_padding`, the convolution is transposed, and `sizes` are the result's."""
    is_1d = x.ndim == 3
    if is_1d:  # torch's conv1d would copy a channels-last input
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    operands = [x, weight] if bias is None else [x, weight, bias]
    function: Callable[..., Tensor] = functional.conv3d if x.ndim == 5 else functional.conv2d
    options: dict[str, Any] = {
        "stride": [1] * is_1d + geometry.strides,
        "padding": [0] * is_1d + padding,
        "dilation": [1] * is_1d + geometry.dilations,
        "groups": operator.index(groups),
    }
    if output_padding is not None:
        function = functional.conv_transpose3d if x.ndim == 5 else functional.conv_transpose2d
        options["output_padding"] = [0] * is_1d + output_padding
    if _learns_in_bfloat16(weight) and _packing.is_unsafe_in_bfloat16(sizes, weight, geometry):
        with torch.autocast("cpu", enabled=False):
            out = function(*[y.bfloat16().float() for y in operands], **options).bfloat16()
    elif x.is_floating_point():
        out = function(*operands, **options)
    else:  # torch dilates no narrower integer, and narrowing wraps as their sums would
        out = function(*[y.long() for y in operands], **options).to(x.dtype)
    return out.squeeze(2) if is_1d else out


def _learns_in_bfloat16(weight: Tensor) -> bool:
    """On the CPU. Under vmap, a tensor does not say that it requires grad."""
    dtype = torch.get_autocast_dtype("cpu") if is_autocast(weight) else weight.dtype
    if dtype != torch.bfloat16 or not weight.is_cpu or not torch.is_grad_enabled():
        return False
    return weight.requires_grad or is_in_func_transform()


def _prepare_for_inductor(input: Tensor, filters: Tensor, geometry: Geometry) -> None:
    """Inductor can fail on the symbolic strides of a channels-last view.

    For a backward pass it would go on to fix the sizes anyway, as it does for any convolution.
    """
    sizes = *input.shape[1 - filters.ndim :], *filters.shape
    if torch.is_grad_enabled() and (input.requires_grad or filters.requires_grad):
        for size in sizes:
            operator.index(size)  # adds a guard
    elif not all(is_static(size) for size in sizes):
        strides.mend_traced_graph()
    strides.keep_layouts(geometry.channel_dim == -1)


def as_weight(filters: Tensor, channel_dim: int, groups: int) -> Tensor:
    """Torch's `[out, in, *window]`, with the channels at `channel_dim` in memory.

    Torch would copy it to the input's order itself, once for each pass. But it misreads the strides
    of a view with one output channel, and its backward pass then fails.
    """
    # With groups, which vmap also makes, torch's filter gradient is silently wrong if the weight is
    # channels-last and the input only nearly so, as with an odd stride for a batch of one.
    if groups > 1 or is_in_func_transform():
        channel_dim = 1
    elif channel_dim == -1 and is_ordinary(filters) and filters.ndim == 4:
        height, width, channels, _ = filters.shape
        if filters.stride() == (width * channels, channels, 1, height * width * channels):
            return filters.permute(3, 2, 0, 1)
    ordered = filters.movedim((-1, -2), (0, channel_dim))
    return ordered.flatten().view(ordered.shape).movedim(channel_dim, 1)

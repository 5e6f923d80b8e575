"""The image functions but `resize`. They stand on torch's ops and ours, and have no kernels."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_tfops._core import dtypes, windows
from torch_tfops._core.arguments import (
    Number,
    Size,
    Sizes,
    TensorLike,
    as_float,
    as_size,
    as_text,
)
from torch_tfops._torch.tracing import holds, is_exporting
from torch_tfops.image._arguments import as_images
from torch_tfops.image._pixels import pick
from torch_tfops.pooling import avg_pool2d


def depth_to_space(input: TensorLike, block_size: Size, data_format: str = "NHWC") -> Tensor:
    """Spreads each pixel's channels over a square of `block_size` pixels a side.

    The channels are read as `[row, column, new channel]`; torch's `pixel_shuffle` has the new
    channel first. `block_size` is at least 2, and its square must divide the channels.

    Example:
        >>> tfops.depth_to_space(torch.arange(8).reshape(1, 1, 1, 8), 2)[..., 0]
        tensor([[[0, 2],
                 [4, 6]]])
    """
    op = "depth_to_space"
    x, block, channel_dim = _as_blocks(op, input, block_size, data_format)
    batch, height, width, channels = x.shape
    if not holds(channels % (block * block) == 0):
        raise ValueError(
            f"{op}: block_size squared must divide the {channels} channels, got {block}"
        )
    depth = channels // (block * block)
    x = x.reshape(batch, height, width, block, block, depth)
    if channel_dim == 1:
        return _copy(x.permute(0, 5, 1, 3, 2, 4)).view(batch, depth, height * block, width * block)
    return _copy(x.transpose(2, 3)).view(batch, height * block, width * block, depth)


def space_to_depth(input: TensorLike, block_size: Size, data_format: str = "NHWC") -> Tensor:
    """Undoes `depth_to_space`. `block_size` must divide the height and the width.

    Example:
        >>> tfops.space_to_depth(torch.arange(8).reshape(1, 2, 2, 2), 2)
        tensor([[[[0, 1, 2, 3, 4, 5, 6, 7]]]])
    """
    op = "space_to_depth"
    x, block, channel_dim = _as_blocks(op, input, block_size, data_format)
    batch, height, width, channels = x.shape
    if not (holds(height % block == 0) and holds(width % block == 0)):
        raise ValueError(
            f"{op}: block_size must divide the height, {height}, and the width, {width}; "
            f"got {block}"
        )
    height, width, depth = height // block, width // block, block * block * channels
    x = x.reshape(batch, height, block, width, block, channels)
    if channel_dim == 1:
        return _copy(x.permute(0, 2, 4, 5, 1, 3)).view(batch, depth, height, width)
    return _copy(x.transpose(2, 3)).view(batch, height, width, depth)


def extract_patches(
    images: TensorLike, sizes: Sizes, strides: Sizes, rates: Sizes, padding: str
) -> Tensor:
    """Gathers each window of channels-last images into the channels of one pixel.

    A patch is flattened as `[row, column, channel]`; torch's `unfold` has the channel first.

    Args:
        sizes: The window, as `[1, rows, columns, 1]`, `[rows, columns]` or one number.
        strides: The distance between windows, in the same forms.
        rates: The distance between a window's elements, in the same forms.
        padding: "SAME" pads with zeros as `conv2d` does. With "VALID", a window that is larger
            than the images is an error.

    Example:
        >>> images = torch.arange(1, 7).reshape(1, 2, 3, 1)
        >>> tfops.image.extract_patches(images, [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME")
        tensor([[[[1, 2, 4, 5],
                  [3, 0, 6, 0]]]])
    """
    op = "extract_patches"
    images = as_images(op, "images", images)
    if (kind := as_text(op, "padding", padding).upper()) not in ("SAME", "VALID"):
        raise ValueError(f"{op}: padding must be 'SAME' or 'VALID', got {padding!r}")
    sizes, strides, rates = (
        _as_spatial(op, name, value)
        for name, value in [("sizes", sizes), ("strides", strides), ("rates", rates)]
    )

    pads, places = [0, 0], []
    for axis, (window, stride, rate) in enumerate(zip(sizes, strides, rates, strict=True)):
        size, extent = images.shape[1 + axis], (window - 1) * rate + 1
        if kind == "SAME":
            before = windows.same_pad_before(size, extent, stride)
            pads[2:2] = before, extent - 1 - before
            size += extent - 1
        elif not holds(size >= extent):
            raise ValueError(
                f"{op}: the window must fit in the images: in spatial dimension {axis} it spans "
                f"{extent}, but they have {size}"
            )
        starts = torch.arange((size - extent) // stride + 1, device=images.device) * stride
        places.append(starts.unsqueeze(1) + torch.arange(window, device=images.device) * rate)

    if kind == "SAME":
        images = functional.pad(images, pads)
    rows, columns = places
    return pick(images, rows[:, None, :, None], columns[None, :, None, :]).flatten(3)


def local_response_normalization(
    input: TensorLike,
    depth_radius: Size = 5,
    bias: Number = 1,
    alpha: Number = 1,
    beta: Number = 0.5,
) -> Tensor:
    """`input / (bias + alpha * sums) ** beta`, for channels-last images of floats.

    `sums` adds the squares of the channels that lie within `depth_radius` of each. Torch's
    `local_response_norm` takes their mean instead. Half types are computed in float32.

    Example:
        >>> tfops.local_response_normalization([[[[3.0, 4.0, 0.0]]]], depth_radius=1, bias=0)
        tensor([[[[0.6000, 0.8000, 0.0000]]]])
    """
    op = "local_response_normalization"
    input = as_images(op, "input", input, dtypes.FLOATS)
    if (radius := operator.index(as_size(op, "depth_radius", depth_radius))) < 0:
        raise ValueError(f"{op}: depth_radius must be at least 0, got {radius}")
    radius = min(radius, operator.index(input.shape[3]))
    bias, alpha, beta = (
        as_float(op, name, value)
        for name, value in [("bias", bias), ("alpha", alpha), ("beta", beta)]
    )
    if input.numel() == 0:
        return input.clone()
    x, window = dtypes.widened(input), 2 * radius + 1
    means = avg_pool2d(functional.pad(x * x, [radius, radius]), [1, window], 1, "VALID", "NCHW")
    numbers: Any = alpha * window, bias, -beta
    # ONNX export would round these to float32, and drop a tiny bias.
    if is_exporting() and (x.dtype == torch.float64 or 0 < abs(bias) < 1e-7):
        numbers = x.new_tensor(numbers).split(1)
    base = means.mul_(numbers[0]).add_(numbers[1])
    # Torch's power is several times slower than this, but for the exponents that it knows.
    scale = base**-beta if beta in (0, 0.5, 1, 2) else base.log_().mul_(numbers[2]).exp_()
    return (x * scale).to(input.dtype)


def _as_blocks(
    op: str, input: TensorLike, block_size: Size, data_format: str
) -> tuple[Tensor, int, int]:
    """Returns a channels-last view, the block size, and where the caller has the channels."""
    input = as_images(op, "input", input)
    if (block := operator.index(as_size(op, "block_size", block_size))) < 2:
        raise ValueError(f"{op}: block_size must be at least 2, got {block}")
    channel_dim = windows.channel_dim(op, windows.as_format(op, data_format), 4)
    return input.movedim(channel_dim, 3), block, channel_dim


def _as_spatial(op: str, name: str, value: Sizes) -> list[int]:
    given = [operator.index(step) for step in windows.as_steps(op, name, value)]
    _, rows, columns, channels = windows.per_dimension(op, name, given, 4, 3)
    if channels != 1:
        raise ValueError(f"{op}: {name} must be 1 for the channels, got {given}")
    return [rows, columns]


def _copy(x: Tensor) -> Tensor:
    """For some sizes `reshape` would return a view of the caller's data."""
    return x.clone(memory_format=torch.contiguous_format)

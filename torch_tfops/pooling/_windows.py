"""Checks the arguments of the public pooling ops, and turns them into those of the primitives."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_tensor
from torch_tfops._core.windows import (
    FORMATS,
    channel_dim,
    fixed_pads,
    in_pairs,
    per_dimension,
    same_pad_before,
)

# The kernels' limit, which keeps their arithmetic within 64 bits.
_LARGEST = 2**60


class Options(NamedTuple):
    """A public op's arguments. Each list has 1 number, one for each spatial dimension, or one for
    each dimension.
    """

    ksize: Sequence[int]
    strides: Sequence[int]
    padding: str
    data_format: str | None
    explicit_paddings: Sequence[int]
    dilations: Sequence[int] = (1,)


class Windows(NamedTuple):
    axes: list[int]
    inner_dims: int
    output_shape: list[int]
    # From where to where the channels move, if the tensor's memory has them in the other place.
    move: tuple[int, int] | None

    def stored(self, tensor: Tensor) -> Tensor:
        """A view with the dimensions in the order that the primitives take."""
        return tensor if self.move is None else tensor.movedim(*self.move)

    def shown(self, tensor: Tensor) -> Tensor:
        """The inverse of `stored`."""
        return tensor if self.move is None else tensor.movedim(self.move[1], self.move[0])


def check_input(op: str, name: str, tensor: Tensor, integers: bool, rank: int | None) -> None:
    check_tensor(op, name, tensor, dtypes.REALS if integers else dtypes.FLOATS)
    if tensor.ndim not in (FORMATS if rank is None else (rank,)):
        raise ValueError(
            f"{op}: {name} must have {rank or '3, 4 or 5'} dimensions, with the batch and the "
            f"channels, got shape {list(tensor.shape)}"
        )


def check_like(op: str, name: str, tensor: Tensor, shape: Sequence[int], other: Tensor) -> None:
    """Checks that `tensor` has this shape, and the dtype, layout and device of `other`."""
    for field in "dtype", "layout", "device":
        if (found := getattr(tensor, field)) != (wanted := getattr(other, field)):
            raise ValueError(f"{op}: {name} must have orig_input's {field}, {wanted}, got {found}")
    if list(tensor.shape) != list(shape):
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, got {list(tensor.shape)}")


def place_windows(
    op: str,
    shape: Sequence[int],
    options: Options,
    memory: Tensor | None,
    *,
    across_channels: bool = False,
    ksize_name: str = "ksize",
) -> Windows:
    """Lays windows over an input of `shape`, in the order of dimensions that suits `memory`."""
    rank = len(shape)
    channels = channel_dim(op, options.data_format, rank)
    spatial = range(2, rank) if channels == 1 else range(1, rank - 1)
    ksize = per_dimension(op, ksize_name, options.ksize, rank, channels)
    strides = per_dimension(op, "strides", options.strides, rank, channels)
    dilations = per_dimension(op, "dilations", options.dilations, rank, channels)
    pads = _pads(op, options, ksize, ksize_name)

    move = _move_to_memory_order(memory, channels)
    inner_dims = int((channels if move is None else move[1]) != 1)
    if ksize[channels] != 1 or strides[channels] != 1 or dilations[channels] != 1:
        if not across_channels:
            raise ValueError(
                f"{op}: {ksize_name}, strides and dilations must be 1 for the channels, got "
                f"{ksize[channels]}, {strides[channels]} and {dilations[channels]}"
            )
        _check_across_channels(op, shape, ksize, strides, channels)
        spatial, inner_dims = range(channels, channels + 1), 0 if inner_dims else rank - 2

    axes: list[int] = []
    output_shape = list(shape)
    for dim in spatial:
        size, window, stride, dilation = shape[dim], ksize[dim], strides[dim], dilations[dim]
        stride = _LARGEST if stride > _LARGEST else stride  # either way, there is one window
        if pads is None:
            window = _LARGEST if window > _LARGEST else window  # either way, it covers the input
            output = (size + stride - 1) // stride
            before = same_pad_before(size, window, stride)
        else:
            before, extent = pads[2 * dim], (window - 1) * dilation + 1
            padded = before + size + pads[2 * dim + 1]
            if extent > _LARGEST or dilation > _LARGEST or (size != 0 and extent > padded):
                raise ValueError(
                    f"{op}: {ksize_name} must fit in the input, and in 2**60: in dimension {dim} "
                    f"the window spans {extent}, but the input has {padded} with its padding"
                )
            output = 0 if size == 0 else (padded - extent) // stride + 1
        output_shape[dim] = output
        axes += size, output, window, stride, dilation, before
    return Windows(axes, inner_dims, output_shape, move)


def _pads(op: str, options: Options, ksize: list[int], ksize_name: str) -> list[int] | None:
    pads = fixed_pads(op, options.padding, options.explicit_paddings, len(ksize))
    if pads is not None and options.explicit_paddings:
        for index, pad in enumerate(pads):
            if not 0 <= pad < ksize[index // 2]:
                raise ValueError(
                    f"{op}: padding must be at least 0 and less than {ksize_name}, {ksize}, "
                    f"got {in_pairs(pads)}"
                )
    return pads


def _check_across_channels(
    op: str, shape: Sequence[int], ksize: list[int], strides: list[int], channels: int
) -> None:
    window = ksize[channels]
    alone = [window if dim == channels else 1 for dim in range(len(shape))]
    if ksize != alone or strides != alone:
        raise ValueError(
            f"{op}: to pool across channels, ksize and strides must be equal, and 1 in every other "
            f"dimension, got {ksize} and {strides}"
        )
    if shape[channels] % window != 0:
        raise ValueError(f"{op}: ksize must divide the {shape[channels]} channels, got {ksize}")


def _move_to_memory_order(memory: Tensor | None, channels: int) -> tuple[int, int] | None:
    if memory is None or memory.is_contiguous():
        return None
    last = memory.ndim - 1
    if channels == 1:
        return (1, last) if memory.stride(1) == 1 else None
    return (last, 1) if memory.stride(last - 1) == 1 else None

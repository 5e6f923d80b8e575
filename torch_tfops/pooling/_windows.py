"""Checks the arguments of the public pooling ops, and turns them into those of the primitives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tfops._core import dtypes

# The kernels' limit, which keeps their arithmetic within 64 bits.
_LARGEST = 2**60

_FORMATS = {3: ("NWC", "NCW"), 4: ("NHWC", "NCHW"), 5: ("NDHWC", "NCDHW")}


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
    if tensor.dtype not in (dtypes.REALS if integers else dtypes.FLOATS):
        raise ValueError(f"{op}: {name} of dtype {tensor.dtype} is not supported")
    if tensor.layout != torch.strided:
        raise ValueError(f"{op}: {name} must be dense, got {tensor.layout}")
    if tensor.ndim not in (_FORMATS if rank is None else (rank,)):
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


def channel_dim(op: str, data_format: str | None, rank: int) -> int:
    last, first = _FORMATS[rank]
    name = last if data_format is None else data_format.upper()
    if name in (last, "CHANNELS_LAST"):
        return rank - 1
    if name in (first, "CHANNELS_FIRST"):
        return 1
    raise ValueError(
        f"{op}: data_format must be {last!r} or {first!r} for {rank} dimensions, "
        f"got {data_format!r}"
    )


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
            before = torch.sym_max((output - 1) * stride + window - size, 0) // 2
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


def per_dimension(op: str, name: str, values: Sequence[int], rank: int, channels: int) -> list[int]:
    values = list(values)
    for value in values:
        if value < 1:
            raise ValueError(f"{op}: {name} must be positive, got {values}")
    if len(values) == rank:
        if values[0] != 1:
            raise ValueError(f"{op}: {name} must be 1 for the batch, got {values}")
        return values
    if len(values) == 1:
        values *= rank - 2
    elif len(values) != rank - 2:
        lengths = "1 or 3" if rank == 3 else f"1, {rank - 2} or {rank}"
        raise ValueError(f"{op}: {name} must have {lengths} numbers, got {values}")
    return [1, 1, *values] if channels == 1 else [1, *values, 1]


def _pads(op: str, options: Options, ksize: list[int], ksize_name: str) -> list[int] | None:
    """The padding before and after each dimension, or None for SAME."""
    kind, pads = options.padding.upper(), list(options.explicit_paddings)
    if kind == "EXPLICIT":
        pairs = [pads[index : index + 2] for index in range(0, len(pads), 2)]
        if len(pads) != 2 * len(ksize):
            raise ValueError(
                f"{op}: explicit padding must have a pair for each of the {len(ksize)} "
                f"dimensions, got {pairs}"
            )
        for index, pad in enumerate(pads):
            if not 0 <= pad < ksize[index // 2]:
                raise ValueError(
                    f"{op}: padding must be at least 0 and less than {ksize_name}, {ksize}, "
                    f"got {pairs}"
                )
        return pads
    if kind not in ("SAME", "VALID"):
        raise ValueError(
            f"{op}: padding must be 'SAME', 'VALID' or explicit, got {options.padding!r}"
        )
    if pads:
        raise ValueError(f"{op}: explicit_paddings needs padding='EXPLICIT', got {kind!r}")
    return None if kind == "SAME" else [0] * (2 * len(ksize))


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

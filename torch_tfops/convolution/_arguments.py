"""Checks the arguments of the convolution functions, and puts them in one form."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tfops._core import dtypes, windows
from torch_tfops._core.arguments import Sizes, TensorLike, as_sizes, as_tensor, as_tensor_like
from torch_tfops._core.checks import check_beside, check_tensor
from torch_tfops._torch.torchscript import refuse_tracing
from torch_tfops._torch.tracing import holds

DEPTHWISE = "depthwise_conv2d"
_DTYPES = dtypes.FLOATS | {torch.int32, torch.int64}
_AUTOCAST_DTYPES = dtypes.FLOATS - {torch.float64}
_LARGEST = 2**31 - 1  # as in TensorFlow; the libraries behind torch count in 32 bits too
# TensorFlow's conv1d also takes the names of the 2-D formats.
_FORMATS_1D = {"NHWC": "NWC", "NCHW": "NCW"}


class Geometry(NamedTuple):
    """The lists have an item for each spatial dimension."""

    channel_dim: int  # from the end, since any number of batch dimensions may come first
    strides: list[int]
    dilations: list[int]
    pads: list[list[int]] | None  # None for SAME


def as_call(
    op: str, rank: int, input: TensorLike, filters: TensorLike, bias: Any, *options: Any
) -> tuple[Tensor, Tensor, Tensor | None, Geometry, int]:
    """Of a convolution that is not transposed. The last result is its number of groups."""
    input, filters = as_operands(
        op, rank, input, "filter" if op == DEPTHWISE else "filters", filters
    )
    geometry = as_geometry(op, rank, *options)
    channels = input.shape[geometry.channel_dim]
    if op == DEPTHWISE:
        _check_depthwise(channels, filters, geometry)
        filters = as_grouped(filters)
    groups = _count_groups(op, channels, filters)
    return input, filters, as_bias(op, bias, filters, filters.shape[-1]), geometry, groups


def as_grouped(depthwise_filter: Tensor) -> Tensor:
    return depthwise_filter.flatten(2).unsqueeze(2)


def as_operands(
    op: str, rank: int, input: TensorLike, name: str, filters: TensorLike
) -> tuple[Tensor, Tensor]:
    refuse_tracing(op, "the padding")
    if isinstance(filters, Tensor):
        input = as_tensor_like(op, "input", input, filters.dtype, filters.device)
    else:
        input = as_tensor(op, "input", input)
        filters = as_tensor_like(op, name, filters, input.dtype, input.device)

    check_tensor(op, "input", input, _DTYPES)
    check_beside(op, name, filters, "the input", input)
    if filters.dtype != input.dtype and not (is_autocast(input) and is_autocast(filters)):
        raise ValueError(
            f"{op}: {name} must have the input's dtype, {input.dtype}, got {filters.dtype}"
        )
    if input.ndim < rank:
        raise ValueError(
            f"{op}: input must have at least {rank} dimensions, with the batch and the channels, "
            f"got shape {list(input.shape)}"
        )
    if filters.ndim != rank or filters.numel() == 0:
        raise ValueError(
            f"{op}: {name} must have {rank} dimensions, none of them empty, "
            f"got shape {list(filters.shape)}"
        )
    return input, filters


def as_geometry(
    op: str,
    rank: int,
    strides: Sizes | None,
    padding: windows.Padding,
    data_format: str | None,
    dilations: Sizes | None,
) -> Geometry:
    name = windows.as_format(op, data_format)
    if name is not None and rank == 3:
        name = _FORMATS_1D.get(name.upper(), name)
    channels = windows.channel_dim(op, name, rank)
    return Geometry(
        channels - rank,
        _spatial_steps(op, "stride" if op == "conv1d" else "strides", strides, rank, channels),
        _spatial_steps(op, "dilations", dilations, rank, channels),
        _spatial_pads(op, padding, rank, channels),
    )


def as_bias(op: str, bias: TensorLike | None, filters: Tensor, channels: int) -> Tensor | None:
    if bias is None:
        return None
    bias = as_tensor_like(op, "bias", bias, filters.dtype, filters.device)
    check_tensor(op, "bias", bias, _DTYPES)
    check_beside(op, "bias", bias, "the input", filters)
    has_dtype = bias.dtype == filters.dtype or (is_autocast(bias) and is_autocast(filters))
    if not has_dtype or bias.shape != (channels,):
        raise ValueError(
            f"{op}: bias must be {filters.dtype} of shape [{channels}], with a value for each "
            f"channel of the result, got {bias.dtype} of shape {list(bias.shape)}"
        )
    return bias


def _check_depthwise(channels: int, filter: Tensor, geometry: Geometry) -> None:
    if filter.shape[2] != channels:
        raise ValueError(
            f"{DEPTHWISE}: filter must have the input's {channels} channels in dimension 2, "
            f"got shape {list(filter.shape)}"
        )
    # TensorFlow forbids this, but only warns, and returns something that is no convolution.
    if max(geometry.dilations) > 1 and max(geometry.strides) > 1:
        raise ValueError(
            f"{DEPTHWISE}: dilations above 1 need strides of 1, got dilations {geometry.dilations} "
            f"and strides {geometry.strides}; a grouped conv2d takes both"
        )


def _count_groups(op: str, channels: int, filters: Tensor) -> int:
    inputs, outputs = filters.shape[-2:]
    groups = channels // inputs
    if groups == 0 or channels % inputs != 0:
        raise ValueError(
            f"{op}: the input's {channels} channels must be a positive multiple of the in_channels "
            f"of filters, {inputs}; got filters of shape {list(filters.shape)}"
        )
    if outputs % groups != 0:
        raise ValueError(
            f"{op}: the out_channels of filters must be a multiple of the {groups} groups, "
            f"got shape {list(filters.shape)} for an input of {channels} channels"
        )
    return groups


def as_output_shape(
    op: str, output_shape: Sizes, input: Tensor, filters: Tensor, geometry: Geometry
) -> tuple[int, list[int]]:
    """The channels and spatial sizes of a transposed convolution's result."""
    shape = as_sizes(op, "output_shape", output_shape)
    batch_dims = input.ndim - filters.ndim + 1
    if len(shape) != input.ndim or not all(
        holds(shape[dim] == input.shape[dim]) for dim in range(batch_dims)
    ):
        raise ValueError(
            f"{op}: output_shape must have the rank and batch of the input, {list(input.shape)}, "
            f"got {shape}"
        )
    outputs, inputs = filters.shape[-2:]
    if input.shape[geometry.channel_dim] != inputs:
        raise ValueError(
            f"{op}: filters must end in [out_channels, in_channels], with the input's "
            f"{input.shape[geometry.channel_dim]} channels last; got shape {list(filters.shape)}"
        )
    channels = shape.pop(geometry.channel_dim)
    if not (
        holds(channels > 0)
        and holds(channels % outputs == 0)
        and holds(inputs % (channels // outputs) == 0)
    ):
        raise ValueError(
            f"{op}: output_shape must have the {outputs} out_channels of filters, times a number "
            f"of groups that divides their {inputs} in_channels; got {channels} channels"
        )
    return channels, shape[batch_dims:]


def is_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    return (
        tensor.dtype in _AUTOCAST_DTYPES and device != "meta" and torch.is_autocast_enabled(device)
    )


def _spatial_steps(op: str, name: str, value: Sizes | None, rank: int, channels: int) -> list[int]:
    # Torch's convolutions are compiled for fixed steps, so nothing is gained by symbolic ones.
    given = [operator.index(step) for step in windows.as_steps(op, name, value)]
    steps = windows.per_dimension(op, name, given, rank, channels)
    if steps.pop(channels) != 1:
        raise ValueError(f"{op}: {name} must be 1 for the channels, got {given}")
    if max(steps) > _LARGEST:
        raise ValueError(f"{op}: {name} must be less than 2**31, got {given}")
    return steps[1:]


def _spatial_pads(
    op: str, padding: windows.Padding, rank: int, channels: int
) -> list[list[int]] | None:
    pads = windows.fixed_pads(op, *windows.as_padding(op, padding), rank)
    if pads is None:
        return None
    pairs = windows.in_pairs(pads)
    if pairs[0] != [0, 0] or pairs[channels] != [0, 0]:
        raise ValueError(f"{op}: padding must be 0 for the batch and the channels, got {pairs}")
    if not all(0 <= pad <= _LARGEST for pad in pads):
        raise ValueError(f"{op}: padding must be at least 0 and less than 2**31, got {pairs}")
    return pairs[2:] if channels == 1 else pairs[1:-1]

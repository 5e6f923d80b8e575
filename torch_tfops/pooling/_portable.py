"""The pooling primitives in torch's own ops, for devices that have no native kernel.

Each copies its windows out by tables of positions, which are clipped to the input.
"""

import functools
import math

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.traceable import add_at, is_empty
from torch_tfops.pooling._axes import NO_TAP, Axis, input_shape, output_shape, unpack

_SIGN_BIT = -(2**63)


def largest(input: Tensor, axes: list[int], inner_dims: int, propagate_nans: bool) -> Tensor:
    if is_empty(input):
        return input.new_empty(output_shape(input, axes, inner_dims))
    values = _ordered(input)
    if input.is_floating_point() and not propagate_nans:
        values = values.masked_fill(values.isnan(), -math.inf)
    for dim, axis in _dims(input, axes, inner_dims):
        positions, _ = _positions(axis, input.device)
        values = _windows(values, dim, positions).amax(dim + 1)
    values = values ^ _SIGN_BIT if input.dtype == torch.uint64 else values
    return values.to(input.dtype).contiguous()


def largest_with_taps(
    input: Tensor, axes: list[int], inner_dims: int, propagate_nans: bool
) -> tuple[Tensor, Tensor]:
    values = largest(input, axes, inner_dims, propagate_nans)
    return values, taps_of(input, values, axes, inner_dims, propagate_nans)


def taps_of(
    input: Tensor, values: Tensor, axes: list[int], inner_dims: int, propagate_nans: bool
) -> Tensor:
    if is_empty(input):
        return torch.empty_like(values, dtype=torch.uint8)
    table = _pixels(axes, input.device, by_tap=True)
    found, taps = _first_match(input, values, table, axes, inner_dims, propagate_nans)
    return taps.masked_fill(~found, NO_TAP).to(torch.uint8).reshape(values.shape).contiguous()


def find(
    input: Tensor,
    wanted: Tensor,
    axes: list[int],
    inner_dims: int,
    nans_match: bool,
    or_first: bool,
) -> Tensor:
    if is_empty(input):
        return input.new_empty(wanted.shape, dtype=torch.int64)
    table = _pixels(axes, input.device, by_tap=False)
    found, slots = _first_match(input, wanted, table, axes, inner_dims, nans_match)
    indices = _indices(table, slots)
    return (
        (indices if or_first else indices.masked_fill(~found, -1))
        .reshape(wanted.shape)
        .contiguous()
    )


def locate(taps: Tensor, axes: list[int], inner_dims: int) -> Tensor:
    if is_empty(taps):
        return taps.new_empty(taps.shape, dtype=torch.int64)
    columns = torch.zeros_like(_planes(taps, axes, inner_dims), dtype=torch.int64)
    firsts = _indices(_pixels(axes, taps.device, by_tap=False), columns).flatten(1)
    chosen = _chosen(taps, axes, inner_dims)
    return chosen.where(chosen >= 0, firsts).reshape(taps.shape).contiguous()


def gather(input: Tensor, choices: Tensor, axes: list[int], inner_dims: int) -> Tensor:
    if is_empty(input):
        return input.new_empty(choices.shape)
    planes = torch.nn.functional.pad(_planes(input, axes, inner_dims).flatten(1), (1, 0))
    return planes.gather(1, _chosen(choices, axes, inner_dims) + 1).reshape(choices.shape)


def scatter(input: Tensor, choices: Tensor, axes: list[int], inner_dims: int) -> Tensor:
    out = input.new_empty(input_shape(input, axes, inner_dims))
    if is_empty(input):
        return out
    values = _planes(input, axes, inner_dims).flatten(1).to(dtypes.accumulator(input.dtype))
    sums = values.new_zeros(values.shape[0], 1 + math.prod(_plane_shape(out, axes, inner_dims)[1:]))
    sums.scatter_add_(1, _chosen(choices, axes, inner_dims) + 1, values)
    return out.copy_(sums[:, 1:].reshape(out.shape))


def average(input: Tensor, axes: list[int], inner_dims: int) -> Tensor:
    out = input.new_empty(output_shape(input, axes, inner_dims))
    if is_empty(input):
        return out
    values = input.to(dtypes.accumulator(input.dtype))
    for dim, axis in _dims(input, axes, inner_dims):
        positions, is_real = _positions(axis, input.device)
        terms = _windows(values, dim, positions).where(_along(is_real, input, dim), 0)
        values = terms.sum(dim + 1)
    return out.copy_(values / counts(input, axes, inner_dims))


def spread(input: Tensor, axes: list[int], inner_dims: int) -> Tensor:
    out = input.new_empty(input_shape(input, axes, inner_dims))
    if is_empty(input):
        return out
    values = input.to(dtypes.accumulator(input.dtype)) / counts(input, axes, inner_dims)
    for dim, axis in _dims(input, axes, inner_dims):
        positions, is_real = _positions(axis, input.device)
        terms = values.unsqueeze(dim + 1).where(_along(is_real, input, dim), 0)
        sums = values.new_zeros(*values.shape[:dim], axis.input, *values.shape[dim + 1 :])
        values = add_at(sums, dim, positions.flatten(), terms.flatten(dim, dim + 1))
    return out.copy_(values)


def _ordered(tensor: Tensor) -> Tensor:
    """The same order, in a dtype that torch can compare."""
    wide = tensor.to(dtypes.accumulator(tensor.dtype))
    return wide ^ _SIGN_BIT if tensor.dtype == torch.uint64 else wide


def _dims(tensor: Tensor, axes: list[int], inner_dims: int) -> list[tuple[int, Axis]]:
    unpacked = unpack(axes)
    return list(enumerate(unpacked, tensor.ndim - inner_dims - len(unpacked)))


def _positions(axis: Axis, device: torch.device, by_tap: bool = False) -> tuple[Tensor, Tensor]:
    """A row of positions for each window, and which are real. The rest repeat a real one.

    A row starts at the window's first real element or, `by_tap`, at its first tap.
    """
    starts = torch.arange(axis.output, device=device)[:, None] * axis.stride - axis.before
    lasts = (starts + (axis.window - 1) * axis.dilation).clamp(max=axis.input - 1)
    count = axis.window if by_tap else torch.sym_min(axis.window, axis.input)
    steps = torch.arange(count, device=device) * axis.dilation
    positions = (starts if by_tap else starts.clamp(min=0)) + steps
    clipped = positions.clamp(min=0).minimum(lasts)
    return clipped, clipped == positions


def _windows(values: Tensor, dim: int, positions: Tensor) -> Tensor:
    return values.index_select(dim, positions.flatten()).unflatten(dim, positions.shape)


def _along(table: Tensor, like: Tensor, dim: int) -> Tensor:
    return table.reshape(*table.shape, *[1] * (like.ndim - dim - 1))


def counts(like: Tensor, axes: list[int], inner_dims: int) -> Tensor:
    """The number of real elements in each window."""
    first, *others = (
        _along(_positions(axis, like.device)[1].sum(1), like, dim)
        for dim, axis in _dims(like, axes, inner_dims)
    )
    return functools.reduce(torch.mul, others, first)


def _planes(tensor: Tensor, axes: list[int], inner_dims: int) -> Tensor:
    return tensor.reshape(_plane_shape(tensor, axes, inner_dims))


def _plane_shape(tensor: Tensor, axes: list[int], inner_dims: int) -> list[int]:
    """Planes by pixels by inner elements."""
    end = tensor.ndim - inner_dims
    first = end - len(unpack(axes))
    return [math.prod(tensor.shape[a:b]) for a, b in ((0, first), (first, end), (end, None))]


def _pixels(axes: list[int], device: torch.device, by_tap: bool) -> Tensor:
    """As `_positions`, over all the axes and in row-major order. Padding is negative."""
    table = torch.zeros(1, 1, dtype=torch.int64, device=device)
    for axis in unpack(axes):
        positions, is_real = _positions(axis, device, by_tap)
        table = table[:, None, :, None] * axis.input + positions[:, None]
        table = table.where(is_real[:, None] & (table >= 0), -1).flatten(2).flatten(0, 1)
    return table


def _first_match(
    input: Tensor, wanted: Tensor, table: Tensor, axes: list[int], inner_dims: int, nans_match: bool
) -> tuple[Tensor, Tensor]:
    """Whether each window has a match, and its column in `table`, or 0."""
    values = _windows(_planes(_ordered(input), axes, inner_dims), 1, table.clamp(min=0))
    wanted = _planes(_ordered(wanted), axes, inner_dims).unsqueeze(2)
    matches = values == wanted
    if nans_match and input.is_floating_point():
        matches |= values.isnan() & wanted.isnan()
    matches &= (table >= 0).unsqueeze(2)
    columns = torch.arange(table.shape[1], device=table.device).unsqueeze(1)
    first = columns.where(matches, table.shape[1]).amin(2)
    found = first < table.shape[1]
    return found, first * found


def _indices(table: Tensor, columns: Tensor) -> Tensor:
    planes, _, inner = columns.shape
    pixels = table.expand(planes, -1, -1).gather(2, columns)
    return pixels * inner + torch.arange(inner, device=table.device)


def _chosen(choices: Tensor, axes: list[int], inner_dims: int) -> Tensor:
    """A row of indices for each plane, with -1 where nothing was chosen."""
    planes = _planes(choices, axes, inner_dims)
    if choices.dtype == torch.int64:
        return planes.flatten(1)
    table = _pixels(axes, choices.device, by_tap=True)
    table = torch.nn.functional.pad(table, (0, 1), value=-1)
    return _indices(table, planes.long().clamp(max=table.shape[1] - 1)).clamp(min=-1).flatten(1)

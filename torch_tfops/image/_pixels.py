"""Moves and mixes the pixels of channels-last images, by their positions along an axis."""

import math

import torch
from torch import Tensor

from torch_tfops._torch.tracing import is_static
from torch_tfops.image._taps import Taps
from torch_tfops.segment import sparse_segment_sum

_WIDE_PIXEL = 64  # bytes, beside which an index for each pixel costs little


def pick(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`images[:, rows, columns]`, which torch computes an element at a time."""
    batch, height, width, channels = images.shape
    places = _in_each(batch, height * width, rows * width + columns)
    pixels = images.reshape(batch * height * width, channels)
    return torch.embedding(pixels, places)


def pick_grid(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`images[:, rows][:, :, columns]`. Where that is quicker, whole rows are repeated."""
    batch, height, _, channels = images.shape
    if not (_is_less(channels * images.itemsize, _WIDE_PIXEL) and _is_less(height, rows.shape[0])):
        return pick(images, rows.unsqueeze(1), columns)
    wide = pick(images, torch.arange(height, device=rows.device).unsqueeze(1), columns)
    out = torch.embedding(wide.flatten(0, 1).flatten(1), _in_each(batch, height, rows))
    return out.unflatten(2, wide.shape[2:])


def mix(images: Tensor, down: Taps, across: Taps) -> Tensor:
    """Columns are mixed as the rows of a transposed copy, made while the images are lowest."""

    def mix_columns(images: Tensor) -> Tensor:
        return _mix_rows(images.movedim(2, 0).unsqueeze(0), *across)[0].movedim(0, 2).contiguous()

    if _is_less(images.shape[1], down[0].shape[0]):
        return _mix_rows(mix_columns(images), *down)
    return mix_columns(_mix_rows(images, *down))


def _mix_rows(images: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Row `i` of each image becomes the sum of its rows `sources[i]` times `weights[i]`."""
    (batch, height, *row), (size, taps) = images.shape, sources.shape
    targets = torch.arange(batch * size, device=images.device)
    mixed = sparse_segment_sum(
        images.contiguous().view(batch * height, math.prod(row)),
        _in_each(batch, height, sources).flatten(),
        targets.unsqueeze(1).expand(-1, taps).flatten(),
        batch * size,
        weights=weights.expand(batch, size, taps).flatten(),
    )
    return mixed.reshape(batch, size, *row)


def _is_less(first: int, second: int) -> bool:
    """False for a symbolic size, on which a choice of route must put no guard."""
    return is_static(first) and is_static(second) and first < second


def _in_each(count: int, length: int, places: Tensor) -> Tensor:
    """The same `places` in each of `count` runs of `length`."""
    starts = torch.arange(count, device=places.device) * length
    return starts.reshape(count, *[1] * places.ndim) + places

"""Moves and mixes the pixels of channels-last images, by their positions along an axis."""

import math

import torch
from torch import Tensor

from torch_tfops._core.dtypes import WIDE_UNSIGNED
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.tracing import is_static
from torch_tfops.image._taps import Taps
from torch_tfops.segment import sparse_segment_sum
from torch_tfops.segment._internal import Spread

_FEW_CHANNELS = 4


def pick(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`images[:, rows, columns]`, which torch computes an element at a time."""
    batch, height, width, channels = images.shape
    places = _in_each(batch, height * width, rows * width + columns)
    return _take_rows(images.reshape(batch * height * width, channels), places)


def grows_thin(images: Tensor, height: int) -> bool:
    """Whether it is quickest to resize the columns first, and then to work on whole rows."""
    return _is_thin(images) and images.shape[1] < height


def pick_grid(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`images[:, rows][:, :, columns]`."""
    if not grows_thin(images, rows.shape[0]):
        return pick(images, rows.unsqueeze(1), columns)
    batch, height, _, channels = images.shape
    places = columns.unsqueeze(1) * channels + torch.arange(channels, device=columns.device)
    lines = images.flatten(0, 1).flatten(1).gather(1, places.flatten().expand(batch * height, -1))
    out = _take_rows(lines, _in_each(batch, height, rows))
    return out.unflatten(2, (len(columns), channels))


def mix(images: Tensor, down: Taps, across: Taps) -> Tensor:
    """Columns cost more than rows, so they are mixed while the images are lowest."""
    heights = images.shape[1], down[0].shape[0]
    if all(map(is_static, heights)) and heights[0] < heights[1]:
        return _mix_rows(_mix_columns(images, *across), *down)
    return _mix_columns(_mix_rows(images, *down), *across)


def _is_thin(images: Tensor) -> bool:
    """Whether its pixels are too short for the CPU's kernels to treat each as a row."""
    is_eager = is_ordinary(images) and images.is_cpu
    return is_eager and images.shape[3] <= _FEW_CHANNELS and images.dtype not in WIDE_UNSIGNED


def _take_rows(matrix: Tensor, places: Tensor) -> Tensor:
    if is_ordinary(matrix) and matrix.dtype == torch.float32:  # ours reuses large results' memory
        return Spread.op(matrix, places.flatten(), "sum").unflatten(0, places.shape)
    return torch.embedding(matrix, places)


def _mix_columns(images: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """As the rows of a transposed copy, so that all lines share one set of indices."""
    if not _is_thin(images):
        mixed = _mix_rows(images.movedim(2, 0).unsqueeze(0), sources, weights)
        return mixed.squeeze(0).movedim(0, 2).contiguous()
    batch, height, width, channels = images.shape
    columns = images.reshape(batch * height, width * channels).T.contiguous()  # by blocks
    mixed = _mix_rows(columns.view(1, width, channels, batch * height), sources, weights)
    return mixed.flatten(0, 2).T.contiguous().view(batch, height, len(sources), channels)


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


def _in_each(count: int, length: int, places: Tensor) -> Tensor:
    """The same `places` in each of `count` runs of `length`."""
    starts = torch.arange(count, device=places.device) * length
    return starts.reshape(count, *[1] * places.ndim) + places

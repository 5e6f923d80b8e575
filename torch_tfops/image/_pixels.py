"""Moves the pixels of channels-last images, of any dtype, by their positions."""

import torch
from torch import Tensor

from torch_tfops._core.dtypes import WIDE_UNSIGNED
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.segment._internal import Spread

_FEW_CHANNELS = 4


def pick(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`images[:, rows, columns]`, which torch computes an element at a time."""
    batch, height, width, channels = images.shape
    places = in_each(batch, height * width, rows * width + columns)
    return _take_rows(images.reshape(batch * height * width, channels), places)


def pick_grid(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`images[:, rows][:, :, columns]`. Thin pixels are picked while the images are lowest."""
    is_eager = is_ordinary(images) and images.is_cpu and images.dtype not in WIDE_UNSIGNED
    if not is_eager or images.shape[3] > _FEW_CHANNELS:
        return pick(images, rows.unsqueeze(1), columns)
    if images.shape[1] < len(rows):
        return _pick_lines(_pick_columns(images, columns), rows)
    return _pick_columns(_pick_lines(images, rows), columns)


def _pick_lines(images: Tensor, rows: Tensor) -> Tensor:
    if not images.is_contiguous():
        return images.index_select(1, rows)
    places = in_each(images.shape[0], images.shape[1], rows)
    return _take_rows(images.flatten(0, 1).flatten(1), places).unflatten(2, images.shape[2:])


def _pick_columns(images: Tensor, columns: Tensor) -> Tensor:
    batch, height, _, channels = images.shape
    places = columns.unsqueeze(1) * channels + torch.arange(channels, device=columns.device)
    lines = images.flatten(2).gather(2, places.flatten().expand(batch, height, -1))
    return lines.unflatten(2, (len(columns), channels))


def in_each(count: int, length: int, places: Tensor) -> Tensor:
    """The same `places` in each of `count` runs of `length`."""
    starts = torch.arange(count, device=places.device) * length
    return starts.reshape(count, *[1] * places.ndim) + places


def _take_rows(matrix: Tensor, places: Tensor) -> Tensor:
    if is_ordinary(matrix) and matrix.dtype == torch.float32:  # ours reuses large results' memory
        return Spread.op(matrix, places.flatten(), "sum").unflatten(0, places.shape)
    return torch.embedding(matrix, places)

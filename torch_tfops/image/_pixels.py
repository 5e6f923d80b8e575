"""Moves and mixes the pixels of channels-last images, by their positions along an axis."""

import math

import torch
from torch import Tensor

from torch_tfops.segment import sparse_segment_sum


def pick(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`images[:, rows, columns]`, which torch computes an element at a time."""
    batch, height, width, channels = images.shape
    places = _in_each(batch, height * width, rows * width + columns)
    pixels = images.reshape(batch * height * width, channels)
    return torch.embedding(pixels, places)


def mix(images: Tensor, dim: int, sources: Tensor, weights: Tensor) -> Tensor:
    """Along `dim`, position `i` becomes the sum of positions `sources[i]` times `weights[i]`."""
    outer, inner = images.shape[:dim], images.shape[dim + 1 :]
    lines, (size, taps) = math.prod(outer), sources.shape
    targets = torch.arange(lines * size, device=images.device)
    mixed = sparse_segment_sum(
        images.flatten(0, dim),
        _in_each(lines, images.shape[dim], sources).flatten(),
        targets.unsqueeze(1).expand(-1, taps).flatten(),
        lines * size,
        weights=weights.expand(lines, size, taps).flatten(),
    )
    return mixed.reshape(*outer, size, *inner)


def _in_each(count: int, length: int, places: Tensor) -> Tensor:
    """The same `places` in each of `count` runs of `length`."""
    starts = torch.arange(count, device=places.device) * length
    return starts.reshape(count, *[1] * places.ndim) + places

"""Pooling needs no communication, as long as the dimensions that windows span are whole."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_tfops.distributed._shards import Layout, Rule
from torch_tfops.pooling import _primitives as pooling
from torch_tfops.pooling._axes import unpack


def _layout(*args: Any, gives_indices: bool = False) -> Layout:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    axes, inner_dims = args[len(tensors) : len(tensors) + 2]
    rank, pooled = tensors[0].ndim, len(unpack(axes))
    names: list[int | None] = [*range(rank - inner_dims - pooled)]
    # An index, unlike a tap, also counts along the inner dimensions.
    if not gives_indices and not any(choices.dtype == torch.int64 for choices in tensors[1:]):
        names += [*[None] * pooled, *range(rank - inner_dims, rank)]
    return Layout([names] * len(tensors), [names] * 2)


_BY_VALUE, _BY_INDEX = Rule(_layout), Rule(functools.partial(_layout, gives_indices=True))

RULES = {
    pooling.Max: _BY_VALUE,
    pooling.MaxWithTaps: _BY_VALUE,
    pooling.Gather: _BY_VALUE,
    pooling.Scatter: _BY_VALUE,
    pooling.Average: _BY_VALUE,
    pooling.Spread: _BY_VALUE,
    pooling.Find: _BY_INDEX,
    pooling.Locate: _BY_INDEX,
}

"""What the derivative and vmap rules of several families share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """A view whose first dimension is vmap's batch, along which an unbatched tensor repeats."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def all_batch_first(args: Sequence[Any], in_dims: Sequence[Any], size: int) -> list[Any]:
    """As `batch_first`, for each of `args` that is a tensor."""
    pairs = zip(args, in_dims, strict=True)
    return [batch_first(arg, dim, size) if isinstance(arg, Tensor) else arg for arg, dim in pairs]


def or_zeros(tensor: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if tensor is None else tensor


def total(terms: Sequence[Tensor]) -> Tensor:
    """Unlike `sum`, this spends no op on adding the first term to 0."""
    return sum(terms[1:], terms[0])

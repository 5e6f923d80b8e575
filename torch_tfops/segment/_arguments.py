"""Turns the arguments of the segment functions into what their ops take."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import (
    Number,
    Size,
    TensorLike,
    as_indices,
    as_number,
    as_size,
    as_tensor,
    as_tensor_like,
)


def with_ids(
    op: str, data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> tuple[Tensor, Tensor, Any]:
    data = as_tensor(op, "data", data)
    segment_ids = as_indices(op, "segment_ids", segment_ids, data.device)
    return data, segment_ids, as_size(op, "num_segments", num_segments)


def with_sorted_ids(
    op: str, data: TensorLike, segment_ids: TensorLike, num_segments: Size | None
) -> tuple[Tensor, Tensor, Any]:
    if num_segments is None:
        return *with_ids(op, data, segment_ids, 0)[:2], None
    return with_ids(op, data, segment_ids, num_segments)


def as_empty_value(op: str, value: Number | None) -> Any:
    return None if value is None else as_number(op, "empty_value", value)


def as_weights(op: str, weights: TensorLike | None, data: Tensor) -> Tensor | None:
    if weights is None:
        return None
    tensor = as_tensor(op, "weights", weights, data.device)
    if isinstance(weights, (list, tuple)) and tensor.is_floating_point():
        dtype = torch.promote_types(data.dtype, tensor.dtype)
        return as_tensor_like(op, "weights", weights, dtype, data.device)
    return tensor

"""`embedding_bag`. It only puts its arguments in order for the ops."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import (
    Number,
    Size,
    TensorLike,
    as_flag,
    as_float,
    as_indices,
    as_size,
    as_tensor,
    as_tensor_like,
    as_text,
)
from torch_tfops._core.dtypes import accumulator
from torch_tfops.embedding._bags import _ops
from torch_tfops.embedding._bags._ops import OP
from torch_tfops.embedding._entries import jagged_entries


def embedding_bag(
    input: TensorLike,
    weight: TensorLike,
    offsets: TensorLike | None = None,
    max_norm: Number | None = None,
    norm_type: Number = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: TensorLike | None = None,
    include_last_offset: bool = False,
    padding_idx: Size | None = None,
) -> Tensor:
    """Reduces bags of the rows of `weight`, as `torch.nn.functional.embedding_bag` does.

    Args:
        input: Rows of `weight`: one vector that `offsets` cuts into bags, or a matrix or jagged
            tensor with a bag in each row. One outside the table raises IndexError.
        weight: The table, a matrix of floats.
        offsets: Where each bag starts. They start at 0 and must not decrease.
        max_norm, norm_type: Rows that are used and have a larger norm are first scaled down to it,
            in place.
        scale_grad_by_freq: Whether to divide a row's gradient by how often `input` names it.
        mode: "sum", "mean" or "max". An empty bag gives 0. In a max the first of equal values gets
            the gradient, and a NaN propagates.
        sparse: Whether `weight` gets a sparse gradient, with one row for each distinct index. That
            serves first-order, unbatched reverse mode only.
        per_sample_weights: A differentiable factor for each element of `input`, for a sum.
        include_last_offset: Whether `offsets` ends with the length of `input`, as in a CSR matrix.
        padding_idx: An index that is skipped: a mean does not count it, and it gets no gradient.

    Example:
        >>> table = torch.tensor([[1.0], [10.0], [100.0]])
        >>> tfops.embedding_bag([0, 1, 2, 1], table, [0, 2, 2], padding_idx=2)
        tensor([[ 5.5000],
                [ 0.0000],
                [10.0000]])
    """
    weights: Any = per_sample_weights
    if max_norm is None and scale_grad_by_freq is False:
        usual = mode, sparse, weights, include_last_offset, padding_idx
        if (out := _ops.attempt(input, weight, offsets, *usual)) is not None:
            return out
    table = as_tensor(OP, "weight", weight)
    indices = as_indices(OP, "input", input, table.device)
    if indices.is_nested:
        if offsets is not None:
            raise ValueError(f"{OP}: offsets must be None, since a nested input has its own")
        indices, offsets, weights = jagged_entries(
            OP, "input", indices, "per_sample_weights", weights
        )
        include_last_offset = True
    if weights is not None:
        dtype = accumulator(table.dtype)
        weights = as_tensor_like(OP, "per_sample_weights", weights, dtype, table.device)
    starts = None if offsets is None else as_indices(OP, "offsets", offsets, table.device)
    options: dict[str, Any] = {
        "scale_grad_by_freq": as_flag(OP, "scale_grad_by_freq", scale_grad_by_freq),
        "mode": as_text(OP, "mode", mode),
        "sparse": as_flag(OP, "sparse", sparse),
        "per_sample_weights": weights,
        "include_last_offset": as_flag(OP, "include_last_offset", include_last_offset),
        "padding_idx": None if padding_idx is None else as_size(OP, "padding_idx", padding_idx),
    }
    if max_norm is not None:
        norm = as_float(OP, "max_norm", max_norm), as_float(OP, "norm_type", norm_type)
        used, rows = _ops.RENORMALIZED_ROWS(indices, table.detach(), *norm)
        # A lookup in no columns finds any other fault before the table changes.
        _ops.EMBEDDING_BAG(indices, table[:, :0], starts, **options)
        with torch.no_grad():
            table.index_put_((used,), rows)
    return _ops.EMBEDDING_BAG(indices, table, starts, **options)

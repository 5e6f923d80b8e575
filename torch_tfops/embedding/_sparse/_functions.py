"""TensorFlow's two lookups. They only put their arguments in order for the op."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tfops._core.arguments import (
    Number,
    Size,
    TensorLike,
    as_flag,
    as_float,
    as_size,
    as_tensor,
    as_text,
)
from torch_tfops.embedding._entries import entries_of
from torch_tfops.embedding._sparse._ops import BASIC, LOOKUP_ENTRIES, SAFE, Names


def embedding_lookup_sparse(
    params: TensorLike | Sequence[Tensor],
    sp_ids: Tensor,
    sp_weights: Tensor | None,
    combiner: str | None = None,
    max_norm: Number | None = None,
    allow_fast_lookup: bool = False,
    *,
    sparse_gradient: bool = False,
) -> Tensor:
    """Combines the rows of `params` that each row of a sparse tensor names.

    Args:
        params: The table, or a list of its consecutive shards, cut as `tensor_split` cuts.
        sp_ids: A COO, CSR or jagged tensor of rows of `params`. Each stored entry counts, even a 0
            or one that repeats another's indices. An id outside the table raises IndexError.
        sp_weights: None, or differentiable weights with the very entries of `sp_ids`.
        combiner: "sum", "mean" (the default), which divides by the sum of the weights, or "sqrtn",
            which divides by their norm. An empty row or a divisor of 0 gives 0.
        max_norm: Rows with a larger L2 norm count as scaled down to it. `params` does not change.
        allow_fast_lookup: Has no effect.
        sparse_gradient: As for `sparse_segment_sum`.

    Returns:
        A row for each index in the first dimension of `sp_ids`, up to the last that has an entry,
        as in TensorFlow. `safe_embedding_lookup_sparse` keeps the empty rows after it.

    Example:
        >>> places = [[0, 0, 1], [0, 1, 0]]
        >>> ids = torch.sparse_coo_tensor(places, [0, 2, 1], (3, 2), check_invariants=True)
        >>> tfops.embedding_lookup_sparse(torch.tensor([[1.0], [10.0], [100.0]]), ids, None)
        tensor([[50.5000],
                [10.0000]])
    """
    return _look_up(BASIC, params, sp_ids, sp_weights, combiner, max_norm, None, sparse_gradient)


def safe_embedding_lookup_sparse(
    embedding_weights: TensorLike | Sequence[Tensor],
    sparse_ids: Tensor,
    sparse_weights: Tensor | None = None,
    combiner: str | None = "mean",
    default_id: Size | None = None,
    max_norm: Number | None = None,
    allow_fast_lookup: bool = False,
    *,
    sparse_gradient: bool = False,
) -> Tensor:
    """As `embedding_lookup_sparse`, but it skips invalid entries and keeps every row.

    It skips negative ids and, unless it sums, weights that are not positive. It combines along the
    last dimension of `sparse_ids`, so the result's shape starts with all the others.

    Args:
        default_id: The id for a row that has no entry left; by default such a row gives 0.

    Example:
        >>> places = [[0, 0, 1], [0, 1, 0]]
        >>> ids = torch.sparse_coo_tensor(places, [0, -1, -1], (3, 2), check_invariants=True)
        >>> tfops.safe_embedding_lookup_sparse(torch.tensor([[1.0], [10.0]]), ids, default_id=1)
        tensor([[ 1.],
                [10.],
                [10.]])
    """
    given = embedding_weights, sparse_ids, sparse_weights
    return _look_up(SAFE, *given, combiner, max_norm, default_id, sparse_gradient)


def _look_up(
    names: Names,
    params: Any,
    ids: Tensor,
    weights: Tensor | None,
    combiner: str | None,
    max_norm: Number | None,
    default_id: Size | None,
    sparse_gradient: bool,
) -> Tensor:
    op = names.op
    shards = [
        as_tensor(op, names.params, shard) for shard in (params if _is_cut(params) else [params])
    ]
    return LOOKUP_ENTRIES(
        shards,
        *entries_of(op, names.ids, ids, names.weights, weights),
        "mean" if combiner is None else as_text(op, "combiner", combiner),
        None if max_norm is None else as_float(op, "max_norm", max_norm),
        names.op == SAFE.op,
        None if default_id is None else as_size(op, "default_id", default_id),
        as_flag(op, "sparse_gradient", sparse_gradient),
    )


def _is_cut(params: Any) -> bool:
    """Nested lists of numbers are one table."""
    is_list = isinstance(params, (list, tuple, torch.nn.ParameterList))
    return is_list and all(isinstance(shard, (Tensor, np.ndarray)) for shard in params)

"""Weights that broadcast against the rows.

The gather kernels take heads: weights whose dimensions are the leading ones of a row. Any other
form becomes that by expanding and permuting the table, and a sum may instead be a formula.
"""

import itertools
import math
from collections.abc import Callable

from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops.segment._edges._gathering import (
    are_heads,
    as_heads,
    checked_weights,
    fill_empty,
    reduce_edges,
    weighted_form,
)
from torch_tfops.segment._edges._primitives import Gather
from torch_tfops.segment._formulas._primitives import sum_onto
from torch_tfops.segment._formulas._terms import Formula
from torch_tfops.segment._rows._primitives import LINEAR


def reduce_weighted(
    gather: Gather,
    data: Tensor,
    weights: Tensor | None,
    reduction: str,
    empty_value: float | None = None,
) -> Tensor:
    """`reduce_edges`, for a user's weights."""
    if weights is not None and reduction in LINEAR and not are_heads(data, weights):
        weights = checked_weights(gather, data, weights)
        if len(runs := _runs(data, weights)) <= 2:
            return fill_empty(gather, _sum(gather, data, weights, runs, reduction), empty_value)
    return by_heads(
        gather, data, weights, lambda x, w: reduce_edges(gather, x, w, reduction, empty_value)
    )


def by_heads(
    gather: Gather,
    data: Tensor,
    weights: Tensor | None,
    reduce: Callable[[Tensor, Tensor | None], Tensor],
) -> Tensor:
    """Calls `reduce(table, heads)`, with the dimensions that the weights share put last."""
    if weights is None or are_heads(data, weights):
        return reduce(data, as_heads(gather, data, weights))
    weights = checked_weights(gather, data, weights)
    dims = [0, *sorted(range(1, data.ndim), key=lambda dim: bool(weights.shape[dim] == 1))]
    # Widened first, or each copy's gradient would be rounded before they are added.
    table = dtypes.widened(data).expand(-1, *_row_shape(data, weights)).permute(dims).contiguous()
    out = reduce(table, weights.flatten(1))
    out = dtypes.cast(out, data.dtype) if out.is_floating_point() else out
    return out.permute([dims.index(dim) for dim in range(data.ndim)]).contiguous()


def _row_shape(data: Tensor, weights: Tensor) -> list[int]:
    pairs = zip(data.shape[1:], weights.shape[1:], strict=True)
    return [theirs if size == 1 else size for size, theirs in pairs]


def _runs(data: Tensor, weights: Tensor) -> list[tuple[int, int]]:
    """Pairs of the data's and weights' sizes, after merging neighbours that broadcast alike."""
    pairs = zip(data.shape[1:], weights.shape[1:], strict=True)
    sizes = [(size, theirs) for size, theirs in pairs if size != 1 or theirs != 1]
    runs = itertools.groupby(sizes, lambda pair: (bool(pair[0] == 1), bool(pair[1] == 1)))
    merged = [zip(*run, strict=True) for _, run in runs]
    return [(math.prod(ours), math.prod(theirs)) for ours, theirs in merged]


def _sum(
    gather: Gather, data: Tensor, weights: Tensor, runs: list[tuple[int, int]], reduction: str
) -> Tensor:
    shape = _row_shape(data, weights)
    table_shape, weight_shape = zip(*[(1, 1), *runs][-2:], strict=True)
    gather, weights, _, is_void = weighted_form(gather, weights.flatten(1), reduction)
    table = dtypes.widened(data).reshape(data.shape[0], *table_shape)
    weights = weights.unflatten(1, weight_shape)
    formula = Formula(index_factor=table, edge_factor=weights)
    out = sum_onto("id", formula, gather, *_row_shape(table, weights))
    if is_void is not None:
        out = out.masked_fill(is_void.unflatten(1, weight_shape), 0)
    return dtypes.cast(out.reshape(gather.num_segments, *shape), data.dtype)

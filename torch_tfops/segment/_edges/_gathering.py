"""What the sorted, sparse and grouped ops share: from checked edges to calls of the primitives."""

import math

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_beside
from torch_tfops._dtensor.detection import has_sharded_rows
from torch_tfops.segment import _checks
from torch_tfops.segment._edges._primitives import Gather, messages
from torch_tfops.segment._ids._portable import sizes_from
from torch_tfops.segment._rows._primitives import LINEAR, Spread
from torch_tfops.segment._rows._products import per_row


def reduce_edges(
    gather: Gather,
    data: Tensor,
    weights: Tensor | None,
    reduction: str,
    empty_value: float | None = None,
) -> Tensor:
    """`weights` come from `as_heads`. Empty segments of a min or max are 0 by default."""
    if weights is not None:
        indexed, weights, reduction = weighted_form(gather, weights, reduction)
        if gather.edges.indices is None and has_sharded_rows(data):  # indices would gather them
            table, weights = messages(gather, data.to(weights.dtype), weights), None
        else:  # only sums have weighted kernels for half types
            gather, table = indexed, data if reduction in LINEAR else data.to(weights.dtype)
    else:
        table = data
    if reduction in ("min", "max"):
        fill = _checks.fill_for(gather.op, data, 0 if empty_value is None else empty_value)
        return gather.reduce(table, weights, reduction, fill.to(table.dtype)).to(data.dtype)
    if data.is_complex() and reduction == "mean":  # whose gradient takes real weights
        out = gather.reduce(torch.view_as_real(data.resolve_conj()), None, reduction)
        out = torch.view_as_complex(out)
    else:
        out = gather.reduce(table, weights, reduction)
    return fill_empty(gather, out if table is data else out.to(data.dtype), empty_value)


def fill_empty(gather: Gather, out: Tensor, empty_value: float | None) -> Tensor:
    if empty_value is None:
        return out
    fill = _checks.fill_for(gather.op, out, empty_value)
    return torch.where(per_row(segment_sizes(gather) == 0, out), fill, out)


def segment_sizes(gather: Gather) -> Tensor:
    assert gather.edges.ends is not None
    return sizes_from(gather.edges.ends)


def as_heads(gather: Gather, data: Tensor, weights: Tensor | None) -> Tensor | None:
    """Checks a user's weights, and returns them as a matrix in the dtype of the arithmetic."""
    if weights is None:
        return None
    op, shape = gather.op, tuple(weights.shape)
    check_beside(op, "weights", weights, "data", data)
    if data.dtype not in dtypes.FLOATS:
        raise ValueError(f"{op}: weights need real floating-point data, got {data.dtype}")
    if weights.is_complex():
        raise ValueError(f"{op}: weights must be real, got {weights.dtype}")
    heads = shape[1:]
    while heads and heads[-1] == 1:
        heads = heads[:-1]
    if not 1 <= len(shape) <= data.ndim or not _checks.is_prefix(op, heads, tuple(data.shape[1:])):
        raise ValueError(
            f"{op}: weights must have a row for each id, whose shape is a prefix of "
            f"{list(data.shape[1:])} and then ones; got shape {list(shape)}"
        )
    _checks.check_length(op, "weights", weights, gather.edges.ids)
    weights = dtypes.cast(weights, dtypes.accumulator(data.dtype))
    return weights if len(shape) == 2 else weights.reshape(shape[0], math.prod(heads))


def weighted_form(gather: Gather, weights: Tensor, reduction: str) -> tuple[Gather, Tensor, str]:
    """What the primitive takes: edges with indices, and an average as a sum with other weights."""
    edges = gather.edges
    if reduction in ("mean", "sqrt_n"):
        own_rows = gather._replace(edges=edges._replace(indices=None))
        weights, reduction = _normalized(own_rows, weights, reduction), "sum"
    if edges.indices is None:
        indices = torch.arange(weights.shape[0], device=weights.device)
        gather = gather._replace(edges=edges._replace(indices=indices))
    return gather, weights, reduction


def _normalized(gather: Gather, weights: Tensor, reduction: str) -> Tensor:
    ids = gather.edges.ids
    is_dropped = ids.unsqueeze(1) < 0 if gather.edges.may_drop else None
    if is_dropped is not None:
        weights = weights.masked_fill(is_dropped, 0)
    totals = gather.reduce(weights if reduction == "mean" else weights.square())
    # A denominator of zero gives 0, with no gradient.
    totals = torch.where(totals == 0, torch.inf, totals) if reduction == "mean" else _root(totals)
    divisors = Spread.op(totals, ids, "sum")
    return weights / (divisors if is_dropped is None else divisors.masked_fill(is_dropped, 1))


def _root(totals: Tensor) -> Tensor:
    is_zero = totals == 0
    return torch.where(is_zero, torch.inf, totals.masked_fill(is_zero, 1).sqrt())

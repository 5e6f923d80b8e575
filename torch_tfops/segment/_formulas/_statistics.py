"""The reductions of `segment_reduce` that take two passes over the edges, and log-softmax."""

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.dtypes import widened
from torch_tfops.segment._edges._gathering import segment_sizes, weighted_form
from torch_tfops.segment._edges._portable import by_head
from torch_tfops.segment._edges._primitives import Gather
from torch_tfops.segment._formulas._primitives import GatherWinners, sum_onto
from torch_tfops.segment._formulas._terms import Formula
from torch_tfops.segment._rows._primitives import Spread
from torch_tfops.segment._rows._products import per_row

DTYPES = {
    **dict.fromkeys(["logsumexp", "var", "std"], dtypes.FLOATS),
    **dict.fromkeys(["argmax", "argmin"], dtypes.REALS),
}


def statistic(
    gather: Gather, data: Tensor, weights: Tensor | None, name: str, correction: int
) -> Tensor:
    """`weights` come from `as_heads`."""
    if weights is not None:
        gather, weights, *_ = weighted_form(gather, weights, "sum")
    if name in ("argmax", "argmin"):
        table = data if weights is None else widened(data)
        best = _extremum(gather, table, weights, name.removeprefix("arg"))
        return GatherWinners.op(table, weights, best, *gather.edges, gather.op)
    if name == "logsumexp":
        largest = _extremum(gather, widened(data), weights, "max")
        totals = _total("exp", gather, widened(data), weights, -_finite(largest))
        return dtypes.cast(largest + _log_unless_zero(totals), data.dtype)
    variance = _variance(gather, widened(data), weights, correction)
    if name == "var":
        return dtypes.cast(variance, data.dtype)
    is_zero = variance == 0  # where the root has no derivative
    return dtypes.cast(variance.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0), data.dtype)


def log_softmax(gather: Gather, data: Tensor) -> Tensor:
    """The largest row is subtracted first, so that large rows do not round the logarithm away."""
    rows, ids = _split(widened(data), 1), gather.edges.ids
    largest = _finite(_extremum(gather, rows, None, "max"))
    shifted = (rows - Spread.op(largest, ids, "sum")).masked_fill_(rows == torch.inf, 0)
    width = rows.shape[2]
    totals = sum_onto("id", Formula(edge_term=shifted, function="exp"), gather, 1, width)
    logs = Formula(id_term=-_log_unless_zero(totals), edge_term=shifted, function="rectifier")
    out = sum_onto("edge", logs, gather, 1, width)
    if gather.edges.may_drop:
        out = out.masked_fill_(per_row(ids < 0, out), -torch.inf)
    return dtypes.cast(_joined(out, data), data.dtype)


def _variance(gather: Gather, table: Tensor, weights: Tensor | None, correction: int) -> Tensor:
    sizes = per_row(segment_sizes(gather), table)
    means = gather.reduce(table, weights) / sizes.clamp(min=1)
    halves = _total("half_square", gather, table, weights, -means)
    return torch.where(sizes > correction, 2 * halves / (sizes - correction).clamp(min=1), 0)


def _total(
    function: str, gather: Gather, table: Tensor, weights: Tensor | None, offsets: Tensor
) -> Tensor:
    """Each segment's sum of `function(row + offset)`."""
    heads = 1 if weights is None else weights.shape[1]
    rows, formula = _split(table, heads), Formula(id_term=_split(offsets, heads))
    if gather.edges.indices is None:
        formula = formula._replace(edge_term=rows, function=function)
    else:
        scale = None if weights is None else weights.unsqueeze(2)
        formula = formula._replace(index_term=rows, scale=scale, function=function)
    return _joined(sum_onto("id", formula, gather, heads, rows.shape[2]), offsets)


def _split(rows: Tensor, heads: int) -> Tensor:
    """DTensor cannot always reshape a matrix that is sharded, but can unsqueeze it."""
    return rows.unsqueeze(1) if rows.ndim == 2 and heads == 1 else by_head(rows, heads)


def _joined(rows: Tensor, like: Tensor) -> Tensor:
    return rows.squeeze(1) if like.ndim == 2 and rows.shape[1] == 1 else rows.reshape(like.shape)


def _extremum(gather: Gather, table: Tensor, weights: Tensor | None, reduction: str) -> Tensor:
    return gather.reduce(table.detach(), None if weights is None else weights.detach(), reduction)


def _finite(values: Tensor) -> Tensor:
    """For a shift. Subtracting an infinity from itself would give NaN."""
    return values.clamp(*dtypes.LIMITS[values.dtype])


def _log_unless_zero(totals: Tensor) -> Tensor:
    return totals.masked_fill(totals == 0, 1).log()

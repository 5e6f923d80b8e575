"""What the sorted, sparse and grouped ops share: from checked edges to calls of the primitives."""

import math

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_beside
from torch_tfops._dtensor.detection import has_sharded_rows
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.tracing import larger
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
    is_void = None
    if weights is not None:
        indexed, weights, reduction, is_void = weighted_form(gather, weights, reduction)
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
        out = zero_void(gather.reduce(table, weights, reduction), is_void)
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
    matrix = checked_weights(gather, data, weights, max(weights.ndim, 2))
    if not are_heads(data, weights):  # only a sparse gradient cannot broadcast them
        raise ValueError(
            f"{gather.op}: with sparse_gradient=True, a row of weights must have a prefix of the "
            f"shape {list(data.shape[1:])} and then ones; got shape {list(weights.shape)}"
        )
    return matrix.flatten(1)


def are_heads(data: Tensor, weights: Tensor) -> bool:
    """Whether only the weights broadcast, and only along a row's last dimensions."""
    has_broadcast = False
    for size, theirs in zip(data.shape[1:], weights.shape[1:], strict=False):
        if theirs != 1 and (size == 1 or has_broadcast):
            return False
        has_broadcast = has_broadcast or bool(theirs == 1 and size != 1)
    return True


def checked_weights(gather: Gather, data: Tensor, weights: Tensor, rank: int = 0) -> Tensor:
    """Returns them in the accumulator's dtype, padded to `rank` dimensions or to the data's."""
    op, shape = gather.op, tuple(weights.shape)
    check_beside(op, "weights", weights, "data", data)
    if data.dtype not in dtypes.FLOATS:
        raise ValueError(f"{op}: weights need real floating-point data, got {data.dtype}")
    if weights.is_complex():
        raise ValueError(f"{op}: weights must be real, got {weights.dtype}")
    pairs = zip(data.shape[1:], shape[1:], strict=False)
    if not 1 <= len(shape) <= data.ndim or not all(
        size == 1 or theirs == 1 or _checks.is_prefix(op, (theirs,), (size,))
        for size, theirs in pairs
    ):
        raise ValueError(
            f"{op}: weights must have a row for each id, which broadcasts against the first "
            f"dimensions of {list(data.shape[1:])}; got shape {list(shape)}"
        )
    _checks.check_length(op, "weights", weights, gather.edges.ids)
    weights = dtypes.cast(weights, dtypes.accumulator(data.dtype))
    missing = (rank or data.ndim) - len(shape)
    return weights.view(*shape, *[1] * missing) if missing else weights


def weighted_form(
    gather: Gather, weights: Tensor, reduction: str
) -> tuple[Gather, Tensor, str, Tensor | None]:
    """Rewrites a weighted call as the primitive takes it: with indices, and no average.

    An average becomes a sum with normalised weights. It is *void* where its denominator is 0; the
    last result says where that is, by segment and head, for `zero_void`.
    """
    is_void = None
    if reduction in ("mean", "sqrt_n"):
        (weights, is_void), reduction = _normalized(gather.of_own_rows(), weights, reduction), "sum"
    return gather.through_indices(), weights, reduction, is_void


def zero_void(out: Tensor, is_void: Tensor | None) -> Tensor:
    """Zeroes the void averages. Their weights are 0, but an infinite row would still give NaN."""
    if is_void is None:
        return out
    width = math.prod(out.shape[1:]) // larger(is_void.shape[1], 1)
    return out.masked_fill(is_void.unsqueeze(2).expand(-1, -1, width).reshape(out.shape), 0)


def _normalized(gather: Gather, weights: Tensor, reduction: str) -> tuple[Tensor, Tensor | None]:
    ids = gather.edges.ids
    is_dropped = ids.unsqueeze(1) < 0 if gather.edges.may_drop else None
    if is_dropped is not None:
        weights = weights.masked_fill(is_dropped, 0)
    totals = gather.reduce(weights if reduction == "mean" else weights.square())
    is_void = totals == 0
    if reduction == "sqrt_n":
        totals = totals.masked_fill(is_void, 1).sqrt()
    # A denominator of zero gives 0, with no gradient.
    divisors = Spread.op(torch.where(is_void, torch.inf, totals), ids, "sum")
    weights = weights / (divisors if is_dropped is None else divisors.masked_fill(is_dropped, 1))
    # Usually only empty segments are void, and those are 0 already.
    can_look = is_ordinary(divisors) and divisors.is_cpu and divisors.numel() > 0
    return weights, None if can_look and divisors.detach().max().item() < math.inf else is_void

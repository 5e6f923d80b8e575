"""The public sorted, sparse and grouped ops. They check their arguments, and call primitives."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import INT64_MAX
from torch_tfops._core.composite import composite
from torch_tfops._core.traceable import truncated_quotient
from torch_tfops.segment import _checks
from torch_tfops.segment._edges._gathering import (
    as_heads,
    fill_empty,
    reduce_edges,
    segment_sizes,
    weighted_form,
    zero_void,
)
from torch_tfops.segment._edges._primitives import Gather
from torch_tfops.segment._edges._sparse_primitives import SparseLookup
from torch_tfops.segment._edges._terms import Edges
from torch_tfops.segment._formulas import _statistics
from torch_tfops.segment._formulas._weights import by_heads, reduce_weighted
from torch_tfops.segment._ids._primitives import SortedEnds
from torch_tfops.segment._rows._primitives import LINEAR
from torch_tfops.segment._rows._products import per_row
from torch_tfops.segment._rows._softmax_primitives import Softmax

_OP = "segment_reduce"
_DTYPES = {
    **{name: _checks.DTYPES[name] for name in (*LINEAR, "prod", "min", "max")},
    **_statistics.DTYPES,
}


def _sorted(
    reduction: str,
    data: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    *,
    empty_value: float | None = None,
) -> Tensor:
    op = f"segment_{reduction}"
    _checks.check_data(op, data, _checks.DTYPES[reduction])
    gather = _sorted_gather(op, data, None, segment_ids, num_segments)
    if reduction == "mean" and data.dtype in dtypes.INTEGERS:
        return _truncated_mean(gather, data)
    return reduce_edges(gather, data, None, reduction, empty_value)


def _truncated_mean(gather: Gather, data: Tensor) -> Tensor:
    sums = gather.reduce(data.long())
    sizes = per_row(segment_sizes(gather).clamp(min=1), sums)
    if data.dtype != torch.uint64:
        return truncated_quotient(sums, sizes).to(data.dtype)
    # Torch cannot divide uint64, so divide half of it, and correct the last bit.
    quotients = (sums.bitwise_right_shift(1) & INT64_MAX) // sizes * 2  # DTensor's >> is wrong
    return (quotients + (sums - quotients * sizes >= sizes)).to(data.dtype)


def _sorted_gather(
    op: str, data: Tensor, indices: Tensor | None, ids: Tensor, num_segments: int | None
) -> Gather:
    indices, ids = _checked_edges(op, data, indices, ids, "segment_ids")
    _checks.check_num_segments(op, num_segments, math.prod(data.shape[1:]) * data.itemsize)
    ends = SortedEnds.op(ids, num_segments, op)
    return Gather(op, Edges(indices, ids, None, ends), ends.shape[0])


def _sparse(
    reduction: str,
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    *,
    weights: Tensor | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    op = f"sparse_segment_{reduction}"
    _checks.check_data(op, data, dtypes.REALS if reduction == "sum" else dtypes.FLOATS)
    gather = _sorted_gather(op, data, indices, segment_ids, num_segments)
    if not sparse_gradient:
        return reduce_weighted(gather, data, weights, reduction)
    weights, is_void = as_heads(gather, data, weights), None
    if weights is not None:
        gather, weights, reduction, is_void = weighted_form(gather, weights, reduction)
    out = SparseLookup.op(data, weights, gather.num_segments, *gather.edges, reduction, op)
    return zero_void(out, is_void)


def _grouped(
    data: Tensor,
    segment_ids: Tensor,
    ends: Tensor,
    order: Tensor | None,
    reduce: str,
    indices: Tensor | None = None,
    weights: Tensor | None = None,
    empty_value: float | None = None,
    correction: int = 0,
) -> Tensor:
    reduction = reduce.lower()
    if reduction not in _DTYPES:
        raise ValueError(f"{_OP}: reduce must be one of {', '.join(_DTYPES)}, got {reduce!r}")
    if correction < 0:
        raise ValueError(f"{_OP}: correction must not be negative, got {correction}")
    if correction and reduction not in ("var", "std"):
        raise ValueError(f"{_OP}: correction is for var and std, got reduce={reduce!r}")
    _checks.check_data(_OP, data, _DTYPES[reduction])
    gather = _grouped_gather(_OP, data, indices, segment_ids, order, ends)
    if reduction not in _statistics.DTYPES:
        return reduce_weighted(gather, data, weights, reduction, empty_value)
    out = by_heads(
        gather,
        data,
        weights,
        lambda x, w: _statistics.statistic(gather, x, w, reduction, correction),
    )
    return fill_empty(gather, out, empty_value)


def _grouped_gather(
    op: str, data: Tensor, indices: Tensor | None, ids: Tensor, order: Tensor | None, ends: Tensor
) -> Gather:
    edges = Edges(*_checked_edges(op, data, indices, ids, "segments"), order, ends)
    return Gather(op, edges, ends.shape[0])


def _checked_edges(
    op: str, data: Tensor, indices: Tensor | None, ids: Tensor, name: str
) -> tuple[Tensor | None, Tensor]:
    ids = _checks.integer_vector(op, name, ids, data)
    if indices is None:
        _checks.check_length(op, "data", data, ids, name)
    else:
        indices = _checks.integer_vector(op, "indices", indices, data)
        _checks.check_length(op, "indices", indices, ids, name)
    return indices, ids


def _softmax(
    op: str,
    data: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    ends: Tensor | None = None,
    order: Tensor | None = None,
) -> Tensor:
    _checks.check_data(op, data, dtypes.FLOATS)
    if ends is None:
        gather = _sorted_gather(op, data, None, segment_ids, num_segments)
    else:
        gather = _grouped_gather(op, data, None, segment_ids, order, ends)
    if op == "segment_log_softmax":
        return _statistics.log_softmax(gather, data)
    _, ids, order, ends = gather.edges
    out = Softmax.op(dtypes.widened(data), ids, gather.num_segments, order, ends)
    return dtypes.cast(out, data.dtype)


def _define_softmax(op: str) -> Callable[..., Tensor]:
    schema = (
        f"{op}(Tensor data, Tensor segment_ids, SymInt? num_segments=None, "
        "Tensor? ends=None, Tensor? order=None) -> Tensor"
    )
    return composite(schema, functools.partial(_softmax, op))


def _define_sorted(reduction: str) -> Callable[..., Tensor]:
    options = ", *, Scalar? empty_value=None" if reduction in ("min", "max") else ""
    arguments = f"Tensor data, Tensor segment_ids, SymInt? num_segments=None{options}"
    schema = f"segment_{reduction}({arguments}) -> Tensor"
    return composite(schema, functools.partial(_sorted, reduction))


def _define_sparse(reduction: str) -> Callable[..., Tensor]:
    schema = (
        f"sparse_segment_{reduction}(Tensor data, Tensor indices, Tensor segment_ids, "
        "SymInt? num_segments=None, *, Tensor? weights=None, bool sparse_gradient=False) -> Tensor"
    )
    return composite(schema, functools.partial(_sparse, reduction))


SORTED = {name: _define_sorted(name) for name in ("sum", "mean", "prod", "max", "min")}
SPARSE = {name: _define_sparse(name) for name in LINEAR}
SOFTMAX = {op: _define_softmax(op) for op in ("segment_softmax", "segment_log_softmax")}
GROUPED = composite(
    "segment_reduce(Tensor data, Tensor segment_ids, Tensor ends, Tensor? order, str reduce, "
    "Tensor? indices=None, Tensor? weights=None, Scalar? empty_value=None, "
    "int correction=0) -> Tensor",
    _grouped,
)

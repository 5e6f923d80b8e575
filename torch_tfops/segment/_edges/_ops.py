"""The public sorted, sparse and grouped ops. They check their arguments, and call primitives."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import INT64_MAX
from torch_tfops._core.composite import composite
from torch_tfops.segment import _checks
from torch_tfops.segment._edges._gathering import (
    as_heads,
    fill_empty,
    reduce_edges,
    segment_sizes,
    weighted_form,
)
from torch_tfops.segment._edges._primitives import Gather, messages
from torch_tfops.segment._edges._sparse_primitives import SparseLookup
from torch_tfops.segment._edges._terms import Edges
from torch_tfops.segment._ids._primitives import SortedEnds
from torch_tfops.segment._rows._ops import UNSORTED
from torch_tfops.segment._rows._primitives import LINEAR
from torch_tfops.segment._rows._products import per_row

_OP = "segment_reduce"
_UNFUSED = "logsumexp", "argmax", "argmin"
_REDUCTIONS = ("sum", "mean", "sqrt_n", "prod", "min", "max", *_UNFUSED)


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
        return sums.div(sizes, rounding_mode="trunc").to(data.dtype)
    # Torch cannot divide uint64, so divide half of it, and correct the last bit.
    quotients = (sums.bitwise_right_shift(1) & INT64_MAX) // sizes * 2  # DTensor's >> is wrong
    return (quotients + (sums - quotients * sizes >= sizes)).to(data.dtype)


def _sorted_gather(
    op: str, data: Tensor, indices: Tensor | None, ids: Tensor, num_segments: int | None
) -> Gather:
    ids = _checks.integer_vector(op, "segment_ids", ids, data)
    if indices is None:
        _checks.check_length(op, "data", data, ids)
    else:
        indices = _checks.integer_vector(op, "indices", indices, data)
        _checks.check_length(op, "indices", indices, ids)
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
    weights = as_heads(gather, data, weights)
    if not sparse_gradient:
        return reduce_edges(gather, data, weights, reduction)
    if weights is not None:
        gather, weights, reduction = weighted_form(gather, weights, reduction)
    return SparseLookup.op(data, weights, gather.num_segments, *gather.edges, reduction, op)


def _grouped(
    data: Tensor,
    segment_ids: Tensor,
    ends: Tensor,
    order: Tensor | None,
    reduce: str,
    indices: Tensor | None = None,
    weights: Tensor | None = None,
    empty_value: float | None = None,
) -> Tensor:
    reduction = reduce.lower()
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{_OP}: reduce must be one of {', '.join(_REDUCTIONS)}, got {reduce!r}")
    _checks.check_data(_OP, data, _checks.DTYPES[reduction])
    ids = _checks.integer_vector(_OP, "segments", segment_ids, data)
    if indices is None:
        _checks.check_length(_OP, "data", data, ids, "segments")
    else:
        indices = _checks.integer_vector(_OP, "indices", indices, data)
        _checks.check_length(_OP, "indices", indices, ids, "segments")
    gather = Gather(_OP, Edges(indices, ids, order, ends), ends.shape[0])
    weights = as_heads(gather, data, weights)
    if reduction not in _UNFUSED:
        return reduce_edges(gather, data, weights, reduction, empty_value)
    out = UNSORTED[reduction](messages(gather, data, weights), ids, gather.num_segments)
    return fill_empty(gather, out.to(data.dtype) if reduction == "logsumexp" else out, empty_value)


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
GROUPED = composite(
    "segment_reduce(Tensor data, Tensor segment_ids, Tensor ends, Tensor? order, str reduce, "
    "Tensor? indices=None, Tensor? weights=None, Scalar? empty_value=None) -> Tensor",
    _grouped,
)

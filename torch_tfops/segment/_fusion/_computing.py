"""Computes what was read, with our primitives. Tables and results are matrices in here."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.rules import total
from torch_tfops.segment._along._primitives import AddAlong, TakeAlong
from torch_tfops.segment._edges._primitives import Gather
from torch_tfops.segment._edges._terms import Edges, Gate
from torch_tfops.segment._fusion import _ops
from torch_tfops.segment._fusion._messages import Mask, Placed, Term
from torch_tfops.segment._fusion._spellings import Computed, Index, Lookup, Outside, Scatter, but
from torch_tfops.segment._ids._primitives import CheckedIndices
from torch_tfops.segment._rows._primitives import Add


def reduce(like: Tensor, scatter: Scatter, terms: Sequence[Term]) -> Any:
    """The result of `scatter`, from `terms` or else from its rows. It has the row of `like`."""
    if scatter.segments is None:
        scatter = scatter._replace(segments=scatter.start.shape[scatter.dim])
    _, ids, dim, count, reduction, op, start, includes_start = scatter
    if reduction in ("min", "max"):
        return _extremum(like, scatter, terms)
    is_zero = not isinstance(start, Tensor) and not start
    is_rounded_once = reduction == "sum" and len(terms) <= 1 and is_zero
    dtype = like.dtype if is_rounded_once else dtypes.accumulator(like.dtype)
    if terms:
        out = shaped(total([_sum(scatter, term, dtype) for term in terms]), like, dim)
    elif scatter.rows is not None:
        out = _sum_of_rows(scatter)
    else:  # every element is 1
        sizes = _sizes(ids, count, op).to(dtype).unsqueeze(1)
        out = shaped(sizes.expand(-1, math.prod(but(dim, like.shape))), like, dim)
    if includes_start and not is_zero:
        out = out + start
    if reduction != "sum":
        out = dtypes.widened(out)
        sizes = (_sizes(ids, count, op) + int(includes_start)).clamp(min=1).to(out.dtype)
        out = out / _along(sizes if reduction == "mean" else sizes.sqrt(), like, dim)
    return (out if is_zero or includes_start else _start_if_empty(out, scatter)).to(like.dtype)


def first_extremum(like: Tensor, scatter: Scatter, term: Any) -> tuple[Tensor, ...]:
    """The two results of `ExtremumAlong`."""
    table, weights = _table(term.lookup, like.dtype), _weights(term, like.dtype)
    gather = _gather(scatter.ids, scatter.segments, term.lookup.positions, table, scatter.op)
    results = _call(_ops.EXTREMUM, gather, table, weights, scatter.reduction)
    return tuple(shaped(result, like, scatter.dim) for result in results)


def dot(dtype: torch.dtype, heads: int, first: Lookup, second: Term, op: str) -> Tensor:
    """For each edge and head, the sum of the products of the two rows."""
    table = _table(first, dtype)
    if second.placed:
        return _dot_at_winners(table, first.positions, second.placed, first.dim, heads)
    assert second.lookup is not None
    by_segment = _table(second.lookup, table.dtype)
    table, ids = table.to(by_segment.dtype), second.lookup.positions
    if second.mask:
        table, by_segment = dtypes.widened(table), dtypes.widened(by_segment)
    gather = _gather(ids, by_segment.shape[0], first.positions, table, op)
    if second.mask:
        gather = gather._replace(gate=_gate(second.mask, table.dtype))
        by_segment = by_segment / _ties(second.mask, table.dtype, op)
    return gather.dot(table, by_segment, heads)


def _sum(scatter: Scatter, term: Term, dtype: torch.dtype) -> Tensor:
    """In `dtype`, or a wider one that the term has."""
    if term.placed:
        return _sum_at_winners(scatter, term, term.placed, dtype)
    ids, count, op, mask = scatter.ids, scatter.segments, scatter.op, term.mask
    if mask or term.partner:
        dtype = dtypes.accumulator(dtype)
    if term.lookup is None:
        assert mask is not None
        return _winners(mask, dtype, op)
    table = _table(term.lookup, dtype)
    gather = _gather(ids, count, term.lookup.positions, table, op)
    if term.partner:
        return _sum_of_pairs(gather, table, term, term.partner)
    weights = _weights(term, table.dtype)
    if mask is None:
        return gather.reduce(table, weights)
    gate = _gate(mask, table.dtype)
    gate = gate.transposed() if mask.is_reversed else gate
    if mask.shares:
        return gather._replace(gate=gate).reduce(table / _ties(mask, table.dtype, op), weights)
    return _call(_ops.MASKED_SUM, gather, table, weights, *gate)


def _sum_of_pairs(gather: Gather, table: Tensor, term: Term, partner: Lookup) -> Tensor:
    """Both tables' positions are checked first, since a piece would name one within itself."""
    other, (indices, ids, _, _) = _table(partner, table.dtype), gather.edges
    positions = _checked(_positions(partner.positions, other.shape[0]), other.shape[0], gather.op)
    gather = gather._replace(edges=Edges(_checked(indices, table.shape[0], gather.op, ids), ids))
    table, weights = table.to(other.dtype), _weights(term, other.dtype)
    return _call(_ops.SUM_OF_PAIRS, gather, table, weights, other, positions)


def _sum_of_rows(scatter: Scatter) -> Tensor:
    rows, ids, dim, count, _, op = scatter[:6]
    if dim == 0:
        return Add.op(rows, _as_ids(ids, count, op), count, "sum")
    return AddAlong.op(rows, _positions(ids, count), dim, count, False, False, op)


def _extremum(like: Tensor, scatter: Scatter, terms: Any) -> Tensor:
    rows, ids, dim, count, reduction, op, start, includes_start = scatter
    is_ours = ids.may_drop
    is_filled = not (is_ours or includes_start or isinstance(start, Tensor))
    fill = torch.full((), start, dtype=like.dtype, device=like.device) if is_filled else None
    if terms:
        table, weights = _table(terms[0].lookup, like.dtype), _weights(terms[0], like.dtype)
        gather = _gather(ids, count, terms[0].lookup.positions, table, op)
        best = shaped(gather.reduce(table, weights, reduction, fill), like, dim)
    else:
        gather = Gather(op, Edges(None, _as_ids(ids, count, op)), count)
        best = gather.reduce(rows, None, reduction, fill)
    if is_ours or includes_start:  # ours start from the finite limits
        limit = dtypes.LIMITS[like.dtype][reduction == "min"] if is_ours else start
        best = best.clamp(min=limit) if reduction == "max" else best.clamp(max=limit)
    return best if is_filled or includes_start or start is None else _start_if_empty(best, scatter)


def _start_if_empty(out: Tensor, scatter: Scatter) -> Tensor:
    sizes = _sizes(scatter.ids, scatter.segments, scatter.op)
    return torch.where(_along(sizes, out, scatter.dim) > 0, out, scatter.start)


def _gate(mask: Any, dtype: torch.dtype) -> Gate:
    point = _table(mask.point.lookup, dtype), _weights(mask.point, dtype)
    return Gate(*point, _table(mask.best, dtype))


def _winners(mask: Any, dtype: torch.dtype, op: str) -> Tensor:
    """How many each segment has."""
    ids = mask.best.positions
    gate: Any = _gate(mask, dtype)
    table = gate.by_index
    gather = _gather(ids, gate.by_id.shape[0], mask.point.lookup.positions, table, op)
    return gather._replace(gate=gate).reduce(table.new_ones(table.shape[1]).expand_as(table))


def _ties(mask: Mask, dtype: torch.dtype, op: str) -> Tensor:
    return _winners(mask, dtype, op).clamp(min=1)


def _sum_at_winners(scatter: Scatter, term: Term, placed: Placed, dtype: torch.dtype) -> Tensor:
    count, op = scatter.segments, scatter.op
    values, winners = (_matrix(x, term.dim) for x in placed[:2])
    values = values.to(torch.promote_types(values.dtype, dtype))
    if (weights := _weights(term, values.dtype)) is not None:
        by_head = winners.unflatten(1, (weights.shape[1], -1))
        values = values * _at(weights.unsqueeze(2), by_head, 0).flatten(1)
    ids = _at(_as_ids(scatter.ids, count, op).unsqueeze(1), winners, -1)
    return AddAlong.op(values, ids, 0, count, False, True, op)


def _dot_at_winners(table: Tensor, index: Index, placed: Placed, dim: int, heads: int) -> Tensor:
    values, winners, op = _matrix(placed.table, dim), _matrix(placed.winners, dim), placed.op
    sources = _as_ids(index, table.shape[0], op)
    rows = TakeAlong.op(table, _at(sources.unsqueeze(1), winners, -1), 0, None, False, True, op)
    terms, edges = (x.unflatten(1, (heads, -1)).mT.flatten(0, 1) for x in (values * rows, winners))
    return AddAlong.op(dtypes.widened(terms), edges, 0, sources.shape[0], False, True, op)


def _at(by_edge: Tensor, winners: Tensor, otherwise: int) -> Tensor:
    """What each winner has in `by_edge`, whose rows broadcast."""
    count = by_edge.shape[0]
    padded = torch.cat([by_edge, by_edge.new_full((1, *by_edge.shape[1:]), otherwise)])
    slots = torch.where((winners < 0) | (winners > count), count, winners)
    return padded.expand(-1, *winners.shape[1:]).gather(0, slots)


def _call(op: Any, gather: Gather, table: Tensor, weights: Tensor | None, *rest: Any) -> Any:
    return op(table, weights, gather.num_segments, *gather.edges, gather.op, *rest)


def _gather(targets: Index, count: int, sources: Index, table: Tensor, op: str) -> Gather:
    """An edge is dropped if either end is, but a bad position at its other end still raises."""
    ids, indices = _as_ids(targets, count, op), _positions(sources, table.shape[0])
    if targets.may_drop:
        is_bad = indices >= table.shape[0]
        is_bad = is_bad if sources.may_drop else is_bad | (indices < 0)
        ids = ids.masked_fill(is_bad & (ids < 0), 0)
    if sources.may_drop:
        ids = ids.masked_fill((indices < 0) & (ids < count), -1)
    return Gather(op, Edges(indices, ids), count)


def _positions(index: Index, length: int) -> Tensor:
    """Those that are still negative are dropped if `index` may drop, and bad otherwise."""
    vector = index.source
    if vector.ndim > 1:
        vector = vector.movedim(index.dim, -1)[(0,) * (vector.ndim - 1)]
    if index.is_kept is not None:
        vector = torch.where(_evaluated(index.is_kept).flatten(), vector, -1)
    if index.outside is Outside.RAISES:
        return vector
    vector = vector.long()
    if index.outside is Outside.NEGATIVE_WRAPS:
        return torch.where((vector < 0) & (vector >= -length), vector + length, vector)
    if index.outside is Outside.IS_DROPPED:
        return vector.masked_fill(vector >= length, -1)
    return vector


def _as_ids(index: Index, count: int, op: str) -> Tensor:
    """The kernels drop any negative id, so a bad one must not reach them as that."""
    ids = _positions(index, count)
    if index.outside is Outside.NEGATIVE_WRAPS:
        return torch.where(ids < 0, count, ids)
    return ids if index.may_drop else _checked(ids, count, op)


def _checked(positions: Any, length: int, op: str, ids: Tensor | None = None) -> Tensor:
    return CheckedIndices.op(positions, ids, length, op, "index", "the indexed tensor")


def _sizes(index: Index, count: int, op: str) -> Tensor:
    ids = _as_ids(index, count, op)
    return Add.op(torch.ones_like(ids), ids, count, "sum")


def _table(lookup: Lookup, dtype: torch.dtype) -> Tensor:
    """In `dtype`, or in its own if that is wider."""
    table = _matrix(_evaluated(lookup.table), lookup.dim)
    table = table.to(torch.promote_types(table.dtype, dtype))
    if lookup.reduction == "sum":
        return table
    table = dtypes.widened(table)
    sizes = _sizes(lookup.positions, table.shape[0], lookup.op).clamp(min=1).to(table.dtype)
    return table / (sizes if lookup.reduction == "mean" else sizes.sqrt()).unsqueeze(1)


def _evaluated(table: Any) -> Any:
    return table.op(*map(_evaluated, table.args)) if isinstance(table, Computed) else table


def _weights(term: Term, dtype: torch.dtype) -> Tensor | None:
    """A column for each head."""
    if not term.weights:
        return None
    first, *others = term.weights
    weights = functools.reduce(torch.mul, others, first.to(dtypes.accumulator(dtype)))
    weights = weights.to(dtypes.accumulator(dtype))
    return _matrix(weights, term.dim - term.rank + weights.ndim)


def _matrix(rows: Tensor, dim: int) -> Tensor:
    rows = rows.movedim(dim, 0) if dim else rows
    return rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))


def shaped(matrix: Tensor, like: Tensor, dim: int) -> Tensor:
    rows = matrix.reshape(matrix.shape[0], *but(dim, like.shape))
    return (rows.movedim(0, dim) if dim else rows).contiguous()


def _along(vector: Tensor, like: Tensor, dim: int) -> Tensor:
    return vector[(slice(None), *[None] * (like.ndim - dim - 1))]

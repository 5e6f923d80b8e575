"""The gather primitives in torch's own ops. Unlike the kernels, these build a row for each edge."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._torch.lowering import is_lowering, keeps_gradients
from torch_tfops.segment._edges._terms import Gate
from torch_tfops.segment._ids._portable import checked_ids, checked_indices
from torch_tfops.segment._rows._portable import reduce as reduce_rows
from torch_tfops.segment._rows._portable import zero_dropped


def reduce(
    table: Tensor, weights: Any, *, gather: Any, reduction: str, empty_value: Tensor | None
) -> Tensor:
    (op, edges, count, gate, _, _), fill = gather, empty_value
    ids = checked_ids(edges.ids, count, op)
    if is_lowering() and edges.ends is not None:  # or ONNX would drop them, and their checks
        ids = ids.masked_fill(edges.ends[-1:].sum() < 0, -1)
    if edges.indices is None:
        return reduce_rows(table, ids, count, reduction, fill, clamps=False)
    indices = checked_indices(edges.indices, ids, table.shape[0], op)
    rows = _rows(table, indices)
    if keeps_gradients() and weights is not None:
        rows = _scaled_if_it_counts(rows, weights, ids, count, reduction)
    else:
        rows = scaled(rows, weights)
    rows = _through_gate(rows, gate, indices, ids)
    if table.dtype in dtypes.INTEGERS:
        return reduce_rows(rows.to(table.dtype), ids, count, reduction, fill, clamps=False)
    return reduce_rows(rows, ids, count, reduction, fill, clamps=False).to(table.dtype)


def dot(table: Tensor, by_segment: Tensor, heads: int, *, gather: Any) -> Tensor:
    op, edges, gate = gather.op, gather.edges, gather.gate
    ids = checked_ids(edges.ids, by_segment.shape[0], op)
    indices = checked_indices(edges.indices, ids, table.shape[0], op)
    factors = [_rows(table, indices), _rows(by_segment, ids.clamp(min=0))]
    if keeps_gradients():
        factors = [zero_dropped(_through_gate(x, gate, indices, ids), ids) for x in factors]
    products = _through_gate(factors[0] * factors[1], gate, indices, ids)
    return by_head(products, heads).sum(2).masked_fill(ids.unsqueeze(1) < 0, 0)


def by_head(rows: Tensor, heads: int) -> Tensor:
    return rows.reshape(rows.shape[0], heads, math.prod(rows.shape[1:]) // torch.sym_max(heads, 1))


def scaled(rows: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return rows
    return (by_head(rows, weights.shape[1]) * weights.unsqueeze(2)).reshape(rows.shape)


def _scaled_if_it_counts(
    rows: Tensor, weights: Tensor, ids: Tensor, count: int, reduction: str
) -> Tensor:
    """An edge that is dropped or loses passes no gradient, even to the other factor of a NaN."""
    rows, weights = zero_dropped(rows, ids), zero_dropped(weights, ids)
    if reduction not in ("min", "max"):
        return scaled(rows, weights)
    point = scaled(rows.detach(), weights.detach())
    wins = point == _rows(reduce_rows(point, ids, count, reduction, clamps=False), ids.clamp(min=0))
    return torch.where(wins, scaled(torch.where(wins, rows, 0), weights), point)


def _rows(table: Tensor, positions: Tensor) -> Tensor:
    """Dropped edges get any row."""
    table = dtypes.widened(table)
    if type(table.shape[0]) is not int or table.shape[0] == 0:  # a symbolic size may be 0
        table = torch.cat([table, table.new_zeros(1, *table.shape[1:])])
    return table.index_select(0, positions)


def _through_gate(rows: Tensor, gate: Gate, indices: Tensor, ids: Tensor) -> Tensor:
    if gate.by_index is None or gate.by_id is None:
        return rows
    by_index = scaled(_rows(gate.by_index, indices), gate.index_weights)
    return torch.where(
        by_index == scaled(_rows(gate.by_id, ids.clamp(min=0)), gate.id_weights), rows, 0
    )

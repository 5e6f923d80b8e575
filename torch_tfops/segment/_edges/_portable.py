"""The gather primitives in plain torch ops. Unlike the kernels, these build a row for each edge."""

import math

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops.segment._edges._terms import Edges, Gate
from torch_tfops.segment._ids._portable import checked_ids, checked_indices
from torch_tfops.segment._rows._portable import reduce as reduce_rows


def reduce(
    table: Tensor,
    weights: Tensor | None,
    count: int,
    edges: Edges,
    gate: Gate,
    reduction: str,
    fill: Tensor | None,
    op: str,
) -> Tensor:
    ids = checked_ids(edges.ids, count, op)
    if edges.indices is None:
        return reduce_rows(table, ids, count, reduction, fill, clamps=False)
    indices = checked_indices(edges.indices, ids, table.shape[0], op)
    rows = _through_gate(scaled(_rows(table, indices), weights), gate, indices, ids)
    if table.dtype in dtypes.INTEGERS:
        return reduce_rows(rows.to(table.dtype), ids, count, reduction, fill, clamps=False)
    return reduce_rows(rows, ids, count, reduction, fill, clamps=False).to(table.dtype)


def dot(table: Tensor, by_segment: Tensor, heads: int, edges: Edges, gate: Gate, op: str) -> Tensor:
    assert edges.indices is not None
    ids = checked_ids(edges.ids, by_segment.shape[0], op)
    indices = checked_indices(edges.indices, ids, table.shape[0], op)
    products = _through_gate(_rows(table, indices) * _rows(by_segment, ids), gate, indices, ids)
    return by_head(products, heads).sum(2).masked_fill(ids.unsqueeze(1) < 0, 0)


def by_head(rows: Tensor, heads: int) -> Tensor:
    return rows.reshape(rows.shape[0], heads, math.prod(rows.shape[1:]) // torch.sym_max(heads, 1))


def scaled(rows: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return rows
    return (by_head(rows, weights.shape[1]) * weights.unsqueeze(2)).reshape(rows.shape)


def _rows(table: Tensor, positions: Tensor) -> Tensor:
    """Dropped edges get any row."""
    if table.shape[0] == 0:
        table = table.new_zeros(1, *table.shape[1:])
    return table.to(dtypes.accumulator(table.dtype))[positions]


def _through_gate(rows: Tensor, gate: Gate, indices: Tensor, ids: Tensor) -> Tensor:
    if gate.by_index is None or gate.by_id is None:
        return rows
    by_index = scaled(_rows(gate.by_index, indices), gate.index_weights)
    return torch.where(by_index == scaled(_rows(gate.by_id, ids), gate.id_weights), rows, 0)

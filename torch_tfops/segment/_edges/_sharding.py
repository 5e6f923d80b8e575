"""The sharding of the primitives that carry a table's rows along edges.

Edges are cut as rows are in `_rows/_sharding.py`. An index may point anywhere, so a table that is
read through indices has all its rows on every rank, though its columns may be cut.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_tfops._dtensor.rules import Layout, Names, Shards
from torch_tfops.segment._ids._primitives import ROW
from torch_tfops.segment._rows._sharding import by_row


def reduce_layout(table: Tensor, weights: Tensor | None, count: int, *rest: Any) -> Layout:
    *tensors, reduction, _fill, _op = rest
    row = None if reduction == "prod" else ROW
    heads = 1 if weights is None else weights.shape[1]
    columns, by_head, names = _layout(table, heads, tensors, row)
    rows = by_row(table) if row and tensors[0] is None else columns
    return Layout([rows, by_head, (), *names], [columns], [ROW])


def dot_layout(table: Tensor, by_segment: Tensor, heads: int, *rest: Any) -> Layout:
    columns, by_head, names = _layout(table, heads, rest[:-1], ROW)
    return Layout([columns, columns, (), *names], [by_head], by_row(table))


def winners_layout(table: Tensor, weights: Tensor | None, best: Tensor, *rest: Any) -> Layout:
    heads = 1 if weights is None else weights.shape[1]
    columns, by_head, names = _layout(table, heads, [None] * 8, ROW)
    rows = by_row(table) if rest[0] is None else columns
    return Layout([rows, by_head, columns, *names[:2]], [columns], [ROW])


def own_edges(
    shards: Shards, indices: Tensor | None, ids: Tensor, order: Tensor | None, ends: Tensor | None
) -> tuple[Tensor | None, ...]:
    """A grouping of all the ids serves a part of them only if they are sorted."""
    if ROW not in shards.sizes:
        return indices, ids, order, ends
    if ends is None or order is not None:
        return indices, ids, None, None
    return indices, ids, None, (ends - shards.start(ROW)).clamp(0, ids.shape[0])


def _columns(table: Tensor, heads: Sequence[int]) -> Names:
    """Names the columns that can be cut without cutting across a head, or cut with the heads."""
    names: list[int | None] = [None, *range(1, table.ndim)]
    for count in heads:
        if count != 1 and count != table.shape[1]:
            spanned = 1
            while spanned < table.ndim and math.prod(table.shape[1:spanned]) != count:
                spanned += 1
            names[:spanned] = [None] * spanned
    return names


def _by_head(heads: int, row: str | None, columns: Names) -> Names:
    return [row] if heads == 1 else [row, columns[1]]


def _layout(
    table: Tensor, heads: int, tensors: Sequence[Any], row: str | None
) -> tuple[Names, Names, list[Names]]:
    """The names of a table, of weights, and of `tensors`, which are the edges and the gate."""
    gate_heads = [1 if weights is None else weights.shape[1] for weights in tensors[5::2]]
    columns = _columns(table, [heads, *gate_heads])
    index_weights, id_weights = (_by_head(count, row, columns) for count in gate_heads)
    names = [[row], [row], (), (), columns, index_weights, columns, id_weights]
    return columns, _by_head(heads, row, columns), names

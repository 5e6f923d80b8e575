"""The sharding of the primitives that carry a table's rows along edges.

Edges are cut as rows are in `_rows/_sharding.py`. An index may point anywhere, so a table that is
read through indices has all its rows on every rank, though its columns may be cut.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_tfops._dtensor.rules import Layout, Names
from torch_tfops.segment._edges._terms import Gate
from torch_tfops.segment._ids._primitives import ROW
from torch_tfops.segment._rows._sharding import by_row


def reduce_layout(table: Tensor, weights: Tensor | None, *, gather: Any, reduction: str) -> Layout:
    row = None if reduction == "prod" else ROW
    columns, by_head, names = _layout(table, _heads(weights), gather.gate, row)
    rows = by_row(table) if row and gather.edges.indices is None else columns
    return Layout([rows, by_head, (), *names], [columns], [ROW])


def dot_layout(table: Tensor, *, heads: int, gather: Any) -> Layout:
    columns, by_head, names = _layout(table, heads, gather.gate, ROW)
    return Layout([columns, columns, (), *names], [by_head], by_row(table))


def winners_layout(table: Tensor, weights: Tensor | None, *, gather: Any) -> Layout:
    columns, by_head, _ = _layout(table, _heads(weights), gather.gate, ROW)
    rows = by_row(table) if gather.edges.indices is None else columns
    return Layout([rows, by_head, columns, [ROW], [ROW]], [columns], [ROW])


def _heads(weights: Tensor | None) -> int:
    return 1 if weights is None else weights.shape[1]


def _columns(table: Tensor, heads: Sequence[int]) -> Names:
    """Names the dimensions of a table that may be sharded, given each weight's number of heads.

    If the heads are exactly dimension 1, they are sharded with it. Heads that span several
    dimensions keep those whole.
    """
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


def _layout(table: Tensor, heads: int, gate: Gate, row: str | None) -> tuple[Names, Names, Any]:
    """The dimension names of a table and of weights, and a list of those of the edges and gate."""
    gate_heads = _heads(gate.index_weights), _heads(gate.id_weights)
    columns = _columns(table, [heads, *gate_heads])
    index_weights, id_weights = (_by_head(count, row, columns) for count in gate_heads)
    names = [[row], [row], (), (), columns, index_weights, columns, id_weights]
    return columns, _by_head(heads, row, columns), names

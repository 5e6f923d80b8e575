"""Folds a vmap batch into one call of a gather primitive."""

from typing import Any

from torch import Tensor

from torch_tfops._core.rules import batch_first
from torch_tfops.segment._edges._terms import Edges, Gate
from torch_tfops.segment._ids._primitives import CheckedIndices
from torch_tfops.segment._rows._batching import Batch, member_size


class EdgeBatch:
    """With shared edges the batch becomes more columns and heads. Otherwise it becomes more edges
    and segments, and more rows of the table unless that is shared too.
    """

    def __init__(
        self,
        size: int,
        op: str,
        edges: Edges,
        edge_dims: tuple[Any, ...],
        gate: Gate,
        gate_dims: tuple[Any, ...],
        table: Tensor,
        table_dim: int | None,
        count: int,
        shares_heads: bool,
    ) -> None:
        """`shares_heads` says that the call's own weights, if any, are one unbatched head."""
        indices, ids, order, ends = edges
        indices_dim, ids_dim, _, ends_dim = edge_dims
        self.edge_count = member_size(ids, ids_dim)
        if all(dim is None for dim in edge_dims):
            self.batch, self.edges = Batch(size, ids, None, count, op), edges
            self._shares_table = False
            self._shares_heads = shares_heads and all(map(is_one_head, gate[1::2], gate_dims[1::2]))
        else:
            ids = batch_first(ids, ids_dim, size)
            self.batch = Batch(size, ids, 0, count, op)
            self._shares_table = indices is not None and table_dim is None and gate_dims[0] is None
            self._shares_heads = False
            if indices is not None:
                rows = member_size(table, table_dim)
                indices = CheckedIndices.op(batch_first(indices, indices_dim, size), ids, rows, op)
                indices = self.batch.shift(indices, 0 if self._shares_table else rows).flatten()
            # Dropped rows would lie between the members, so only sorted groupings can be joined.
            if ends is None or order is not None:
                ends = None
            else:
                ends = self.batch.shift(
                    batch_first(ends, ends_dim, size), self.edge_count
                ).flatten()
            self.edges = Edges(indices, self.batch.ids, None, ends)
        folds = self.by_index, self.weights, self.by_id, self.weights
        self.gate = Gate(
            *(fold(x, dim) for fold, x, dim in zip(folds, gate, gate_dims, strict=True))
        )
        self.table = self.by_index(table, table_dim)

    def by_index(self, table: Tensor | None, dim: int | None) -> Any:
        return table if self._shares_table else self.by_id(table, dim)

    def by_id(self, table: Tensor | None, dim: int | None) -> Any:
        return None if table is None else self.batch.fold(table, dim)

    def weights(self, weights: Tensor | None, dim: int | None) -> Any:
        if weights is None or self._shares_heads:
            return weights
        return self.batch.fold(weights, dim).flatten(1)


def is_one_head(weights: Tensor | None, batch_dim: int | None) -> bool:
    return weights is None or (batch_dim is None and weights.shape[1] == 1)

"""Folds a vmap batch into one call of a gather primitive."""

from typing import Any

from torch import Tensor

from torch_tfops._core.rules import batch_first
from torch_tfops.segment._edges._terms import Edges, Gate
from torch_tfops.segment._ids._primitives import checked_rows
from torch_tfops.segment._rows._batching import Batch, member_size


class EdgeBatch(Batch):
    """The folded `gather` and `table` of a call whose batch dimensions are `dims`.

    With shared edges the batch becomes more columns and heads. Otherwise it becomes more edges and
    segments, and more rows of the table unless that is shared too. `shares_heads` says that the
    call's own weights, if any, are one unbatched head.
    """

    def __init__(
        self, size: int, gather: Any, dims: Any, table: Tensor, shares_heads: bool
    ) -> None:
        op, edges, gate, gate_dims = gather.op, gather.edges, gather.gate, dims.gather.gate
        indices, ids, order, ends = edges
        if all(dim is None for dim in dims.gather.edges):
            super().__init__(size, ids, None, gather.num_segments, op)
            self._shares_table = False
            shares_heads &= is_one_head(gate.index_weights, gate_dims.index_weights)
            self._shares_heads = shares_heads and is_one_head(gate.id_weights, gate_dims.id_weights)
        else:
            ids = batch_first(ids, dims.ids, size)
            super().__init__(size, ids, 0, gather.num_segments, op)
            is_unbatched = dims.data is None and gate_dims.by_index is None
            self._shares_table, self._shares_heads = indices is not None and is_unbatched, False
            if indices is not None:
                rows = member_size(table, dims.data)
                indices = checked_rows(batch_first(indices, dims.indices, size), ids, rows, op)
                indices = self.shift(indices, 0 if self._shares_table else rows).flatten()
            # Dropped rows would lie between the members, so only sorted groupings can be joined.
            if ends is not None and order is None:
                ends = self.shift(batch_first(ends, dims.ends, size), self.rows).flatten()
            edges = Edges(indices, self.ids, None, ends if order is None else None)
        folds = self.by_index, self.weights, self.by_id, self.weights
        gate = Gate(*(fold(x, dim) for fold, x, dim in zip(folds, gate, gate_dims, strict=True)))
        self.gather = type(gather)(op, edges, self.num_segments, gate)
        self.table = self.by_index(table, dims.data)

    def by_index(self, table: Tensor | None, dim: int | None) -> Any:
        return table if self._shares_table else self.by_id(table, dim)

    def by_id(self, table: Tensor | None, dim: int | None) -> Any:
        return None if table is None else self.fold(table, dim)

    def weights(self, weights: Tensor | None, dim: int | None) -> Any:
        if weights is None or self._shares_heads:
            return weights
        return self.fold(weights, dim).flatten(1)


def is_one_head(weights: Tensor | None, batch_dim: int | None) -> bool:
    return weights is None or (batch_dim is None and weights.shape[1] == 1)

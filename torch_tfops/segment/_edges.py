"""The arguments that the gather primitives share, and how vmap folds a batch into them.

An edge is a position in the ids. It carries row `indices[edge]` of a table to segment `ids[edge]`.
Weights have a row per edge, and each of their columns, a head, scales an equal share of the row.
"""

from typing import Any, NamedTuple

from torch import Tensor

from torch_tfops._core.rules import batch_first
from torch_tfops.segment._batching import Batch, member_size
from torch_tfops.segment._ids import CheckedIndices


class Edges(NamedTuple):
    indices: Tensor | None  # None if each edge carries the row at its own position
    ids: Tensor
    # A grouping of the ids (see _ids.py). It only spares the kernels a sort.
    order: Tensor | None = None
    ends: Tensor | None = None

    @property
    def may_drop(self) -> bool:
        return self.ends is None or self.order is not None

    def transposed(self) -> "Edges":
        """The same edges, from the segments to the table."""
        assert self.indices is not None
        targets = self.indices.masked_fill(self.ids < 0, -1) if self.may_drop else self.indices
        return Edges(self.ids, targets)


class Gate(NamedTuple):
    """Keeps the elements where `index_weights * by_index[index] == id_weights * by_id[id]`.

    These are the winners of a min or max. A gate is a constant, and its weights are optional.
    """

    by_index: Tensor | None = None
    index_weights: Tensor | None = None
    by_id: Tensor | None = None
    id_weights: Tensor | None = None

    def transposed(self) -> "Gate":
        return Gate(self.by_id, self.id_weights, self.by_index, self.index_weights)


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

"""The arguments that the gather primitives share.

An *edge* is a position in the ids. It carries row `indices[edge]` of a *table* to segment
`ids[edge]`, as a graph's edge carries a source node's features to its target. Weights have a row
for each edge. Each of their columns, a *head*, scales an equal share of the carried row.
"""

from typing import NamedTuple

from torch import Tensor


class Edges(NamedTuple):
    indices: Tensor | None  # None if each edge carries the row at its own position
    ids: Tensor
    # A grouping of the ids (see `_ids/_primitives.py`). It only spares the kernels a sort.
    order: Tensor | None = None
    ends: Tensor | None = None

    @property
    def may_drop(self) -> bool:
        return self.ends is None or self.order is not None

    def transposed(self, order: Tensor | None = None, ends: Tensor | None = None) -> "Edges":
        """The same edges, from the segments to the table, with any grouping of the indices."""
        assert self.indices is not None
        if ends is not None:
            return Edges(self.ids, self.indices, order, ends)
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

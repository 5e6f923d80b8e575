"""Folds a vmap batch into one call of a segment primitive."""

import torch
from torch import Tensor

from torch_tfops._core.rules import batch_first
from torch_tfops.segment._ids._primitives import CheckedIds


class Batch:
    """Lays a vmap batch out so that one call serves all its members.

    With shared ids the batch becomes more columns. With batched ids it becomes more rows, and each
    member gets a range of segments to itself.
    """

    def __init__(
        self, size: int, ids: Tensor, ids_dim: int | None, num_segments: int, op: str
    ) -> None:
        self.size, self.ids, self.num_segments = size, ids, num_segments
        self.dim = 1 if ids_dim is None else 0
        self.rows = member_size(ids, ids_dim)  # of one member
        if ids_dim is not None:
            # Once it is shifted, an id that is too large would land in the next member.
            ids = CheckedIds.op(ids.movedim(ids_dim, 0), num_segments, op)
            self.ids = torch.where(ids < 0, -1, self.shift(ids, num_segments)).flatten()
            self.num_segments = size * num_segments

    def shift(self, positions: Tensor, step: int) -> Tensor:
        """Moves each member's row of `positions` `step` further than the member before."""
        return positions + torch.arange(self.size, device=positions.device).unsqueeze(1) * step

    def fold(self, tensor: Tensor, dim: int | None) -> Tensor:
        tensor = batch_first(tensor, dim, self.size)
        return tensor.flatten(0, 1) if self.dim == 0 else tensor.movedim(0, 1)

    def within_members(self, rows: Tensor) -> Tensor:
        """Counts row numbers from each member's own first row. -1 stays."""
        return rows if self.dim else torch.where(rows < 0, -1, rows % torch.sym_max(self.rows, 1))

    def unfold(self, out: Tensor, rows: int) -> tuple[Tensor, int]:
        """Returns the output, with `rows` rows for each member, and its batch dimension."""
        return (out.unflatten(0, (self.size, rows)) if self.dim == 0 else out), self.dim


def member_size(tensor: Tensor, batch_dim: int | None) -> int:
    """The number of rows, as one member of the batch sees it."""
    return tensor.shape[1 if batch_dim == 0 else 0]

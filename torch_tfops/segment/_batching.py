"""Folds a vmap batch into one call of a segment primitive."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.registry import Primitive
from torch_tfops.segment import _portable


class Batch:
    """With shared ids the batch becomes more columns. With batched ids it becomes more rows, and
    each member gets a range of segments to itself.
    """

    def __init__(
        self, size: int, ids: Tensor, ids_dim: int | None, num_segments: int, reduction: str
    ) -> None:
        self.size, self.ids, self.num_segments = size, ids, num_segments
        self.dim = 1 if ids_dim is None else 0
        if ids_dim is not None:
            # Once it is shifted, an id that is too large would land in the next member.
            ids = CheckedIds.op(ids.movedim(ids_dim, 0), num_segments, reduction)
            starts = torch.arange(size, device=ids.device).unsqueeze(1) * num_segments
            self.ids = torch.where(ids < 0, -1, ids + starts).flatten()
            self.num_segments = size * num_segments

    def fold(self, tensor: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            tensor, dim = tensor.expand(self.size, *tensor.shape), 0
        tensor = tensor.movedim(dim, self.dim)
        return tensor.flatten(0, 1) if self.dim == 0 else tensor

    def unfold(self, out: Tensor, rows: int) -> tuple[Tensor, int]:
        """Returns the output, with `rows` rows for each member, and its batch dimension."""
        return (out.unflatten(0, (self.size, rows)) if self.dim == 0 else out), self.dim


class CheckedIds(Primitive):
    """Returns ids of any shape as int64, once they are known to be below `num_segments`.

    This is an op so that it can look at the values when a compiled graph runs.
    """

    schema = (
        "_segment_checked_ids(Tensor segment_ids, SymInt num_segments, str reduction) -> Tensor"
    )
    has_native_kernels = False
    portable = staticmethod(_portable.checked_ids)
    # Integers have no derivative.
    save = vjp = jvp = staticmethod(lambda *_: ())

    @staticmethod
    def fake(ids: Tensor, num_segments: int, reduction: str) -> Tensor:
        return ids.new_empty(ids.shape, dtype=torch.int64)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], ids: Tensor, *args: Any) -> tuple[Tensor, int]:
        return CheckedIds.op(ids.movedim(in_dims[0], 0), *args), 0

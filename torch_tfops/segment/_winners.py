"""Argmax and argmin over segments: the functions, their ops, and their primitive."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import Size, TensorLike
from torch_tfops._core.registry import Primitive, composite
from torch_tfops.segment import _checks, _portable
from torch_tfops.segment._arguments import with_ids
from torch_tfops.segment._batching import Batch, member_size
from torch_tfops.segment._ids import no_derivative
from torch_tfops.segment._primitives import new_rows

_ARGMAX, _ARGMIN = "unsorted_segment_argmax", "unsorted_segment_argmin"


def unsorted_segment_argmax(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> Tensor:
    """Finds the row that holds each segment's largest value, in each column.

    `data` must be real. See `unsorted_segment_sum` for the other arguments. The result is int64,
    and counts rows as positions in the flattened ids. The first row wins a tie, the first NaN wins
    over any number, and an empty segment gives -1.

    Example:
        >>> tfops.unsorted_segment_argmax(torch.tensor([3, 8, 5, 8]), [0, 0, 1, 0], 3)
        tensor([ 1,  2, -1])
    """
    return _ARGMAX_OP(*with_ids(_ARGMAX, data, segment_ids, num_segments))


def unsorted_segment_argmin(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> Tensor:
    """Finds the row that holds each segment's smallest value. See `unsorted_segment_argmax`.

    Example:
        >>> tfops.unsorted_segment_argmin(torch.tensor([3, 8, 5, 3]), [0, 0, 1, 0], 3)
        tensor([ 0,  2, -1])
    """
    return _ARGMIN_OP(*with_ids(_ARGMIN, data, segment_ids, num_segments))


class Winners(Primitive):
    schema = (
        "_segment_winners(Tensor data, Tensor segment_ids, SymInt num_segments, "
        "bool largest) -> Tensor"
    )
    portable = staticmethod(_portable.winners)
    save = vjp = jvp = staticmethod(no_derivative)

    @staticmethod
    def fake(data: Tensor, ids: Tensor, count: int, largest: bool) -> Tensor:
        return new_rows(data, count, ids, torch.int64)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], data: Tensor, ids: Tensor, count: int, largest: bool
    ) -> tuple[Tensor, int]:
        batch = Batch(info.batch_size, ids, in_dims[1], count, _ARGMAX if largest else _ARGMIN)
        rows = Winners.op(batch.fold(data, in_dims[0]), batch.ids, batch.num_segments, largest)
        if batch.dim == 0:  # count from each member's own first row
            rows = torch.where(rows < 0, -1, rows % torch.sym_max(member_size(ids, in_dims[1]), 1))
        return batch.unfold(rows, count)


def _find(reduction: str, data: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    rows, ids = _checks.unsorted_rows(reduction, data.detach(), segment_ids, num_segments)
    return Winners.op(rows, ids, num_segments, reduction == "argmax")


_ARGUMENTS = "(Tensor data, Tensor segment_ids, SymInt num_segments) -> Tensor"
_ARGMAX_OP = composite(_ARGMAX + _ARGUMENTS, functools.partial(_find, "argmax"))
_ARGMIN_OP = composite(_ARGMIN + _ARGUMENTS, functools.partial(_find, "argmin"))

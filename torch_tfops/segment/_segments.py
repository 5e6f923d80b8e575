"""Ids that are grouped once, and the reduction over them."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import (
    Number,
    Size,
    TensorLike,
    as_indices,
    as_size,
    as_tensor,
    as_text,
)
from torch_tfops._core.registry import composite
from torch_tfops._core.tracing import pytree
from torch_tfops.segment import _checks
from torch_tfops.segment._arguments import as_empty_value, as_weights
from torch_tfops.segment._edges import Edges
from torch_tfops.segment._gather_primitives import Gather
from torch_tfops.segment._gather_products import messages
from torch_tfops.segment._gathering import as_heads, fill_empty, reduce_edges
from torch_tfops.segment._ids import Group, IdsFromOffsets
from torch_tfops.segment._softmax import unsorted_segment_logsumexp
from torch_tfops.segment._winners import unsorted_segment_argmax, unsorted_segment_argmin

_OP = "segment_reduce"
_UNFUSED = {
    "logsumexp": unsorted_segment_logsumexp,
    "argmax": unsorted_segment_argmax,
    "argmin": unsorted_segment_argmin,
}
_REDUCTIONS = ("sum", "mean", "sqrt_n", "prod", "min", "max", *_UNFUSED)


class Segments:
    """Segment ids that are checked and grouped once, for `segment_reduce` to use many times.

    It keeps a copy of the ids. It is a pytree, so it can be an argument or a result of a function
    that is compiled, exported or under vmap.

    Args:
        segment_ids: 1-D integers in any order. A negative id drops its row.
        num_segments: The length of a result. An id that is not below it raises IndexError.

    Example:
        >>> segments = tfops.Segments([1, 0, 1], 3)
        >>> segments
        Segments(rows=3, num_segments=3, device=cpu)
        >>> tfops.segment_reduce(torch.tensor([1.0, 2.0, 4.0]), segments, "sum")
        tensor([2., 5., 0.])
    """

    __module__ = "torch_tfops"  # which pickles name
    _ids: Tensor
    _ends: Tensor
    _order: Tensor | None

    def __init__(self, segment_ids: TensorLike, num_segments: Size) -> None:
        ids = as_indices("Segments", "segment_ids", segment_ids)
        count = as_size("Segments", "num_segments", num_segments)
        self._ids, self._ends, self._order = _GROUP_IDS(ids, count)

    @classmethod
    def from_offsets(cls, offsets: TensorLike) -> "Segments":
        """Segment `s` has the rows from `offsets[s]` up to `offsets[s + 1]`, as in a CSR matrix.

        The offsets must start at 0 and must not decrease. The last is the number of rows, so on a
        GPU this waits for the device, and under vmap every member must end with the same one.
        """
        offsets = as_indices("Segments.from_offsets", "offsets", offsets)
        return _assemble(_GROUP_OFFSETS(offsets))

    @property
    def segment_ids(self) -> Tensor:
        """The id of each row, as int64. Do not change it in place."""
        return self._ids

    @property
    def num_segments(self) -> int:
        return self._ends.shape[-1]

    @property
    def device(self) -> torch.device:
        return self._ids.device

    def to(self, *args: Any, **kwargs: Any) -> "Segments":
        """Takes the arguments of `Tensor.to`, and ignores any dtype among them."""
        device = self._ends.new_empty(0).to(*args, **kwargs).device
        non_blocking = kwargs.get("non_blocking", False)
        return _assemble(
            [tensor.to(device, non_blocking=non_blocking) for tensor in _tensors(self)]
        )

    def __repr__(self) -> str:
        rows = self._ids.shape[-1]
        return f"Segments(rows={rows}, num_segments={self.num_segments}, device={self.device})"


def segment_reduce(
    data: TensorLike,
    segments: Segments,
    reduce: str,
    *,
    indices: TensorLike | None = None,
    weights: TensorLike | None = None,
    empty_value: Number | None = None,
) -> Tensor:
    """Reduces `data[indices] * weights` over `segments`, without building those rows.

    For message passing, `data` holds the nodes, `indices` each edge's source, and `segments` each
    edge's target.

    Args:
        data: As for the `unsorted_segment_*` op of the same reduction, whose rules apply, except
            that min and max give 0 for an empty segment and may give an infinity.
        segments: The id of each row or index.
        reduce: "sum", "mean", "sqrt_n", "prod", "min" or "max". "logsumexp", "argmax" and "argmin"
            work too, but build the rows first.
        indices: A row of `data` for each id; by default, the row at the id's own position. The
            index of a dropped row is never used, and may be anything.
        weights: As for `sparse_segment_sum`. A mean divides by their sum, and sqrt_n by their norm.
        empty_value: The result for segments with no rows.

    Example:
        >>> nodes = torch.tensor([[1.0], [10.0]])
        >>> sources, targets = [0, 1, 1], tfops.Segments([1, 0, 1], 3)
        >>> tfops.segment_reduce(nodes, targets, "max", indices=sources, weights=[30, 1, 2])
        tensor([[10.],
                [30.],
                [ 0.]])
    """
    if not isinstance(segments, Segments):
        raise TypeError(
            f"{_OP}: segments must be a Segments, such as Segments(segment_ids, num_segments), "
            f"got {type(segments).__name__}"
        )
    reduce = as_text(_OP, "reduce", reduce)
    data = as_tensor(_OP, "data", data)
    return _REDUCE(
        data,
        segments._ids,
        segments._ends,
        segments._order,
        reduce,
        None if indices is None else as_indices(_OP, "indices", indices, data.device),
        as_weights(_OP, weights, data),
        as_empty_value(_OP, empty_value),
    )


def _tensors(segments: Segments) -> list[Tensor]:
    order = [] if segments._order is None else [segments._order]
    return [segments._ids, segments._ends, *order]


def _assemble(tensors: Any, context: None = None) -> Segments:
    segments = object.__new__(Segments)
    segments._ids, segments._ends, *order = tensors
    segments._order = order[0] if order else None
    return segments


def _with_keys(segments: Segments) -> tuple[list[tuple[Any, Tensor]], None]:
    keys = map(pytree.GetAttrKey, ["_ids", "_ends", "_order"])
    return list(zip(keys, _tensors(segments), strict=False)), None


pytree.register_pytree_node(
    Segments,
    lambda segments: (_tensors(segments), None),
    _assemble,
    serialized_type_name="torch_tfops.Segments",
    flatten_with_keys_fn=_with_keys,
)
torch.serialization.add_safe_globals([Segments])


def _group_ids(segment_ids: Tensor, num_segments: int) -> tuple[Tensor, Tensor, Tensor]:
    ids = _checks.integer_vector("Segments", "segment_ids", segment_ids, segment_ids.device)
    _checks.check_num_segments("Segments", num_segments, torch.int64.itemsize)
    order, ends = Group.op(ids, num_segments, "Segments")
    return ids.to(torch.int64, copy=True), ends, order


def _group_offsets(offsets: Tensor) -> tuple[Tensor, Tensor]:
    op = "Segments.from_offsets"
    offsets = _checks.integer_vector(op, "offsets", offsets, offsets.device)
    if type(offsets.shape[0]) is int and offsets.shape[0] == 0:
        raise ValueError(f"{op}: offsets must start at 0, but has no elements")
    return IdsFromOffsets.op(offsets, op), offsets[1:].to(torch.int64, copy=True)


def _reduce(
    data: Tensor,
    segment_ids: Tensor,
    ends: Tensor,
    order: Tensor | None,
    reduce: str,
    indices: Tensor | None = None,
    weights: Tensor | None = None,
    empty_value: float | None = None,
) -> Tensor:
    reduction = reduce.lower()
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{_OP}: reduce must be one of {', '.join(_REDUCTIONS)}, got {reduce!r}")
    _checks.check_data(_OP, data, _checks.DTYPES[reduction])
    ids = _checks.integer_vector(_OP, "segments", segment_ids, data.device)
    if indices is None:
        _checks.check_length(_OP, "data", data, ids, "segments")
    else:
        indices = _checks.integer_vector(_OP, "indices", indices, data.device)
        _checks.check_length(_OP, "indices", indices, ids, "segments")
    gather = Gather(_OP, Edges(indices, ids, order, ends), ends.shape[0])
    weights = as_heads(gather, data, weights)
    if reduction not in _UNFUSED:
        return reduce_edges(gather, data, weights, reduction, empty_value)
    out = _UNFUSED[reduction](messages(gather, data, weights), ids, gather.num_segments)
    return fill_empty(gather, out.to(data.dtype) if reduction == "logsumexp" else out, empty_value)


# Exported programs name these, so their schemas are as lasting as those of the functions.
_GROUP_IDS = composite(
    "segments_from_ids(Tensor segment_ids, SymInt num_segments) "
    "-> (Tensor segment_ids, Tensor ends, Tensor order)",
    _group_ids,
)
_GROUP_OFFSETS = composite(
    "segments_from_offsets(Tensor offsets) -> (Tensor segment_ids, Tensor ends)", _group_offsets
)
_REDUCE = composite(
    "segment_reduce(Tensor data, Tensor segment_ids, Tensor ends, Tensor? order, str reduce, "
    "Tensor? indices=None, Tensor? weights=None, Scalar? empty_value=None) -> Tensor",
    _reduce,
)

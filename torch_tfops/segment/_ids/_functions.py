"""`Segments`: ids that are grouped once."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import Size, TensorLike, as_indices, as_size
from torch_tfops._torch.tracing import pytree
from torch_tfops.segment._ids import _ops


class Segments:
    """Segment ids that are checked and grouped once, for reductions and softmax to use many times.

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
        self._ids, self._ends, self._order = _ops.FROM_IDS(ids, count)

    @classmethod
    def from_offsets(cls, offsets: TensorLike) -> "Segments":
        """Segment `s` has the rows from `offsets[s]` up to `offsets[s + 1]`, as in a CSR matrix.

        The offsets must start at 0 and must not decrease. The last is the number of rows, so on a
        GPU this waits for the device, and under vmap every member must end with the same one.
        """
        offsets = as_indices("Segments.from_offsets", "offsets", offsets)
        return _assemble(_ops.FROM_OFFSETS(offsets))

    @property
    def segment_ids(self) -> Tensor:
        """A copy of the id of each row, as int64."""
        return self._ids.clone()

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

"""The ops behind `Segments`. Exported programs name them, so their schemas last."""

import torch
from torch import Tensor

from torch_tfops._core.composite import composite
from torch_tfops.segment import _checks
from torch_tfops.segment._ids._primitives import Group, IdsFromOffsets


def _group_ids(segment_ids: Tensor, num_segments: int) -> tuple[Tensor, Tensor, Tensor]:
    ids = _checks.integer_vector("Segments", "segment_ids", segment_ids, segment_ids)
    _checks.check_num_segments("Segments", num_segments, torch.int64.itemsize)
    order, ends = Group.op(ids, num_segments, "Segments")
    return ids.to(torch.int64, copy=True), ends, order


def _group_offsets(offsets: Tensor) -> tuple[Tensor, Tensor]:
    op = "Segments.from_offsets"
    offsets = _checks.integer_vector(op, "offsets", offsets, offsets)
    if type(offsets.shape[0]) is int and offsets.shape[0] == 0:
        raise ValueError(f"{op}: offsets must start at 0, but has no elements")
    return IdsFromOffsets.op(offsets, op), offsets[1:].to(torch.int64, copy=True)


FROM_IDS = composite(
    "segments_from_ids(Tensor segment_ids, SymInt num_segments) "
    "-> (Tensor segment_ids, Tensor ends, Tensor order)",
    _group_ids,
)
FROM_OFFSETS = composite(
    "segments_from_offsets(Tensor offsets) -> (Tensor segment_ids, Tensor ends)", _group_offsets
)

"""Segment reductions."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import helper, tfops, torch, unpack
from torch_tfops.convert._table.registry import binary, op

binary(Tensor, SegmentSum=tfops.segment_sum, SegmentMean=tfops.segment_mean)
binary(Tensor, SegmentMax=tfops.segment_max, SegmentMin=tfops.segment_min)
binary(Tensor, SegmentProd=tfops.segment_prod)


def _add_unsorted(name: str, function: Any) -> None:
    @op(f"UnsortedSegment{name}")
    def entry(data: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
        return function(data, segment_ids, num_segments)


def _add_sparse(name: str, function: Any, power: float) -> None:
    @op(f"SparseSegment{name}", f"SparseSegment{name}WithNumSegments")
    def entry(
        data: Tensor,
        indices: Tensor,
        ids: Tensor,
        count: int | None = None,
        *,
        sparse_gradient: bool,
    ) -> Tensor:
        return function(data, indices, ids, count)

    @op(f"SparseSegment{name}Grad")
    def gradient(grad: Tensor, indices: Tensor, segment_ids: Tensor, rows: int) -> Tensor:
        return sparse_segment_grad(grad, indices, segment_ids, rows, power)

    @op(f"SparseSegment{name}GradV2")
    def sparse_gradient(grad: Tensor, indices: Tensor, segment_ids: Tensor, rows: int) -> Any:
        """Only the rows that were read, and their sorted indices."""
        distinct, places = unpack(torch.unique(indices, return_inverse=True), 2)
        return sparse_segment_grad(grad, places, segment_ids, distinct.size(0), power), distinct


@helper
def sparse_segment_grad(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, rows: int, power: float
) -> Tensor:
    """Each segment's gradient is divided by its count to this power."""
    ones = torch.ones_like(segment_ids, dtype=grad.dtype)
    counts = tfops.unsorted_segment_sum(ones, segment_ids, grad.shape[0]).clamp(min=1)
    shares = grad / (counts**power)[(..., *[None] * (grad.ndim - 1))]
    return tfops.unsorted_segment_sum(shares.index_select(0, segment_ids), indices, rows)


_add_unsorted("Sum", tfops.unsorted_segment_sum)
_add_unsorted("Prod", tfops.unsorted_segment_prod)
_add_unsorted("Max", tfops.unsorted_segment_max)
_add_unsorted("Min", tfops.unsorted_segment_min)
_add_sparse("Sum", tfops.sparse_segment_sum, 0)
_add_sparse("Mean", tfops.sparse_segment_mean, 1)
_add_sparse("SqrtN", tfops.sparse_segment_sqrt_n, 0.5)

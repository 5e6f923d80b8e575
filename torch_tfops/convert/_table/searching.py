"""Sorting, searching and counting, in TensorFlow's order."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import helper, tfops, torch
from torch_tfops.convert._table.registry import op


@op("TopKV2")
def top_k(input: Tensor, k: int, *, sorted: bool, index_type: torch.dtype) -> Any:
    """Of equal values, the first comes first. `torch.topk` leaves their order open."""
    if input.dtype.is_floating_point:
        input = tfops.export.checked(input, ~input.isnan(), "top_k: NaN has no place in the order")
    indices = input.argsort(dim=-1, descending=True, stable=True).narrow(-1, 0, k)
    return input.gather(-1, indices), indices.to(index_type)


@op("InTopKV2")
@helper
def in_top_k(predictions: Tensor, targets: Tensor, k: int) -> Tensor:
    is_target = targets.unsqueeze(1) == torch.arange(predictions.shape[1], device=targets.device)
    chosen = torch.where(is_target, predictions, 0).sum(1, keepdim=True)
    return ((predictions > chosen).sum(1) < k) & is_target.any(1) & predictions.isfinite().all(1)


@op("UniqueWithCounts")
@helper
def unique_with_counts(x: Tensor, *, out_idx: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """In the order of first appearance, where `torch.unique` sorts."""
    x = x.detach()
    _, ranks, counts = torch.unique(x, return_inverse=True, return_counts=True)
    places = torch.arange(x.shape[0], device=x.device)
    firsts, order = (
        torch.zeros_like(counts).scatter_reduce(0, ranks, places, "amin", include_self=False).sort()
    )
    return x[firsts], order.argsort()[ranks].to(out_idx), counts[order].to(out_idx)


@op("Unique")
def unique(x: Tensor, *, out_idx: torch.dtype) -> Any:
    return unique_with_counts(x, out_idx=out_idx)[:2]


@op("ListDiff")
def list_diff(x: Tensor, y: Tensor, *, out_idx: torch.dtype) -> Any:
    places = torch.isin(x, y, invert=True).nonzero()[:, 0]
    return x[places], places.to(out_idx)


@op("Where")
def where(condition: Tensor) -> Tensor:
    return condition.nonzero()


@op("LowerBound")
def lower_bound(sorted_inputs: Tensor, values: Tensor, *, out_type: torch.dtype) -> Tensor:
    return torch.searchsorted(sorted_inputs.contiguous(), values.contiguous()).to(out_type)


@op("UpperBound")
def upper_bound(sorted_inputs: Tensor, values: Tensor, *, out_type: torch.dtype) -> Tensor:
    return torch.searchsorted(sorted_inputs.contiguous(), values.contiguous(), right=True).to(
        out_type
    )


@op("Bucketize")
def bucketize(input: Tensor, *, boundaries: list[float]) -> Tensor:
    edges = torch.tensor(boundaries, dtype=torch.float32, device=input.device)
    return torch.bucketize(input.contiguous(), edges, out_int32=True, right=True)


@op("Bincount", "DenseBincount")
@helper
def bincount(
    input: Tensor, size: int, weights: Tensor, *, binary_output: bool | None = None
) -> Tensor:
    """Values of `size` or more are dropped. The op with `binary_output` counts each row apart."""
    by_row = binary_output is not None and input.ndim == 2
    ids = tfops.export.checked(input.long(), input >= 0, "cannot count a negative value")
    rows = input.shape[0] if by_row else 1
    starts = torch.arange(rows, device=ids.device).unsqueeze(1) * size if by_row else 0
    has_weights = weights.numel() > 0 and not binary_output
    amounts = weights if has_weights else torch.ones_like(ids, dtype=weights.dtype)
    bins = torch.where(ids < size, ids + starts, -1).flatten()
    counts = tfops.unsorted_segment_sum(amounts.flatten(), bins, rows * size)
    counts = counts.clamp(max=1) if binary_output else counts
    return counts.view(rows, size) if by_row else counts

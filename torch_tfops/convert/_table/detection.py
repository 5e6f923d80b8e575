"""The ops of object detectors."""

from typing import Any, Literal

from torch import Tensor

from torch_tfops.convert._recording import functional, helper, torch
from torch_tfops.convert._table.registry import op


@op("CropAndResize")
@helper
def crop_and_resize(
    image: Tensor,
    boxes: Tensor,
    box_indices: Tensor,
    size: list[int],
    *,
    method: Literal["bilinear"],
    extrapolation_value: float,
) -> Tensor:
    def taps(axis: int) -> Any:
        """For each box and output pixel: two neighbours, the second's share, and if it's inside."""
        last, count = image.shape[1 + axis] - 1, size[axis]
        start, end = boxes[:, axis, None], boxes[:, axis + 2, None]
        steps = torch.arange(count, device=boxes.device)
        at = (
            start * last + steps * ((end - start) * last / (count - 1))
            if count > 1
            else (start + end) * last / 2
        )
        low, high = at.floor().clamp(0, last), at.ceil().clamp(0, last)
        parts = (
            low.long(),
            high.long(),
            (at - low).unsqueeze(-1),
            ((at >= 0) & (at <= last)).unsqueeze(-1),
        )
        return [part.unsqueeze(2 - axis) for part in parts]

    (top, bottom, down, has_row), (left, right, across, has_column) = taps(0), taps(1)
    pixels, batch = image.to(boxes.dtype), box_indices.long()[:, None, None]
    upper, lower = (
        pixels[batch, y, left].lerp(pixels[batch, y, right], across) for y in (top, bottom)
    )
    return torch.where(has_row & has_column, upper.lerp(lower, down), extrapolation_value)


@op("NonMaxSuppressionV2", "NonMaxSuppressionV3")
@helper
def non_max_suppression(
    boxes: Tensor, scores: Tensor, most: int, iou_threshold: float, lowest: float = -torch.inf
) -> Tensor:
    """Greedy, so it runs only eagerly."""
    lows, highs = boxes[:, :2].minimum(boxes[:, 2:]), boxes[:, :2].maximum(boxes[:, 2:])
    areas = (highs - lows).prod(1)
    left = scores.argsort(descending=True, stable=True)
    left, chosen = left[scores[left] > lowest], [left[:0]]
    while len(left) and len(chosen) <= most:
        best, left = left[:1], left[1:]
        chosen.append(best)
        shared = (
            (highs[best].minimum(highs[left]) - lows[best].maximum(lows[left])).clamp(min=0).prod(1)
        )
        left = left[~(shared / (areas[best] + areas[left] - shared) > iou_threshold)]
    return torch.cat(chosen).int()


@op("NonMaxSuppressionV4")
def padded_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int,
    iou_threshold: float,
    lowest: float,
    *,
    pad_to_max_output_size: bool,
) -> Any:
    chosen = non_max_suppression(boxes, scores, most, iou_threshold, lowest)
    padded = (
        functional.pad(chosen, [0, most - chosen.size(0)]) if pad_to_max_output_size else chosen
    )
    return padded, chosen.new_full((), chosen.size(0))


@op("NonMaxSuppressionV5")
def scored_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int,
    iou_threshold: float,
    lowest: float,
    soft_nms_sigma: float,
    *,
    pad_to_max_output_size: Literal[False],
) -> Any:
    if soft_nms_sigma != 0:
        raise NotImplementedError("soft_nms_sigma above 0")
    chosen = non_max_suppression(boxes, scores, most, iou_threshold, lowest)
    return chosen, scores.detach()[chosen], chosen.new_full((), chosen.size(0))

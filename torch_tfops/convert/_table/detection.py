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


@op("CombinedNonMaxSuppression")
@helper
def combined_suppression(
    boxes: Tensor,
    scores: Tensor,
    most_per_class: int,
    most: int,
    iou_threshold: float,
    lowest: float,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> Any:
    """Suppresses within each class, and keeps each image's best boxes, padded with zeros.

    `boxes` are `[batch, boxes, 1 or classes, 4]`, and `scores` are `[batch, boxes, classes]`.
    """
    batch, _, classes = scores.shape
    size = min(most, most_per_class * classes) if pad_per_class else most
    boxes = boxes.expand(-1, -1, classes, -1)
    # For each result: its box, its class, and whether it is more than padding.
    found = torch.zeros(3, batch, size, dtype=torch.int64, device=scores.device)
    for image in range(batch):
        chosen = [found.new_zeros(2, 0)]
        for label in (scores[image] > lowest).any(0).nonzero().flatten().tolist():
            own = boxes[image, :, label].detach(), scores[image, :, label].detach()
            places = non_max_suppression(*own, most_per_class, iou_threshold, lowest).long()
            chosen.append(torch.stack([places, torch.full_like(places, label)]))
        pairs = torch.cat(chosen, 1)
        best = scores[image, pairs[0], pairs[1]].argsort(descending=True, stable=True)[:size]
        found[:2, image, : len(best)], found[2, image, : len(best)] = pairs[:, best], 1
    places, labels, is_valid = found[0], found[1], found[2].bool()
    images = torch.arange(batch, device=scores.device)[:, None].expand(batch, size)
    index = images[is_valid], places[is_valid], labels[is_valid]
    kept = boxes[index].clamp(0, 1) if clip_boxes else boxes[index]
    return (
        boxes.new_zeros(batch, size, 4).index_put((is_valid,), kept),
        scores.new_zeros(batch, size).index_put((is_valid,), scores[index]),
        labels.to(scores.dtype),
        is_valid.sum(1).int(),
    )

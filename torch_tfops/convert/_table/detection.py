"""The ops of object detectors."""

from typing import Any, Literal

from torch import Tensor

from torch_tfops.convert._recording import functional, helper, torch, unpack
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


def overlaps_with(box: Tensor, others: Tensor) -> Tensor:
    """Intersection over union, which is 0 for a box with no area. Corners come in either order."""
    boxes = torch.cat([box, others]).detach()
    lows, highs = boxes[:, :2].minimum(boxes[:, 2:]), boxes[:, :2].maximum(boxes[:, 2:])
    areas = (highs - lows).prod(1)
    shared = (highs[:1].minimum(highs[1:]) - lows[:1].maximum(lows[1:])).clamp(min=0).prod(1)
    return torch.where(shared > 0, shared / (areas[:1] + areas[1:] - shared), 0)


def suppress(scores: Tensor, most: int, lowest: float, is_too_near: Any) -> Tensor:
    """Greedy, so it runs only eagerly."""
    left = scores.argsort(descending=True, stable=True)
    left, chosen = left[scores[left] > lowest], [left[:0]]
    while len(left) and len(chosen) <= most:
        best, left = left[:1], left[1:]
        chosen.append(best)
        left = left[~is_too_near(best, left)]
    return torch.cat(chosen).int()


@op("NonMaxSuppressionV2", "NonMaxSuppressionV3")
@helper
def non_max_suppression(
    boxes: Tensor, scores: Tensor, most: int, iou_threshold: float, lowest: float = -torch.inf
) -> Tensor:
    def is_too_near(best: Tensor, others: Tensor) -> Tensor:
        return overlaps_with(boxes[best], boxes[others]) > iou_threshold

    return suppress(scores, most, lowest, is_too_near)


@op("NonMaxSuppressionWithOverlaps")
@helper
def suppression_by_overlaps(
    overlaps: Tensor, scores: Tensor, most: int, threshold: float, lowest: float
) -> Tensor:
    return suppress(scores, most, lowest, lambda best, others: overlaps[others, best] > threshold)


@helper
def soft_suppression(
    boxes: Tensor, scores: Tensor, most: int, iou_threshold: float, lowest: float, sigma: float
) -> tuple[Tensor, Tensor]:
    """With `sigma` above 0, a chosen box lowers the scores of those that it overlaps."""
    scores = scores.detach()
    if sigma <= 0:
        chosen = non_max_suppression(boxes, scores, most, iou_threshold, lowest)
        return chosen, scores[chosen]
    left = (scores > lowest).nonzero()[:, 0]
    scores, indices, kept = scores[left], [left[:0]], [scores[:0]]
    while len(left) and len(indices) <= most:
        best = scores.argmax(0, keepdim=True)
        indices.append(left[best])
        kept.append(scores[best])
        overlaps = overlaps_with(boxes[left[best]], boxes[left])
        scores = scores * (-0.5 / sigma * overlaps * overlaps).exp()
        stays = (scores > lowest) & (left != left[best])
        left, scores = left[stays], scores[stays]
    return torch.cat(indices).int(), torch.cat(kept)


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
    return _padded([chosen], most, pad_to_max_output_size)


@op("NonMaxSuppressionV5")
def scored_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int,
    iou_threshold: float,
    lowest: float,
    soft_nms_sigma: float,
    *,
    pad_to_max_output_size: bool,
) -> Any:
    found = soft_suppression(boxes, scores, most, iou_threshold, lowest, soft_nms_sigma)
    return _padded(unpack(found, 2), most, pad_to_max_output_size)


def _padded(results: list[Tensor], size: int, pads: bool) -> Any:
    """The results, and then how many elements each had."""
    count = results[0].size(0)
    padded = [functional.pad(x, [0, size - count]) if pads else x for x in results]
    return *padded, results[0].new_full((), count)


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

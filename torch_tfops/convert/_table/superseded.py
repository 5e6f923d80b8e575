"""Ops that only old or optimised graphs hold, spelled with the ops that replaced them."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import tfops, torch
from torch_tfops.convert._table import detection, indexing, searching, shapes
from torch_tfops.convert._table.registry import op


@op("TopK")
def top_k(input: Tensor, *, k: int, sorted: bool) -> Any:
    return searching.top_k(input, k, sorted=sorted, index_type=torch.int32)


@op("InTopK")
def in_top_k(predictions: Tensor, targets: Tensor, *, k: int) -> Tensor:
    return searching.in_top_k(predictions, targets, k)


@op("Reverse")
def reverse(tensor: Tensor, is_reversed: list[bool]) -> Tensor:
    return tensor.flip([dim for dim, flag in enumerate(is_reversed) if flag])


@op("SpaceToBatch")
def space_to_batch(input: Tensor, paddings: list[list[int]], *, block_size: int) -> Tensor:
    return shapes.space_to_batch(input, [block_size] * 2, paddings)


@op("BatchToSpace")
def batch_to_space(input: Tensor, crops: list[list[int]], *, block_size: int) -> Tensor:
    return shapes.batch_to_space(input, [block_size] * 2, crops)


@op("NonMaxSuppression")
def non_max_suppression(boxes: Tensor, scores: Tensor, most: int, *, iou_threshold: float) -> Any:
    return detection.non_max_suppression(boxes, scores, most, iou_threshold)


@op("SparseMatMul")
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    """Of dense matrices that hold many zeros."""
    a, b = a.to(torch.float32), b.to(torch.float32)
    return (a.T if transpose_a else a) @ (b.T if transpose_b else b)


@op("FusedPadConv2D")
def pad_and_convolve(
    input: Tensor,
    paddings: list[list[int]],
    filter: Tensor,
    *,
    mode: str,
    strides: list[int],
    padding: str,
) -> Tensor:
    if padding == "VALID" and max(strides) > 3:  # where TensorFlow's kernel shifts its windows
        raise NotImplementedError(f"the attribute strides={strides}")
    return tfops.conv2d(shapes.mirror_pad(input, paddings, mode=mode), filter, strides, padding)


@op("FusedResizeAndPadConv2D")
def resize_pad_and_convolve(
    input: Tensor,
    size: list[int],
    paddings: list[list[int]],
    filter: Tensor,
    *,
    resize_align_corners: bool,
    mode: str,
    strides: list[int],
    padding: str,
) -> Tensor:
    corners = {"align_corners": resize_align_corners, "half_pixel_centers": False}
    resized = tfops.image.resize(input, size, "bilinear", **corners)
    return pad_and_convolve(resized, paddings, filter, mode=mode, strides=strides, padding=padding)


@op("DeepCopy", "GuaranteeConst")
def copy(x: Tensor) -> Tensor:
    return x.clone()


@op("ScatterNdNonAliasingAdd")
def scatter_add(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return indexing.scatter_add(input, indices, updates)

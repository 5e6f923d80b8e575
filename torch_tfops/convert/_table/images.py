"""Resizing, patches and blocks."""

from typing import Any, Literal

from torch import Tensor

from torch_tfops.convert._recording import helper, tfops, torch
from torch_tfops.convert._table.registry import op
from torch_tfops.convert._table.windows import transposed


def _add_resize(name: str, method: str) -> None:
    @op(name)
    def entry(
        images: Tensor, size: list[int], *, align_corners: bool, half_pixel_centers: bool = False
    ) -> Tensor:
        corners: Any = {"align_corners": True} if align_corners else {}
        if not (align_corners or half_pixel_centers or method == "area"):
            corners["half_pixel_centers"] = False
        resized = tfops.image.resize(images, size, method, **corners)
        return resized if method == "nearest" else resized.to(torch.float32)


_add_resize("ResizeBilinear", "bilinear")
_add_resize("ResizeNearestNeighbor", "nearest")
_add_resize("ResizeBicubic", "bicubic")
_add_resize("ResizeArea", "area")


@op("_Resize")
def filtered_resize(
    images: Tensor, size: list[int], *, kernel_type: str, antialias: bool
) -> Tensor:
    method = {"triangle": "bilinear", "keyscubic": "bicubic"}.get(kernel_type, kernel_type)
    if method not in ("lanczos3", "lanczos5", "gaussian", "mitchellcubic") and (
        method == kernel_type or not antialias
    ):
        raise NotImplementedError(f"the attribute kernel_type={kernel_type!r}")
    return tfops.image.resize(images, size, method, antialias=antialias)


@helper
def resize_grad(grad: Tensor, size: list[int], method: str, **corners: Any) -> Tensor:
    zeros = grad.new_zeros(grad.shape[0], *size, grad.shape[3])
    return transposed(
        lambda x: tfops.image.resize(x, grad.shape[1:3], method, **corners), zeros, grad
    )


def _add_resize_grad(name: str, method: str) -> None:
    @op(name)
    def entry(
        grads: Tensor, image: Tensor, *, align_corners: bool, half_pixel_centers: bool
    ) -> Tensor:
        corners = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
        return resize_grad(grads, list(image.shape[1:3]), method, **corners).to(image.dtype)


_add_resize_grad("ResizeBilinearGrad", "bilinear")
_add_resize_grad("ResizeBicubicGrad", "bicubic")


@op("ResizeNearestNeighborGrad")
def nearest_grad(
    grads: Tensor, size: list[int], *, align_corners: bool, half_pixel_centers: bool
) -> Tensor:
    corners = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    return resize_grad(grads, size, "nearest", **corners)


@op("DepthToSpace")
def depth_to_space(
    input: Tensor, *, block_size: int, data_format: Literal["NHWC", "NCHW"]
) -> Tensor:
    return tfops.depth_to_space(input, block_size, data_format)


@op("SpaceToDepth")
def space_to_depth(
    input: Tensor, *, block_size: int, data_format: Literal["NHWC", "NCHW"]
) -> Tensor:
    return tfops.space_to_depth(input, block_size, data_format)


@op("ExtractImagePatches")
def extract_patches(
    images: Tensor, *, ksizes: list[int], strides: list[int], rates: list[int], padding: str
) -> Tensor:
    return tfops.image.extract_patches(images, ksizes, strides, rates, padding)

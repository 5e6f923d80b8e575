"""Greyscale dilation, from which TensorFlow also makes erosion."""

from torch import Tensor

from torch_tfops.convert._recording import helper, tfops, torch
from torch_tfops.convert._table.registry import op


@op("Dilation2D")
@helper
def dilation(
    images: Tensor, filter: Tensor, *, strides: list[int], rates: list[int], padding: str
) -> Tensor:
    """The largest sum of a pixel and the filter in each window. The first of equals is chosen."""
    height, width, channels = filter.shape

    def patches(x: Tensor) -> Tensor:
        flat = tfops.image.extract_patches(x, [1, height, width, 1], strides, rates, padding)
        return flat.unflatten(3, (height * width, -1))

    sums = patches(images) + filter.reshape(-1, channels)
    is_inside = patches(torch.ones_like(images[:1, :, :, :1])) != 0
    limits = torch.finfo(sums.dtype) if sums.is_floating_point() else torch.iinfo(sums.dtype)
    return sums.where(is_inside, limits.min).max(3).values

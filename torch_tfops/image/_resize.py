"""`resize`: checks its arguments, and chooses between torch's kernels and ours."""

import operator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import Sizes, TensorLike, as_flag, as_sizes, as_text
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.tracing import holds, is_compiling, is_exporting, run_while_tracing
from torch_tfops.image import _portable, _taps
from torch_tfops.image._arguments import as_images
from torch_tfops.image._pixels import pick_grid
from torch_tfops.image._primitives import Resample


class ResizeMethod:
    """TensorFlow's names for the methods of `resize`. Each is a string.

    Example:
        >>> tfops.image.ResizeMethod.NEAREST_NEIGHBOR
        'nearest'
    """

    __module__ = "torch_tfops.image"

    BILINEAR = "bilinear"
    NEAREST_NEIGHBOR = "nearest"
    BICUBIC = "bicubic"
    AREA = "area"
    LANCZOS3 = "lanczos3"
    LANCZOS5 = "lanczos5"
    GAUSSIAN = "gaussian"
    MITCHELLCUBIC = "mitchellcubic"


_METHODS = ("nearest", "area", *_taps.FILTERS)
_LARGEST = 2**24  # positions are float32


def resize(
    images: TensorLike,
    size: Sizes,
    method: str = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool | None = None,
) -> Tensor:
    """Resizes channels-last images. The result is float32, except that "nearest" keeps the dtype.

    Args:
        images: `[batch, height, width, channels]`, or one image. Only the batch may be empty.
        size: The new height and width.
        method: "bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian" or
            "mitchellcubic".
        preserve_aspect_ratio: Takes the largest such size that fits in `size`.
        antialias: Widens the filter when shrinking. It does nothing to "nearest" and "area".
        align_corners: As in TensorFlow 1: the centres of the corner pixels stay in place.
        half_pixel_centers: False gives TensorFlow 1's default, in which the top left corners of the
            pixels are scaled, not their centres. The default is `not align_corners`.

    Example:
        >>> row = torch.tensor([0.0, 4.0]).reshape(1, 2, 1)
        >>> tfops.image.resize(row, [1, 4]).flatten()
        tensor([0., 1., 3., 4.])
        >>> tfops.image.resize(row, [1, 4], half_pixel_centers=False).flatten()
        tensor([0., 2., 4., 4.])
    """
    op = "resize"
    if (name := as_text(op, "method", method).lower()) not in _METHODS:
        raise ValueError(f"{op}: method must be one of {', '.join(_METHODS)}, got {method!r}")
    allowed = dtypes.NUMBERS if name == "nearest" else dtypes.REALS
    images = as_images(op, "images", images, allowed, ranks=(3, 4))
    antialias = name in _taps.FILTERS and as_flag(op, "antialias", antialias)
    is_filtered = _taps.is_filtered(name, antialias)
    corners = _as_corners(align_corners, half_pixel_centers, is_filtered)
    sizes = _as_size(images, size, as_flag(op, "preserve_aspect_ratio", preserve_aspect_ratio))

    out = images if images.ndim == 4 else images.unsqueeze(0)
    axes = [_taps.Axis(out.shape[1 + i], sizes[i], *corners, out.device) for i in (0, 1)]
    is_eager_cpu = is_ordinary(out) and out.is_cpu
    if name == "nearest" and not (is_eager_cpu and out.dtype == torch.float32):
        out = pick_grid(out, *map(_taps.nearest, axes))
    elif (
        name == "bilinear"
        and not is_filtered
        and any(corners)
        and (is_exporting() or not out.is_cpu)
    ):
        out = out.float().movedim(3, 1)
        out = functional.interpolate(out, sizes, mode=name, align_corners=corners[0]).movedim(1, 3)
    else:
        taps_of = _taps.remembered_taps if is_eager_cpu else _taps.flat_taps
        out = _resample(out, *[taps_of(axis, name, antialias) for axis in axes])
    return out if images.ndim == 4 else out.squeeze(0)


def _resample(images: Tensor, down: _taps.FlatTaps, across: _taps.FlatTaps) -> Tensor:
    if is_exporting():  # a stored program names only public ops
        return _portable.resample(images, down, across)
    if is_compiling():
        return Resample.overload(images, *down, *across)
    batch, height, width, channels = images.shape
    if (
        not is_ordinary(images)
        or images.stride(3) <= 1
        or height * width <= down.outputs * across.outputs
    ):
        return Resample.op(images, *down, *across)
    # The channels lie first in memory. Reordering the result costs less than reordering these.
    planes = Resample.op(images.movedim(3, 1).flatten(0, 1).unsqueeze(3), *down, *across)
    return planes.view(batch, channels, *planes.shape[1:3]).movedim(1, 3).contiguous()


def _as_corners(
    align_corners: bool, half_pixel_centers: bool | None, is_filtered: bool
) -> tuple[bool, bool]:
    aligned = as_flag("resize", "align_corners", align_corners)
    centered = not aligned
    if half_pixel_centers is not None:
        centered = as_flag("resize", "half_pixel_centers", half_pixel_centers)
    if aligned and centered:
        raise ValueError("resize: align_corners and half_pixel_centers cannot both be True")
    if is_filtered and not centered:
        raise ValueError(
            "resize: align_corners=True and half_pixel_centers=False serve only the methods of "
            "TensorFlow 1: bilinear, nearest, bicubic and area, without antialias"
        )
    return aligned, centered


def _as_size(images: Tensor, size: Sizes, preserve_aspect_ratio: bool) -> list[int]:
    old, new = list(images.shape[-3:-1]), as_sizes("resize", "size", size)
    if len(new) != 2 or not all(holds(n > 0) and holds(n < _LARGEST) for n in new):
        raise ValueError(f"resize: size must be a height and a width in [1, 2**24), got {new}")
    if not all(holds(n > 0) for n in images.shape[-3:]):
        raise ValueError(
            f"resize: images must have a height, a width and channels, got {list(images.shape)}"
        )
    if not preserve_aspect_ratio:
        return new
    fitted = _fit(*[operator.index(n) for n in (*old, *new)])
    if 0 in fitted:
        raise ValueError(f"resize: with their aspect ratio, images of {old} in {new} are empty")
    return list(fitted)


@run_while_tracing
def _fit(height: int, width: int, most_height: int, most_width: int) -> tuple[int, ...]:
    """In float32, as TensorFlow does: that decides which way a half rounds."""
    old = np.array([height, width], np.float32)
    scale = (np.array([most_height, most_width], np.float32) / old).min()
    return tuple(int(size) for size in np.round(scale * old))

"""`resize`: checks its arguments, and chooses between torch's kernels and weighted sums."""

import operator

import numpy as np
from torch import Tensor
from torch.nn import functional

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import Sizes, TensorLike, as_flag, as_sizes, as_text
from torch_tfops._torch.tracing import holds, run_while_tracing
from torch_tfops.image import _taps
from torch_tfops.image._arguments import as_images
from torch_tfops.image._pixels import grows_thin, mix, pick_grid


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
_UNFILTERED = {"bilinear": _taps.bilinear, "bicubic": _taps.bicubic, "area": _taps.area}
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
    is_filtered = name in _taps.FILTERS and (
        as_flag(op, "antialias", antialias) or name not in _UNFILTERED
    )
    corners = _as_corners(align_corners, half_pixel_centers, is_filtered)
    sizes = _as_size(images, size, as_flag(op, "preserve_aspect_ratio", preserve_aspect_ratio))

    out = images if images.ndim == 4 else images.unsqueeze(0)
    down, across = (_taps.Axis(out.shape[1 + i], sizes[i], *corners, out.device) for i in (0, 1))
    if name == "nearest":
        out = pick_grid(out, _taps.nearest(down), _taps.nearest(across))
    elif name == "bilinear" and not is_filtered and any(corners) and not grows_thin(out, sizes[0]):
        out = out.float().movedim(3, 1)
        out = functional.interpolate(out, sizes, mode=name, align_corners=corners[0]).movedim(1, 3)
    else:
        taps = (
            _taps.filtered(axis, name, antialias) if is_filtered else _UNFILTERED[name](axis)
            for axis in (down, across)
        )
        out = mix(out.float(), *taps)
    return out if images.ndim == 4 else out.squeeze(0)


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

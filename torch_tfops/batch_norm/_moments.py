"""The mean and variance over any axes."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import Size, TensorLike, as_flag, as_size, as_tensor, check_dense
from torch_tfops._core.registry import composite
from torch_tfops.batch_norm._channels import Axes, other_axes, per_channel, spread, total
from torch_tfops.batch_norm._primitives import Moments


def moments(
    x: TensorLike,
    axes: Size | Sequence[Size] | np.ndarray[Any, Any] | None,
    shift: TensorLike | None = None,
    keepdims: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the mean and the biased variance of `x` over `axes`, from one pass.

    The variance stays accurate however far the mean is from zero. Both results have the dtype of
    `x`: half types are rounded once, and integers truncate. With no elements, floats give NaN.

    Args:
        x: Floats or integers, with any strides.
        axes: An axis or several, which may be negative, or None for all.
        shift: Ignored, as in TensorFlow.
        keepdims: Whether `axes` stay in the results' shape, with size 1.

    Example:
        >>> tfops.moments(torch.tensor([[1.0, 2.0], [5.0, 2.0]]), [0])
        (tensor([3., 2.]), tensor([4., 0.]))
    """
    x = as_tensor("moments", "x", x)
    given: Any = list(range(x.ndim)) if axes is None else axes
    if isinstance(given, (Tensor, np.ndarray)):
        given = given.tolist()
    listed = given if isinstance(given, (list, tuple, range)) else [given]
    listed = [as_size("moments", "axes", axis) for axis in listed]
    return _MOMENTS(x, listed, None, as_flag("moments", "keepdims", keepdims))


def _moments(
    x: Tensor, axes: Axes, shift: Tensor | None = None, keepdims: bool = False
) -> tuple[Tensor, Tensor]:
    if x.dtype not in dtypes.REALS:
        raise ValueError(f"moments: x must be floats or integers, got {x.dtype}")
    check_dense("moments", "x", x)
    summed = {axis % x.ndim for axis in axes if -x.ndim <= axis < x.ndim}
    if len(summed) != len(axes):
        raise ValueError(
            f"moments: axes must be distinct axes of x's shape, {list(x.shape)}, "
            f"got {reprlib.repr(list(axes))}"
        )
    kept = other_axes(x, list(summed))
    mean, variance = Moments.op(x, kept) if x.is_floating_point() else _of_integers(x, kept)
    if keepdims:
        mean, variance = spread(mean, x, kept), spread(variance, x, kept)
    return mean.to(x.dtype), variance.to(x.dtype)


def _of_integers(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    count = torch.sym_max(per_channel(x, axes), 1)

    def average(values: Tensor) -> Tensor:
        return total(values, axes).div(count, rounding_mode="trunc")

    x = x.long()
    mean = average(x)
    return mean, average((x - spread(mean, x, axes)).square())


_MOMENTS = composite(
    "moments(Tensor x, int[] axes, Tensor? shift=None, bool keepdims=False) -> (Tensor, Tensor)",
    _moments,
)

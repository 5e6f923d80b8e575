"""Moments, totals, and normalisation by given statistics.

`_channels.py` explains the arguments.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.dtypes import widened
from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import Grads, or_zeros
from torch_tfops.batch_norm import _portable
from torch_tfops.batch_norm._bilinear import (
    Affine,
    ScaleAndSums,
    Sums,
    fake_array,
    fake_vectors,
    line_tangent,
)
from torch_tfops.batch_norm._channels import (
    Axes,
    as_more_channels,
    new_vector,
    per_channel,
    spread,
    total,
)


class Moments(Primitive):
    """Returns each channel's mean and biased variance, which are NaN if it is empty."""

    schema = "_channel_moments(Tensor x, int[] axes) -> (Tensor, Tensor)"
    fake = staticmethod(fake_vectors)
    portable = staticmethod(_portable.moments)

    @staticmethod
    def save(out: tuple[Tensor, Tensor], x: Tensor, axes: Axes) -> tuple[Any, ...]:
        return x, out[0], axes

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], *grads: Tensor | None) -> Grads:
        x, mean, axes = saved
        of_mean, of_variance = grads
        count = per_channel(x, axes)
        offset = or_zeros(of_mean, mean) / count
        if of_variance is None:  # x plays no part, even if it is not finite
            return (spread(offset, x, axes).to(x.dtype).expand_as(x),)
        return (Affine.op(x, mean, 2 * of_variance / count, offset, None, None, axes),)

    @staticmethod
    def jvp(saved: list[Any], d_x: Tensor, _: None) -> tuple[Tensor, Tensor]:
        x, mean, axes = saved
        return moment_tangents(x, d_x, mean, per_channel(x, axes), axes)

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, Any]:
        return as_more_channels(Moments.op, *args)


class Total(Primitive):
    """Returns each channel's sum, with a gradient that no value of x can make NaN."""

    schema = "_channel_total(Tensor x, int[] axes) -> Tensor"
    decomposes = True
    fake = staticmethod(new_vector)

    @staticmethod
    def portable(x: Tensor, axes: Axes) -> Tensor:
        return total(widened(x), axes)

    @staticmethod
    def save(out: Tensor, x: Tensor, axes: Axes) -> Any:
        return x.shape, x.dtype, axes

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        shape, dtype, axes = saved
        sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        return (grad.to(dtype).reshape(sizes).expand(shape),)

    @staticmethod
    def jvp(saved: list[Any], d_x: Tensor, _: None) -> Tensor:
        return Total.op(d_x, saved[-1])

    @staticmethod
    def vmap(*args: Any) -> Any:
        return as_more_channels(Total.op, *args)


class Normalize(Primitive):
    """Returns `(x - mean) * scale / sqrt(variance + epsilon) + offset`."""

    schema = (
        "_channel_normalize(Tensor x, Tensor mean, Tensor variance, Tensor? scale, "
        "Tensor? offset, float epsilon, int[] axes) -> Tensor"
    )
    fake = staticmethod(fake_array)
    portable = staticmethod(_portable.normalize)

    @staticmethod
    def save(out: Tensor, *args: Any) -> tuple[Any, ...]:
        x, mean, variance, scale, _offset, epsilon, axes = args
        return x, mean, variance, scale, epsilon, axes

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        _x, mean, variance, scale, epsilon, axes = saved
        if not any(needs_grad[1:]):  # a frozen layer need not read x
            zeros, slope = torch.zeros_like(mean), slopes(variance, scale, epsilon)[1]
            return (Affine.op(grad, zeros, slope, zeros, None, None, axes),)
        return only_needed(normalize_gradients(grad, *saved), needs_grad)

    @staticmethod
    def jvp(saved: list[Any], *tangents: Tensor | None) -> Tensor:
        x, mean, variance, scale, epsilon, axes = saved
        d_x, d_mean, d_variance, d_scale, d_offset = tangents[:5]
        inverse, slope = slopes(variance, scale, epsilon)
        d_slope = None if d_scale is None else inverse * d_scale
        if d_variance is not None:
            d_slope = or_zeros(d_slope, slope) - 0.5 * slope * inverse * (inverse * d_variance)
        return line_tangent(x, mean, slope, d_x, d_mean, d_slope, d_offset, axes)

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, Any]:
        return as_more_channels(Normalize.op, *args)


def normalize_gradients(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    epsilon: float,
    axes: Axes,
) -> tuple[Tensor, ...]:
    """The gradients of `Normalize`'s five tensors, from one pass."""
    inverse, slope = slopes(variance, scale, epsilon)
    by_offset, dot, by_x = ScaleAndSums.op(x, grad, mean, slope, axes)
    by_scale = inverse * dot
    return by_x, -slope * by_offset, -0.5 * slope * inverse * by_scale, by_scale, by_offset


def slopes(variance: Tensor, scale: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor]:
    """The slope of the normalised value before scaling, and after."""
    inverse = (variance + epsilon).rsqrt()
    return inverse, inverse if scale is None else inverse * scale


def moment_tangents(
    x: Tensor, d_x: Tensor, mean: Tensor, count: int | Tensor, axes: Axes
) -> tuple[Tensor, Tensor]:
    d_total, dot = Sums.op(x, d_x, mean, axes)
    return d_total / count, 2 * dot / count


def only_needed(grads: Grads, needs_grad: tuple[bool, ...]) -> Grads:
    """Autograd refuses a gradient for an argument that was None."""
    return tuple(grad if needed else None for grad, needed in zip(grads, needs_grad, strict=False))

"""Training with a mask, which picks the elements that count towards the statistics."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import Grads, or_zeros
from torch_tfops.batch_norm._bilinear import Affine, ScaleAndSums, Sums
from torch_tfops.batch_norm._channels import Axes, as_more_channels, new_vector, spread, total
from torch_tfops.batch_norm._primitives import Normalize, moment_tangents, only_needed, slopes
from torch_tfops.batch_norm._training import Triple, fake_array_and_vectors


class NormalizeMasked(Primitive):
    """As `NormalizeBatch`, with the moments of the elements where `mask` is true.

    The mask has the shape of `x`, except that it may have size 1 on a channel axis. This is an op
    so that autograd does not keep its temporaries.
    """

    schema = (
        "_channel_normalize_masked(Tensor x, Tensor? scale, Tensor? offset, Tensor mask, "
        "float epsilon, int[] axes) -> (Tensor, Tensor, Tensor)"
    )
    has_native_kernels = False
    fake = staticmethod(fake_array_and_vectors)

    @staticmethod
    def portable(x: Tensor, *args: Any) -> Triple:
        scale, offset, mask, epsilon, axes = args
        mean, variance = masked_moments(x, mask, axes)
        out = Normalize.op(x, mean, variance, scale, offset, epsilon, axes)
        return out, mean, variance

    @staticmethod
    def save(out: Triple, *args: Any) -> tuple[Any, ...]:
        x, scale, _offset, mask, epsilon, axes = args
        return mask, x, out[1], out[2], scale, epsilon, axes

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], *grads: Tensor | None) -> Grads:
        mask, x, mean, variance, scale, epsilon, axes = saved
        grad, count = or_zeros(grads[0], x), _count(mask, axes)
        inverse, slope = slopes(variance, scale, epsilon)
        by_offset, dot, if_dropped = ScaleAndSums.op(x, grad, mean, slope, axes)
        by_scale = inverse * dot
        tilt = (2 * or_zeros(grads[2], mean) - slope * inverse * by_scale) / count
        shift = (or_zeros(grads[1], mean) - slope * by_offset) / count
        by_x = torch.where(mask, Affine.op(x, mean, tilt, shift, grad, slope, axes), if_dropped)
        return only_needed((by_x, by_scale, by_offset), needs_grad)

    @staticmethod
    def jvp(saved: list[Any], d_x: Tensor | None, *tangents: Tensor | None) -> Triple:
        mask, x, mean, *_, axes = saved
        kept, d_kept = torch.where(mask, x, 0), torch.where(mask, or_zeros(d_x, x), 0)
        d_moments = moment_tangents(kept, d_kept, mean, _count(mask, axes), axes)
        return Normalize.jvp(saved[1:], d_x, *d_moments, *tangents[:2]), *d_moments

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, Any]:
        return as_more_channels(NormalizeMasked.op, *args)


def _count(mask: Tensor, axes: Axes) -> Tensor:
    """At least 1, so that a channel with nothing kept has a mean and variance of 0, as in Keras."""
    return total(mask, axes).long().clamp(min=1)


def masked_moments(x: Tensor, mask: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    if mask.ndim != x.ndim or not all(
        size == x.shape[axis] or (size == 1 and axis in axes)
        for axis, size in enumerate(mask.shape)
    ):
        raise ValueError(f"mask must fit x's shape, {list(x.shape)}, got {list(mask.shape)}")
    zeros, count = new_vector(x, axes).zero_(), _count(mask, axes)

    def kept_averages(values: Tensor) -> list[Tensor]:
        """Of the values, and of their squares."""
        kept = torch.where(mask, values, 0)
        return [total / count for total in Sums.op(kept, kept, zeros, axes)]

    rough = kept_averages(x)[0].nan_to_num(0, 0, 0)
    shift, square = kept_averages(x - spread(rough, x, axes))
    return rough + shift, (square - shift.square()).clamp(min=0)

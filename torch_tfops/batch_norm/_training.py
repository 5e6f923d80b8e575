"""Normalisation by a batch's own moments, and its gradient. `_channels.py` explains the arguments.

Autograd would take three passes over `Moments` and `Normalize`, and write three arrays. The
gradient here takes two and writes one. Each primitive is sums followed by a line, and only vectors
cross from one to the other, so that is where the shards of a batch meet.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import Grads, or_zeros
from torch_tfops.batch_norm import _portable
from torch_tfops.batch_norm._bilinear import Affine, Sums, fake_array, fake_vectors
from torch_tfops.batch_norm._channels import as_more_channels, per_channel
from torch_tfops.batch_norm._primitives import Moments, Normalize, only_needed, slopes

Triple = tuple[Tensor, Tensor, Tensor]


def fake_array_and_vectors(*args: Any) -> Triple:
    return fake_array(*args), *fake_vectors(*args)


class NormalizeBatch(Primitive):
    """Returns `x` normalised by its own mean and variance, and those two."""

    schema = (
        "_channel_normalize_batch(Tensor x, Tensor? scale, Tensor? offset, float epsilon, "
        "int[] axes) -> (Tensor, Tensor, Tensor)"
    )
    fake = staticmethod(fake_array_and_vectors)
    portable = staticmethod(_portable.normalize_batch)

    @staticmethod
    def save(out: Triple, *args: Any) -> tuple[Any, ...]:
        x, scale, _offset, epsilon, axes = args
        return x, out[1], out[2], scale, epsilon, axes

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], *grads: Tensor | None) -> Grads:
        x, mean, variance, scale, epsilon, axes = saved
        grad, of_mean, of_variance = or_zeros(grads[0], x), grads[1], grads[2]
        if not needs_grad[0]:  # a first layer can skip the second pass
            total, dot = Sums.op(x, grad, mean, axes)
            inverse = slopes_even_if_empty(variance, None, epsilon)[0]
            return only_needed((None, inverse * dot, total), needs_grad)
        by_x, *others = NormalizeBatchGrad.op(x, grad, mean, variance, scale, epsilon, axes)
        if of_mean is not None or of_variance is not None:
            by_x = by_x + Moments.vjp([x, mean, axes], needs_grad, of_mean, of_variance)[0]
        return only_needed((by_x, *others), needs_grad)

    @staticmethod
    def jvp(saved: list[Any], d_x: Tensor | None, *tangents: Tensor | None) -> Triple:
        x, mean, *_, axes = saved
        if d_x is None:
            d_moments = torch.zeros_like(mean), torch.zeros_like(mean)
        else:
            d_moments = Moments.jvp([x, mean, axes], d_x, None)
        return Normalize.jvp(saved, d_x, *d_moments, *tangents[:2]), *d_moments

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, Any]:
        return as_more_channels(NormalizeBatch.op, *args)


class NormalizeBatchGrad(Primitive):
    """Returns the gradients of `NormalizeBatch`'s x, scale and offset, given its moments.

    With `inverse` and `slope` from `slopes`, and n elements in a channel, these are

        total, dot = Sums(x, grad, mean)
        by_scale, share = inverse * dot, -slope / n
        by_x = Affine(x, mean, share * inverse * by_scale, share * total, grad, slope)

    and `total`. The rules below apply the chain rule to those lines.
    """

    schema = (
        "_channel_normalize_batch_grad(Tensor x, Tensor grad, Tensor mean, Tensor variance, "
        "Tensor? scale, float epsilon, int[] axes) -> (Tensor, Tensor, Tensor)"
    )
    fake = staticmethod(fake_array_and_vectors)
    portable = staticmethod(_portable.normalize_batch_grad)

    @staticmethod
    def save(out: Triple, *args: Any) -> tuple[Any, ...]:
        return out[1], out[2], *args

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], *grads: Tensor | None) -> Grads:
        by_scale, total, x, grad, mean, variance, scale, epsilon, axes = saved
        inverse, slope = slopes_even_if_empty(variance, scale, epsilon)
        count = torch.sym_max(per_channel(x, axes), 1)
        share, gain = slope / -count, inverse * by_scale

        line: list[Any] = [x, mean, share * gain, grad, slope, axes]
        of_line: Any = Affine.vjp(line, (True,) * 6, or_zeros(grads[0], x))
        of_x, of_mean, of_tilt, of_shift, of_grad, of_slope = of_line
        of_slope = of_slope - (of_tilt * gain + of_shift * total) / count
        of_by_scale = or_zeros(grads[1], mean) + of_tilt * share * inverse
        of_total = or_zeros(grads[2], mean) + of_shift * share
        # Each use of `inverse` is as a factor, so take the gradient of its logarithm.
        of_log_inverse = of_slope * slope + of_tilt * share * gain + of_by_scale * by_scale
        sums = [total, x, grad, mean, None, axes]
        of_sums: Any = Sums.vjp(sums, (True,) * 3, of_total, of_by_scale * inverse)
        found = (
            *(of_x + of_sums[0], of_grad + of_sums[1], of_mean + of_sums[2]),
            *(-0.5 * inverse * (inverse * of_log_inverse), of_slope * inverse),
        )
        return only_needed(found, needs_grad)

    @staticmethod
    def jvp(saved: list[Any], *tangents: Tensor | None) -> Triple:
        by_scale, total, x, grad, mean, variance, scale, epsilon, axes = saved
        d_x, d_grad, d_mean, d_variance, d_scale = tangents[:5]
        inverse, slope = slopes_even_if_empty(variance, scale, epsilon)
        count = torch.sym_max(per_channel(x, axes), 1)
        share, gain = slope / -count, inverse * by_scale

        d_total, d_dot = Sums.jvp([total, x, grad, mean, None, axes], d_x, d_grad, d_mean)
        d_log_inverse = -0.5 * inverse * (inverse * or_zeros(d_variance, mean))
        d_by_scale = inverse * d_dot + d_log_inverse * by_scale
        d_slope = inverse * or_zeros(d_scale, mean) + d_log_inverse * slope
        d_share, d_gain = d_slope / -count, inverse * d_by_scale + d_log_inverse * gain
        d_line = d_share * gain + share * d_gain, d_share * total + share * d_total
        line = [x, mean, share * gain, grad, slope, axes]
        return Affine.jvp(line, d_x, d_mean, *d_line, d_grad, d_slope, None), d_by_scale, d_total

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, Any]:
        return as_more_channels(NormalizeBatchGrad.op, *args)


def slopes_even_if_empty(
    variance: Tensor, scale: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """An empty batch's sums must stay 0. With any other NaN variance, the sums are NaN already."""
    return slopes(variance.nan_to_num(1, math.inf), scale, epsilon)

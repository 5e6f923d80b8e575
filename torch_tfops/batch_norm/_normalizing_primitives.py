"""Normalisation by given statistics, or by a batch's own. `_channels.py` explains the arguments.

Autograd would take three passes over `Moments` and `Normalize`, and write three arrays. The
gradient of training takes two and writes one. Each of its primitives is `Sums`, then `Affine`.
Only vectors pass from one to the other, so that is where the ranks of a sharded batch communicate.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.named import NEEDS_ALL
from torch_tfops._core.primitive import Grads, Needs, Transpose, Transposed
from torch_tfops._core.rules import or_zeros
from torch_tfops._dtensor.rules import Shards
from torch_tfops.batch_norm import _portable
from torch_tfops.batch_norm._channels import Axes, per_channel, spread, total
from torch_tfops.batch_norm._primitives import (
    Affine,
    Moments,
    OverChannels,
    ScaleAndSums,
    Sums,
    affine_tangent,
    merged_moments,
    moment_tangents,
    whole_count,
)

Triple = tuple[Tensor, Tensor, Tensor]

_SAVED = "mean", "variance", "scale", "epsilon", "axes"
_WITH_MOMENTS = "float epsilon, int[] axes) -> (Tensor out, Tensor mean, Tensor variance)"


class _Normalizing(OverChannels, is_base=True):
    x: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor | None
    epsilon: float

    def slopes(self, even_if_empty: bool = False) -> tuple[Tensor, Tensor]:
        """The slope of the normalised value before scaling, and after."""
        # An empty batch's sums must stay 0. With any other NaN variance, they are NaN already.
        variance = self.variance.nan_to_num(1, math.inf) if even_if_empty else self.variance
        inverse = (variance + self.epsilon).rsqrt()
        return inverse, inverse if self.scale is None else inverse * self.scale

    def tangent(self, *tangents: Tensor | None) -> Tensor:
        """That of the normalised value, from those of `Normalize`'s tensors."""
        d_x, d_mean, d_variance, d_scale, d_offset, *_ = tangents
        inverse, slope = self.slopes()
        d_slope = None if d_scale is None else inverse * d_scale
        if d_variance is not None:
            d_slope = or_zeros(d_slope, slope) - 0.5 * slope * inverse * (inverse * d_variance)
        return affine_tangent(self.x, self.mean, slope, d_x, d_mean, d_slope, d_offset, self.axes)


class Normalize(_Normalizing):
    """Returns `(x - mean) * scale / sqrt(variance + epsilon) + offset`."""

    schema = (
        "_channel_normalize(Tensor x, Tensor mean, Tensor variance, Tensor? scale, "
        "Tensor? offset, float epsilon, int[] axes) -> Tensor"
    )
    letters = "avvvv", "a"
    portable = staticmethod(_portable.normalize)
    jvp = _Normalizing.tangent

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        if needs.mean or needs.variance or needs.scale or needs.offset:
            return self.gradients(grad, needs.mean or needs.variance)
        zeros = torch.zeros_like(self.mean)  # a frozen layer need not read x
        return (Affine.op(grad, zeros, self.slopes()[1], zeros, None, None, self.axes),)

    def gradients(self, grad: Tensor, of_statistics: bool = True) -> tuple[Any, ...]:
        """Those of all five tensors, from one pass."""
        inverse, slope = self.slopes()
        by_offset, dot, by_x = ScaleAndSums.op(self.x, grad, self.mean, slope, self.axes)
        by_scale = inverse * dot
        if not of_statistics:
            return by_x, None, None, by_scale, by_offset
        return by_x, -slope * by_offset, -0.5 * slope * inverse * by_scale, by_scale, by_offset


class NormalizeBatch(_Normalizing, Transposed):
    """Returns `x` normalised by its own mean and variance, and those two."""

    schema = f"_channel_normalize_batch(Tensor x, Tensor? scale, Tensor? offset, {_WITH_MOMENTS}"
    letters = "avv", "avv"
    transpose = Transpose("_channel_normalize_batch_grad", ("x", ..., *_SAVED))
    portable = staticmethod(_portable.normalize_batch)

    def vjp(self, needs: Needs, grad: Any, *of_moments: Tensor | None) -> Grads:
        x, mean, axes, grad = self.x, self.mean, self.axes, or_zeros(grad, self.x)
        if not needs.x:  # a first layer can skip the second pass
            total, dot = Sums.op(x, grad, mean, axes)
            return None, self.slopes(even_if_empty=True)[0] * dot, total
        by_x: Any
        by_x, *others = super().vjp(needs, grad)
        if any(moment is not None for moment in of_moments):
            by_x = by_x + Moments(x=x, mean=mean, axes=axes).vjp(needs, *of_moments)[0]
        return by_x, *others

    def jvp(self, d_x: Tensor | None, *, scale: Any, offset: Any) -> Triple:
        if d_x is None:
            d_moments = torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        else:
            d_moments = Moments(x=self.x, mean=self.mean, axes=self.axes).jvp(d_x)
        return self.tangent(d_x, *d_moments, scale, offset), *d_moments

    @staticmethod
    def combine(shards: Shards, x: Tensor, *args: Any, axes: Axes) -> Triple:
        mean, variance = Moments.combine(shards, x, axes)
        return Normalize.op(x, mean, variance, *args), mean, variance


class NormalizeBatchGrad(_Normalizing):
    """Returns the gradients of `NormalizeBatch`'s x, scale and offset, given its moments.

    With `inverse` and `slope` from `slopes`, and n elements in a channel, these are

        total, dot = Sums(x, grad, mean)
        by_scale, share = inverse * dot, -slope / n
        by_x = Affine(x, mean, share * inverse * by_scale, share * total, grad, slope)

    and `total`. The rules below apply the chain rule to those steps.
    """

    schema = (
        "_channel_normalize_batch_grad(Tensor x, Tensor grad, Tensor mean, Tensor variance, "
        "Tensor? scale, float epsilon, int[] axes) -> (Tensor by_x, Tensor by_scale, Tensor total)"
    )
    letters = "aavvv", "avv"
    portable = staticmethod(_portable.normalize_batch_grad)
    grad: Tensor
    by_scale: Tensor
    total: Tensor

    def vjp(self, needs: Needs, of_by_x: Any, of_by_scale: Any, of_total: Any) -> Grads:
        inverse, slope, count, share, gain, sums, affine = self._steps()
        of_affine: Any = affine.vjp(NEEDS_ALL, or_zeros(of_by_x, self.x))
        of_x, of_mean, of_tilt, of_shift, of_grad, of_slope = of_affine
        of_slope = of_slope - (of_tilt * gain + of_shift * self.total) / count
        of_by_scale = or_zeros(of_by_scale, self.mean) + of_tilt * share * inverse
        of_total = or_zeros(of_total, self.mean) + of_shift * share
        # Each use of `inverse` is as a factor, so take the gradient of its logarithm.
        of_log_inverse = of_slope * slope + of_tilt * share * gain + of_by_scale * self.by_scale
        of_sums = sums.vjp(NEEDS_ALL, of_total, of_by_scale * inverse)
        of_variance = -0.5 * inverse * (inverse * of_log_inverse)
        of_operands = map(operator.add, (of_x, of_grad, of_mean), of_sums)
        return *of_operands, of_variance, of_slope * inverse

    def jvp(self, *tangents: Tensor | None) -> Triple:
        d_x, d_grad, d_mean, d_variance, d_scale, *_ = tangents
        inverse, slope, count, share, gain, sums, affine = self._steps()
        d_total, d_dot = sums.jvp(d_x, d_grad, d_mean)
        d_log_inverse = -0.5 * inverse * (inverse * or_zeros(d_variance, self.mean))
        d_by_scale = inverse * d_dot + d_log_inverse * self.by_scale
        d_slope = inverse * or_zeros(d_scale, self.mean) + d_log_inverse * slope
        d_share, d_gain = d_slope / -count, inverse * d_by_scale + d_log_inverse * gain
        d_affine = d_share * gain + share * d_gain, d_share * self.total + share * d_total
        return affine.jvp(d_x, d_mean, *d_affine, d_grad, d_slope), d_by_scale, d_total

    @staticmethod
    def combine(shards: Shards, x: Tensor, grad: Tensor, *args: Any) -> Triple:
        mean, variance, scale, epsilon, axes = args
        point = Normalize(
            x=x, mean=mean, variance=variance, scale=scale, epsilon=epsilon, axes=axes
        )
        by_offset, dot = Sums.combine(shards, x, grad, mean, axes)
        inverse, slope = point.slopes(even_if_empty=True)
        by_scale, share = inverse * dot, slope / -torch.sym_max(whole_count(shards, x, axes), 1)
        by_x = Affine.op(x, mean, share * inverse * by_scale, share * by_offset, grad, slope, axes)
        return by_x, by_scale, by_offset

    def _steps(self) -> tuple[Tensor, Tensor, int, Tensor, Tensor, Sums, Affine]:
        x, grad, mean, axes = self.x, self.grad, self.mean, self.axes
        inverse, slope = self.slopes(even_if_empty=True)
        count = torch.sym_max(per_channel(x, axes), 1)
        share, gain = slope / -count, inverse * self.by_scale
        sums = Sums(x=x, grad=grad, center=mean, total=self.total, axes=axes)
        affine = Affine(x=x, center=mean, scale=share * gain, other=grad, weight=slope, axes=axes)
        return inverse, slope, count, share, gain, sums, affine


class NormalizeMasked(_Normalizing):
    """As `NormalizeBatch`, with the moments of the elements where `mask` is true.

    The mask has the shape of `x`, except that it may have size 1 on a channel axis. This is an op
    so that autograd does not keep its temporaries.
    """

    schema = (
        "_channel_normalize_masked(Tensor x, Tensor? scale, Tensor? offset, Tensor mask, "
        + _WITH_MOMENTS
    )
    letters = "avvm", "avv"
    has_native_kernels = reads_on_host = False
    mask: Tensor

    @staticmethod
    def portable(x: Tensor, *args: Any) -> Triple:
        scale, offset, mask, epsilon, axes = args
        mean, variance = _masked_moments(x, mask, axes)
        return Normalize.op(x, mean, variance, scale, offset, epsilon, axes), mean, variance

    def vjp(self, needs: Needs, grad: Any, of_mean: Any, of_variance: Any) -> Grads:
        x, mean, axes = self.x, self.mean, self.axes
        grad, count = or_zeros(grad, x), _count(self.mask, axes)
        inverse, slope = self.slopes()
        by_offset, dot, if_dropped = ScaleAndSums.op(x, grad, mean, slope, axes)
        by_scale = inverse * dot
        tilt = (2 * or_zeros(of_variance, mean) - slope * inverse * by_scale) / count
        shift = (or_zeros(of_mean, mean) - slope * by_offset) / count
        if_kept = Affine.op(x, mean, tilt, shift, grad, slope, axes)
        return torch.where(self.mask, if_kept, if_dropped), by_scale, by_offset

    def jvp(self, d_x: Tensor | None, *, scale: Any, offset: Any) -> Triple:
        x, mask, axes = self.x, self.mask, self.axes
        kept, d_kept = torch.where(mask, x, 0), torch.where(mask, or_zeros(d_x, x), 0)
        d_moments = moment_tangents(kept, d_kept, self.mean, _count(mask, axes), axes)
        return self.tangent(d_x, *d_moments, scale, offset), *d_moments

    @staticmethod
    def combine(shards: Shards, x: Tensor, *args: Any) -> Triple:
        scale, offset, mask, epsilon, axes = args
        mean, variance = merged_moments(
            shards.stack, *_masked_moments(x, mask, axes), total(mask, axes)
        )
        return Normalize.op(x, mean, variance, scale, offset, epsilon, axes), mean, variance


def _count(mask: Tensor, axes: Axes) -> Tensor:
    """At least 1, so that a channel with nothing kept has a mean and variance of 0, as in Keras."""
    return total(mask, axes).long().clamp(min=1)


def _masked_moments(x: Tensor, mask: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    if mask.ndim != x.ndim or not all(
        size == x.shape[axis] or (size == 1 and axis in axes)
        for axis, size in enumerate(mask.shape)
    ):
        raise ValueError(f"mask must fit x's shape, {list(x.shape)}, got {list(mask.shape)}")
    if mask.dtype != torch.bool:
        raise ValueError(f"mask must be boolean, got {mask.dtype}")
    count = _count(mask, axes)
    padded_mean, padded_variance = Moments.op(torch.where(mask, x.detach(), 0), axes)
    rough = (padded_mean / count * per_channel(x, axes)).nan_to_num(0, 0, 0)
    # In this unit, a power of two, neither the distances nor their squares overflow.
    largest = torch.finfo(rough.dtype).max ** 0.75
    unit = padded_variance.sqrt().nan_to_num(1).clamp(1, largest).log2().ceil().exp2()
    distance = torch.addcmul(spread(-rough / unit, x, axes), x, spread(1 / unit, x, axes))
    kept = torch.where(mask, distance, 0)
    shift, square = (total / count for total in Sums.op(kept, kept, torch.zeros_like(rough), axes))
    return rough + shift * unit, _portable.at_least_zero(square - shift.square()) * unit * unit

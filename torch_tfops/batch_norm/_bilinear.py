"""The primitives that are each other's derivatives: a line through each channel, and its sums.

Every other rule of the family is written in these. `_channels.py` explains the arguments.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import Grads, or_zeros
from torch_tfops.batch_norm import _portable
from torch_tfops.batch_norm._channels import Axes, as_more_channels, check_devices, new_vector


def fake_array(x: Tensor, *args: Any) -> Tensor:
    check_devices(x, *args)
    return torch.empty_like(x)


def fake_vectors(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    check_devices(x, *args)
    return new_vector(x, args[-1]), new_vector(x, args[-1])


class Affine(Primitive):
    """Returns `(x - center) * scale + offset`, plus `other * weight` if those are given."""

    schema = (
        "_channel_affine(Tensor x, Tensor center, Tensor scale, Tensor offset, Tensor? other, "
        "Tensor? weight, int[] axes) -> Tensor"
    )
    fake = staticmethod(fake_array)
    portable = staticmethod(_portable.affine)

    @staticmethod
    def save(out: Tensor, *args: Any) -> tuple[Any, ...]:
        x, center, scale, _offset, other, weight, axes = args
        return x, center, scale, other, weight, axes

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        x, center, scale, other, weight, axes = saved
        by_offset, by_scale, by_x = ScaleAndSums.op(x, grad, center, scale, axes)
        grads = by_x, -by_offset * scale, by_scale, by_offset
        if not (needs_grad[4] or needs_grad[5]):
            return grads
        _, by_weight, by_other = ScaleAndSums.op(
            other, grad, torch.zeros_like(weight), weight, axes
        )
        return *grads, by_other, by_weight

    @staticmethod
    def jvp(saved: list[Any], *tangents: Tensor | None) -> Tensor:
        x, center, scale, other, weight, axes = saved
        d_x, d_center, d_scale, d_offset, d_other, d_weight, _ = tangents
        out = line_tangent(x, center, scale, d_x, d_center, d_scale, d_offset, axes)
        if d_other is None and d_weight is None:
            return out
        zeros = torch.zeros_like(weight)
        return out + line_tangent(other, zeros, weight, d_other, None, d_weight, None, axes)

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, Any]:
        return as_more_channels(Affine.op, *args)


class Sums(Primitive):
    """Returns each channel's sum of `grad`, and of `grad * (x - center)`.

    Both are plain sums, so those of a batch's shards add up. For the first alone, pass `grad` as
    `x` too, and memory is read once.
    """

    schema = "_channel_sums(Tensor x, Tensor grad, Tensor center, int[] axes) -> (Tensor, Tensor)"
    fake = staticmethod(fake_vectors)
    portable = staticmethod(_portable.sums)

    @staticmethod
    def save(
        out: tuple[Tensor, ...], x: Tensor, grad: Tensor, center: Tensor, axes: Axes
    ) -> tuple[Any, ...]:
        return out[0], x, grad, center, None, axes

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], *grads: Tensor | None) -> Grads:
        return ScaleAndSums.vjp(saved, needs_grad, *grads, None)

    @staticmethod
    def jvp(saved: list[Any], *tangents: Tensor | None) -> tuple[Tensor, Tensor]:
        total, x, grad, center, _, axes = saved
        d_x, d_grad, d_center = tangents[:3]
        if d_grad is None:
            d_total, d_dot = torch.zeros_like(total), torch.zeros_like(total)
        else:
            d_total, d_dot = Sums.op(x, d_grad, center, axes)
        if d_x is not None:
            d_dot = d_dot + Sums.op(d_x, grad, or_zeros(d_center, center), axes)[1]
        elif d_center is not None:
            d_dot = d_dot - d_center * total
        return d_total, d_dot

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, Any]:
        return as_more_channels(Sums.op, *args)


class ScaleAndSums(Primitive):
    """Returns what `Sums` does, and `grad * scale` from the same pass: the vjp of a line."""

    schema = (
        "_channel_scale_and_sums(Tensor x, Tensor grad, Tensor center, Tensor scale, int[] axes) "
        "-> (Tensor, Tensor, Tensor)"
    )
    portable = staticmethod(_portable.scale_and_sums)

    @staticmethod
    def fake(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
        return *fake_vectors(*args), fake_array(*args)

    @staticmethod
    def save(out: tuple[Tensor, ...], *args: Any) -> tuple[Any, ...]:
        return out[0], *args

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], *grads: Tensor | None) -> Grads:
        total, x, grad, center, scale, axes = saved
        of_total, of_dot, of_scaled = grads
        zeros = torch.zeros_like(center)
        by_x = by_grad = by_center = by_scale = None
        if needs_grad[1]:
            weight = None if of_scaled is None else scale
            slope, offset = or_zeros(of_dot, center), or_zeros(of_total, center)
            by_grad = Affine.op(x, center, slope, offset, of_scaled, weight, axes)
        if of_dot is not None:
            by_x = (
                Affine.op(grad, zeros, of_dot, zeros, None, None, axes) if needs_grad[0] else None
            )
            by_center = -of_dot * total
        if of_scaled is not None and needs_grad[3]:
            by_scale = Sums.op(grad, of_scaled, zeros, axes)[1]
        return by_x, by_grad, by_center, by_scale

    @staticmethod
    def jvp(saved: list[Any], *tangents: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        _total, _x, grad, _center, scale, axes = saved
        zeros = torch.zeros_like(scale)
        d_scaled = line_tangent(grad, zeros, scale, tangents[1], None, tangents[3], None, axes)
        return *Sums.jvp(saved, *tangents), d_scaled

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, Any]:
        return as_more_channels(ScaleAndSums.op, *args)


def line_tangent(
    x: Tensor,
    center: Tensor,
    scale: Tensor,
    d_x: Tensor | None,
    d_center: Tensor | None,
    d_scale: Tensor | None,
    d_offset: Tensor | None,
    axes: Axes,
) -> Tensor:
    """The tangent of `(x - center) * scale + offset`, in one pass."""
    d_offset = or_zeros(d_offset, scale)
    if d_scale is None and d_x is not None:  # x plays no part, even if it is not finite
        return Affine.op(d_x, or_zeros(d_center, scale), scale, d_offset, None, None, axes)
    if d_center is not None:
        d_offset = d_offset - d_center * scale
    weight = None if d_x is None else scale
    return Affine.op(x, center, or_zeros(d_scale, scale), d_offset, d_x, weight, axes)

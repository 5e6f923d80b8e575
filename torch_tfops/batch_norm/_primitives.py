"""A per-channel affine map and per-channel sums, which are each other's derivatives; and moments.

Every other rule of the family is written in these. `_channels.py` explains the arguments.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_one_device
from torch_tfops._core.dtypes import widened
from torch_tfops._core.primitive import Grads, Linear, Needs, Primitive, Transpose
from torch_tfops._core.rules import all_batch_first, or_zeros
from torch_tfops._dtensor.detection import is_dtensor
from torch_tfops._dtensor.rules import Layout, Names, Shards, replicated
from torch_tfops._torch.tracing import has_dual_level, is_compiling
from torch_tfops.batch_norm import _portable
from torch_tfops.batch_norm._channels import (
    Axes,
    new_vector,
    other_axes,
    per_channel,
    spread,
    spread_over,
    total,
)

_THREADED_SUM = 2**15  # elements, from which torch uses its threads


class OverChannels(Primitive, is_base=True):
    """Derives the fake, vmap and sharding rules from `letters`.

    Those have a letter for each tensor among the arguments, and among the results: `a` for an
    array, `v` for a vector and `m` for a mask.
    """

    letters: ClassVar[tuple[str, str]]
    attempt_dtypes = dtypes.FLOATS
    axes: Axes

    @classmethod
    def fake(cls, x: Tensor, *others: Any, axes: Axes) -> Any:
        check_one_device(x, *others)
        _, kinds = cls.letters
        outs = [torch.empty_like(x) if kind == "a" else new_vector(x, axes) for kind in kinds]
        return tuple(outs) if len(outs) > 1 else outs[0]

    @classmethod
    def vmap(cls, info: Any, dims: Any, *args: Any) -> tuple[Any, int]:
        """The batch becomes the first of the channel axes."""
        *operands, axes = all_batch_first(args, dims, info.batch_size)
        return cls.op(*operands, [0, *(axis + 1 for axis in axes)]), 0

    @classmethod
    def sharding(cls, x: Tensor, *, axes: Axes, mask: Tensor | None = None) -> Layout:
        """Any axis can be cut. Only vectors cross between ranks, and none if only channels are."""
        names: dict[str, Names] = {"a": range(x.ndim), "v": axes}
        if mask is not None:
            sizes = enumerate(mask.shape)
            names["m"] = [axis if size == x.shape[axis] else None for axis, size in sizes]
        inputs, outputs = ([names[kind] for kind in kinds] for kinds in cls.letters)
        return Layout(inputs, outputs, other_axes(x, axes), keeps_format=True)


class Affine(OverChannels):
    """Returns `(x - center) * scale + offset`, plus `other * weight` if those are given."""

    schema = (
        "_channel_affine(Tensor x, Tensor center, Tensor scale, Tensor offset, Tensor? other, "
        "Tensor? weight, int[] axes) -> Tensor"
    )
    letters = "avvvav", "a"
    portable = staticmethod(_portable.affine)
    x: Tensor
    center: Tensor
    scale: Tensor
    other: Any
    weight: Any

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        by_offset, by_scale, by_x = ScaleAndSums.op(
            self.x, grad, self.center, self.scale, self.axes
        )
        grads = by_x, -by_offset * self.scale, by_scale, by_offset
        if not (needs.other or needs.weight):
            return grads
        zeros = torch.zeros_like(self.weight)
        _, by_weight, by_other = ScaleAndSums.op(self.other, grad, zeros, self.weight, self.axes)
        return *grads, by_other, by_weight

    def jvp(self, *tangents: Tensor | None) -> Tensor:
        d_x, d_center, d_scale, d_offset, d_other, d_weight, *_ = tangents
        affine = self.x, self.center, self.scale
        out = affine_tangent(*affine, d_x, d_center, d_scale, d_offset, self.axes)
        if d_other is None and d_weight is None:
            return out
        affine = self.other, torch.zeros_like(self.weight), self.weight
        return out + affine_tangent(*affine, d_other, None, d_weight, None, self.axes)


class Sums(OverChannels):
    """Returns each channel's sum of `grad`, and of `grad * (x - center)`.

    For the first alone, pass `grad` as `x` too, and memory is read once.
    """

    schema = (
        "_channel_sums(Tensor x, Tensor grad, Tensor center, int[] axes) "
        "-> (Tensor total, Tensor dot)"
    )
    letters = "aav", "vv"
    portable: ClassVar[Any] = staticmethod(_portable.sums)
    x: Tensor
    grad: Tensor
    center: Tensor
    total: Tensor

    def vjp(self, needs: Needs, *grads: Tensor | None) -> Grads:
        of_total, of_dot = grads
        return self._gradients(needs, of_total, of_dot, None, None)

    def jvp(self, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        d_x, d_grad, d_center, *_ = tangents
        if d_grad is None:
            d_total, d_dot = torch.zeros_like(self.total), torch.zeros_like(self.total)
        else:
            d_total, d_dot = Sums.op(self.x, d_grad, self.center, self.axes)
        if d_x is not None:
            d_dot = d_dot + Sums.op(d_x, self.grad, or_zeros(d_center, self.center), self.axes)[1]
        elif d_center is not None:
            d_dot = d_dot - d_center * self.total
        return d_total, d_dot

    @classmethod
    def combine(cls, shards: Shards, *args: Any) -> tuple[Tensor, ...]:
        first, second, *rest = cls.op(*args)
        return *(x.clone() for x in shards.all_reduce(torch.stack([first, second]), "sum")), *rest

    def _gradients(self, needs: Needs, of_total: Any, of_dot: Any, *added: Tensor | None) -> Grads:
        """`added` is an array and a vector, whose product joins the gradient of `grad`."""
        center, by_x, by_grad = self.center, None, None
        if needs.grad:
            slope, offset = or_zeros(of_dot, center), or_zeros(of_total, center)
            by_grad = Affine.op(self.x, center, slope, offset, *added, self.axes)
        if of_dot is not None and needs.x:
            zeros = torch.zeros_like(center)
            by_x = Affine.op(self.grad, zeros, of_dot, zeros, None, None, self.axes)
        return by_x, by_grad, None if of_dot is None else -of_dot * self.total


class ScaleAndSums(Sums):
    """Returns what `Sums` does, and `grad * scale` from the same pass: the vjp of `Affine`."""

    schema = (
        "_channel_scale_and_sums(Tensor x, Tensor grad, Tensor center, Tensor scale, int[] axes) "
        "-> (Tensor total, Tensor dot, Tensor scaled)"
    )
    letters = "aavv", "vva"
    portable = staticmethod(_portable.scale_and_sums)
    scale: Tensor

    def vjp(self, needs: Needs, *grads: Tensor | None) -> Grads:
        of_total, of_dot, of_scaled = grads
        weight = None if of_scaled is None else self.scale
        found = self._gradients(needs, of_total, of_dot, of_scaled, weight)
        if of_scaled is None or not needs.scale:
            return found
        return *found, Sums.op(self.grad, of_scaled, torch.zeros_like(self.scale), self.axes)[1]

    def jvp(self, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        _, d_grad, _, d_scale, _ = tangents
        affine = self.grad, torch.zeros_like(self.scale), self.scale
        d_scaled = affine_tangent(*affine, d_grad, None, d_scale, None, self.axes)
        return *super().jvp(*tangents), d_scaled


class Moments(OverChannels):
    """Returns each channel's mean and biased variance, which are NaN if it is empty."""

    schema = "_channel_moments(Tensor x, int[] axes) -> (Tensor mean, Tensor variance)"
    letters = "a", "vv"
    portable = staticmethod(_portable.moments)
    x: Tensor
    mean: Tensor

    def vjp(self, needs: Needs, of_mean: Tensor | None, of_variance: Tensor | None) -> Grads:
        x, axes, count = self.x, self.axes, per_channel(self.x, self.axes)
        offset = or_zeros(of_mean, self.mean) / count
        if of_variance is None:  # x plays no part, even if it is not finite
            return (spread(offset, x, axes).to(x.dtype).expand_as(x),)
        return (Affine.op(x, self.mean, 2 * of_variance / count, offset, None, None, axes),)

    def jvp(self, d_x: Tensor) -> tuple[Tensor, Tensor]:
        return moment_tangents(self.x, d_x, self.mean, per_channel(self.x, self.axes), self.axes)

    @staticmethod
    def combine(shards: Shards, x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
        moments: tuple[Tensor, Tensor] = Moments.op(x, axes)
        if whole_count(shards, x, axes) == 0:
            return moments
        return merged_moments(
            shards.stack, *moments, x.new_full((), per_channel(x, axes), dtype=torch.int64)
        )


class Total(OverChannels):
    """Returns each channel's sum, with a gradient that no value of x can make NaN."""

    schema = "_channel_total(Tensor x, int[] axes) -> Tensor"
    letters = "a", "v"
    decomposes = True
    x_shape: Sequence[int]
    x_dtype: torch.dtype

    @staticmethod
    def portable(x: Tensor, axes: Axes) -> Tensor:
        return total(widened(x), axes)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        return (spread_over(grad.to(self.x_dtype), self.x_shape, self.axes).expand(self.x_shape),)

    def jvp(self, d_x: Tensor) -> Tensor:
        return Total.op(d_x, self.axes)

    @staticmethod
    def combine(shards: Shards, *args: Any) -> Tensor:
        return shards.all_reduce(Total.op(*args), "sum")


class Repeat(Linear):
    """Returns a copy of `vector`, expanded to `shape`."""

    schema = "_channel_repeat(Tensor vector, SymInt[] shape, int[] axes) -> Tensor"
    transpose = Transpose("_channel_total", (..., "axes"))
    has_native_kernels = reads_on_host = False
    decomposes = True
    sharding = staticmethod(replicated)

    @staticmethod
    def portable(vector: Tensor, shape: list[int], axes: Axes) -> Tensor:
        return spread_over(vector, shape, axes).clone().expand(shape).detach()

    fake = portable

    @staticmethod
    def lowered(vector: Tensor, shape: list[int], axes: Axes) -> Tensor:
        return spread_over(vector, shape, axes).clone().expand(shape)

    @staticmethod
    def vmap(info: Any, dims: Any, vector: Tensor, shape: list[int], axes: Axes) -> Any:
        more_axes = [0, *(axis + 1 for axis in axes)]
        return Repeat.op(vector.movedim(dims.vector, 0), [info.batch_size, *shape], more_axes), 0


def ready_to_broadcast(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Expands `tensor` already if torch would sum its gradient in an order that threads change."""
    if not (tensor.requires_grad and tensor.is_cpu) or is_dtensor(tensor) or is_compiling():
        return tensor
    if has_dual_level():  # torch cannot give a tangent to a result whose elements overlap
        return tensor
    count = math.prod(shape)
    if type(count) is not int or count < _THREADED_SUM or tensor.numel() == count:
        return tensor
    if tensor.is_complex():
        parts = torch.view_as_real(tensor.resolve_conj())
        return torch.view_as_complex(ready_to_broadcast(parts, [*shape, 2]))
    sizes = enumerate(tensor.shape, len(shape) - tensor.ndim)
    axes = [axis for axis, size in sizes if size != 1]
    return Repeat.op(tensor.squeeze(), list(shape), axes)


def affine_tangent(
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


def moment_tangents(
    x: Tensor, d_x: Tensor, mean: Tensor, count: int | Tensor, axes: Axes
) -> tuple[Tensor, Tensor]:
    d_total, dot = Sums.op(x, d_x, mean, axes)
    return d_total / count, 2 * dot / count


def merged_moments(
    stack: Callable[[Tensor], Tensor], mean: Tensor, variance: Tensor, count: Tensor
) -> tuple[Tensor, Tensor]:
    """The moments of all parts from those of each. It adds no squares, so nothing cancels."""
    local = torch.stack([mean, variance, count.to(mean.dtype).expand_as(mean)])
    means, variances, counts = stack(torch.where(count > 0, local, 0)).unbind(1)
    weights = counts / counts.sum(0).clamp(min=1)
    rough = (weights * means).sum(0)
    distances = torch.where(counts > 0, means - rough, 0)
    shift = (weights * distances).sum(0).nan_to_num(0, 0, 0)  # a distance may overflow
    return rough + shift, (weights * (variances + (distances - shift).square())).sum(0)


def whole_count(shards: Shards, x: Tensor, axes: Axes) -> int:
    return math.prod(shards.sizes.get(axis, x.shape[axis]) for axis in other_axes(x, axes))

"""Training with a mask, which picks the elements that count towards the statistics."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.registry import Primitive
from torch_tfops.batch_norm._channels import (
    Axes,
    as_more_channels,
    kept_per_channel,
    new_vector,
    spread,
)
from torch_tfops.batch_norm._primitives import NormalizeBatch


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
    fake = staticmethod(NormalizeBatch.fake)
    vjp = staticmethod(NormalizeBatch.vjp)
    jvp = staticmethod(NormalizeBatch.jvp)

    @staticmethod
    def portable(x: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        scale, offset, mask, epsilon, axes = args
        mean, variance = _moments(x, mask, axes)
        out = torch.ops.tfops._channel_normalize(x, mean, variance, scale, offset, epsilon, axes)
        return out, mean, variance

    @staticmethod
    def save(out: tuple[Tensor, ...], *args: Any) -> tuple[Any, ...]:
        x, scale, _offset, mask, epsilon, axes = args
        return x, out[1], out[2], scale, mask, epsilon, axes

    @staticmethod
    def vmap(*args: Any) -> tuple[Any, Any]:
        return as_more_channels(NormalizeMasked.op, *args)


def _moments(x: Tensor, mask: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    if mask.ndim != x.ndim or not all(
        size == x.shape[axis] or (size == 1 and axis in axes)
        for axis, size in enumerate(mask.shape)
    ):
        raise ValueError(f"mask must fit x's shape, {list(x.shape)}, got {list(mask.shape)}")
    zeros, count = new_vector(x, axes).zero_(), kept_per_channel(mask, axes)

    def kept_averages(values: Tensor) -> list[Tensor]:
        """Of the values, and of their squares."""
        kept = torch.where(mask, values, 0)
        # `Sums.op` would look for tangents, which cannot be done from inside a kernel.
        return [total / count for total in torch.ops.tfops._channel_sums(kept, kept, zeros, axes)]

    rough = kept_averages(x)[0].nan_to_num(0, 0, 0)
    shift, square = kept_averages(x - spread(rough, x, axes))
    return rough + shift, (square - shift.square()).clamp(min=0)

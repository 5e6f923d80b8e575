"""The native primitives in torch's own ops, for devices that have no kernel."""

import torch
from torch import Tensor

from torch_tfops._core.dtypes import widened
from torch_tfops._core.traceable import is_empty
from torch_tfops._torch.lowering import is_lowering
from torch_tfops.batch_norm._channels import Axes, per_channel, spread, total


def moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    x, count = widened(x), per_channel(x, axes)
    # In this unit, a power of two, a channel's magnitudes add up to 2**60 at most, so their squares
    # do not overflow either.
    magnitude = total(x.detach().abs() * 2.0**-64, axes).nan_to_num(0, 0).clamp(min=2.0**-4)
    unit = (magnitude.log2().ceil() + 4).exp2()
    x = x / spread(unit, x, axes)
    rough = (total(x.detach(), axes) / count).nan_to_num(0, 0, 0)
    distance = x - spread(rough, x, axes)
    shift = total(distance, axes) / count
    variance = at_least_zero(total(distance.square(), axes) / count - shift.square())
    return (rough + shift) * unit, variance * unit * unit


def at_least_zero(variance: Tensor) -> Tensor:
    """It is negative only by rounding, which must not stop a lowered program's gradient."""
    return variance - variance.detach().clamp(max=0)


def sums(x: Tensor, grad: Tensor, center: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    grad = widened(grad)
    return total(grad, axes), total(grad * (widened(x) - spread(center, x, axes)), axes)


def scale_and_sums(
    x: Tensor, grad: Tensor, center: Tensor, scale: Tensor, axes: Axes
) -> tuple[Tensor, Tensor, Tensor]:
    scaled = torch.empty_like(x).copy_(widened(grad) * spread(scale, x, axes))
    return *sums(x, grad, center, axes), scaled


def affine(
    x: Tensor,
    center: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    other: Tensor | None,
    weight: Tensor | None,
    axes: Axes,
) -> Tensor:
    out = (widened(x) - spread(center, x, axes)) * spread(scale, x, axes)
    if offset is not None:
        out += spread(offset, x, axes)
    if other is not None and weight is not None:
        out += widened(other) * spread(weight, x, axes)
    return torch.empty_like(x).copy_(out)


def normalize(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    epsilon: float,
    axes: Axes,
) -> Tensor:
    inverse = (variance + epsilon).rsqrt()
    slope = inverse if scale is None else inverse * scale
    if not (is_lowering() and len(axes) == 1 and x.ndim > 1 and epsilon > 0) or is_empty(x):
        return affine(x, mean, slope, offset, None, None, axes)
    # Torch's op, which ONNX has too, would let a large mean cancel, and has no gradient in the
    # variance. So it is given neither. ONNX Runtime folds this sum and it into a convolution.
    centred = (widened(x) + spread(-mean, x, axes)).movedim(axes[0], 1)
    statistics = torch.zeros_like(slope), torch.ones_like(slope)
    out = torch.batch_norm(centred, slope, offset, *statistics, False, 0.0, 0.0, False)
    return torch.empty_like(x).copy_(out.movedim(1, axes[0]))


def normalize_batch(
    x: Tensor, scale: Tensor | None, offset: Tensor | None, epsilon: float, axes: Axes
) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = moments(x, axes)
    return normalize(x, mean, variance, scale, offset, epsilon, axes), mean, variance


def normalize_batch_grad(
    x: Tensor,
    grad: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    epsilon: float,
    axes: Axes,
) -> tuple[Tensor, Tensor, Tensor]:
    by_offset, dot = sums(x, grad, mean, axes)
    if is_empty(x):
        return torch.empty_like(x), dot, by_offset
    inverse = (variance + epsilon).rsqrt()
    slope = inverse if scale is None else inverse * scale
    by_scale, share = inverse * dot, slope / -per_channel(x, axes)
    by_x = affine(x, mean, share * inverse * by_scale, share * by_offset, grad, slope, axes)
    return by_x, by_scale, by_offset


def running(
    mean: Tensor,
    variance: Tensor,
    old_mean: Tensor | None,
    old_variance: Tensor | None,
    factor: float,
    count: int,
) -> tuple[Tensor, Tensor]:
    def moved(old: Tensor | None, new: Tensor) -> Tensor:
        return (new.clone() if old is None else (1 - factor) * old + factor * new).contiguous()

    unbiased = variance * (count / torch.sym_max(count - 1, 1))
    return moved(old_mean, mean), moved(old_variance, unbiased)

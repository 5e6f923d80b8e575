"""The moments of a batch that lies in local tensors on several processes."""

from typing import Any

import torch
from torch import Tensor, distributed

from torch_tfops._core.dtypes import widened
from torch_tfops.batch_norm import _ops
from torch_tfops.batch_norm._channels import other_axes
from torch_tfops.batch_norm._primitives import merged_moments


def has_other_ranks(group: Any) -> bool:
    is_started = distributed.is_available() and distributed.is_initialized()
    return is_started and distributed.get_world_size(group) > 1


def moments_of_all_ranks(
    x: Tensor, mask: Tensor | None, axis: int, count: Tensor, group: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, variance and count of each channel, given this rank's `count`.

    Gradients reach the `x` of every rank.
    """
    if mask is None:
        mean, variance = _ops.MOMENTS(widened(x), other_axes(x, [axis]))
    else:
        _, mean, variance = _ops.LAYER_TRAINING(x, None, None, mask, 1.0, [axis])

    def stack(own: Tensor) -> Tensor:
        nonlocal count
        ranks = torch.arange(distributed.get_world_size(group), device=own.device)
        is_own = (ranks == distributed.get_rank(group))[:, None, None]
        parts = _AllReduce.apply(torch.where(is_own, own, 0), group)
        count = parts[:, 2].detach().sum(0)  # which spares a second collective
        return parts

    mean, variance = merged_moments(stack, mean, variance, count)
    return mean, variance, count


class _AllReduce(torch.autograd.Function):
    """It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, summed = group, tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(summed, group=group)
        return summed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.group), None

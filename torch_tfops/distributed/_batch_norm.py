"""Batch norm can be cut along any axis. Only vectors cross between ranks, and none if only the
channels are cut. Each axis is named by its number.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tfops.batch_norm._bilinear import Affine, ScaleAndSums, Sums
from torch_tfops.batch_norm._channels import Axes, other_axes, per_channel, total
from torch_tfops.batch_norm._masked import NormalizeMasked, masked_moments
from torch_tfops.batch_norm._primitives import Moments, Normalize, Total
from torch_tfops.batch_norm._training import (
    NormalizeBatch,
    NormalizeBatchGrad,
    Triple,
    slopes_even_if_empty,
)
from torch_tfops.distributed._shards import Layout, Names, Rule, Shards


def _rule(arguments: str, results: str, combine: Any = None) -> Rule:
    """Each tensor has a letter: `a` for an array, `v` for a vector and `m` for a mask."""

    def layout(x: Tensor, *args: Any) -> Layout:
        axes = args[-1]
        names: dict[str, Names] = {"a": range(x.ndim), "v": axes}
        if "m" in arguments:
            sizes = enumerate(args[arguments.index("m") - 1].shape)
            names["m"] = [axis if size == x.shape[axis] else None for axis, size in sizes]
        inputs, outputs = ([names[kind] for kind in kinds] for kinds in (arguments, results))
        return Layout(inputs, outputs, other_axes(x, axes), keeps_format=True)

    return Rule(layout, combine)


def _merged(shards: Shards, mean: Tensor, variance: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """The moments of all parts from those of each. It adds no squares, so nothing cancels."""
    local = torch.stack([mean, variance, count.to(mean.dtype).expand_as(mean)])
    means, variances, counts = shards.stack(torch.where(count > 0, local, 0)).unbind(1)
    weights = counts / counts.sum(0).clamp(min=1)
    rough = (weights * means).sum(0).nan_to_num(0, 0, 0)
    distances = torch.where(counts > 0, means - rough, 0)
    shift = (weights * distances).sum(0)
    return rough + shift, (weights * (variances + (distances - shift).square())).sum(0)


def _whole_count(shards: Shards, x: Tensor, axes: Axes) -> int:
    return math.prod(shards.sizes.get(axis, x.shape[axis]) for axis in other_axes(x, axes))


def _moments(shards: Shards, x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    moments: tuple[Tensor, Tensor] = Moments.op(x, axes)
    if _whole_count(shards, x, axes) == 0:
        return moments
    return _merged(shards, *moments, x.new_full((), per_channel(x, axes), dtype=torch.int64))


def _added(shards: Shards, first: Tensor, second: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    return *(x.clone() for x in shards.all_reduce(torch.stack([first, second]), "sum")), *rest


def _normalize_batch(shards: Shards, x: Tensor, *args: Any) -> Triple:
    mean, variance = _moments(shards, x, args[-1])
    return Normalize.op(x, mean, variance, *args), mean, variance


def _normalize_masked(shards: Shards, x: Tensor, *args: Any) -> Triple:
    scale, offset, mask, epsilon, axes = args
    mean, variance = _merged(shards, *masked_moments(x, mask, axes), total(mask, axes))
    return Normalize.op(x, mean, variance, scale, offset, epsilon, axes), mean, variance


def _normalize_batch_grad(shards: Shards, x: Tensor, grad: Tensor, *args: Any) -> Triple:
    mean, variance, scale, epsilon, axes = args
    by_offset, dot = _added(shards, *Sums.op(x, grad, mean, axes))
    inverse, slope = slopes_even_if_empty(variance, scale, epsilon)
    by_scale, share = inverse * dot, slope / -torch.sym_max(_whole_count(shards, x, axes), 1)
    by_x = Affine.op(x, mean, share * inverse * by_scale, share * by_offset, grad, slope, axes)
    return by_x, by_scale, by_offset


RULES = {
    Affine: _rule("avvvav", "a"),
    Normalize: _rule("avvvv", "a"),
    Sums: _rule("aav", "vv", lambda shards, *args: _added(shards, *Sums.op(*args))),
    ScaleAndSums: _rule(
        "aavv", "vva", lambda shards, *args: _added(shards, *ScaleAndSums.op(*args))
    ),
    Total: _rule("a", "v", lambda shards, *args: shards.all_reduce(Total.op(*args), "sum")),
    Moments: _rule("a", "vv", _moments),
    NormalizeBatch: _rule("avv", "avv", _normalize_batch),
    NormalizeMasked: _rule("avvm", "avv", _normalize_masked),
    NormalizeBatchGrad: _rule("aavvv", "avv", _normalize_batch_grad),
}

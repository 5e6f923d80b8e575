"""Under Inductor, the affine map that normalises is fused with an add or a relu that follows it.

The sums stay with our kernels, since the order of Inductor's depends on the number of threads.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.dtypes import widened
from torch_tfops._torch.rewriting import Replacement, are_equal, is_call, rewrites, value
from torch_tfops.batch_norm._channels import Axes, spread
from torch_tfops.batch_norm._normalizing_primitives import Normalize, NormalizeBatch
from torch_tfops.batch_norm._primitives import Moments

_aten = torch.ops.aten
_SHORTEST_RUN = 32
_FOLLOWERS = _aten.add.Tensor, _aten.relu.default, _aten.clamp_min.default  # as in relu6


@rewrites(Normalize.overload, NormalizeBatch.overload)
def _affine_and_followers(node: Any) -> Replacement | None:
    is_batch = isinstance(value(node), (tuple, list))
    results = [x for x in node.users if x.args[1] == 0] if is_batch else [node]
    is_followed = any(is_call(x, *_FOLLOWERS) for result in results for x in result.users)
    if not is_followed or _has_short_runs(value(node.args[0]), node.args[-1]):
        return None
    return Replacement(_batch_affine if is_batch else _affine, node.args)


def _has_short_runs(x: Tensor, axes: Axes) -> bool:
    """Inductor's inner loop is one pixel's channels, or one plane. Ours joins short ones."""
    runs = (x.shape[axis] if are_equal([x.stride(axis)], [1]) else x.stride(axis) for axis in axes)
    return x.is_cpu and any(type(run) is int and run < _SHORTEST_RUN for run in runs)


def _batch_affine(x: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = Moments.op(x, args[-1])
    return _affine(x, mean, variance, *args), mean, variance


def _affine(
    x: Tensor, mean: Tensor, variance: Tensor, scale: Any, offset: Any, epsilon: float, axes: Axes
) -> Tensor:
    """The kernel's own steps, for its own bits."""
    slope = 1 / (variance + epsilon).sqrt()
    slope = slope if scale is None else scale * slope
    if x.is_cpu:  # Inductor stores this view's base, and then takes no root for each element of x
        slope = slope.as_strided(slope.shape, slope.stride())
    out = (widened(x) - spread(mean, x, axes)) * spread(slope, x, axes)
    return (out + (0 if offset is None else spread(offset, x, axes))).to(x.dtype)

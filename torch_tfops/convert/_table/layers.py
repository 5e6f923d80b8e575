"""Dropout and batch norm in training, as `_passes/layers.py` finds them."""

import math

from torch import Tensor

from torch_tfops.convert._recording import functional, helper, torch
from torch_tfops.convert._table.normalization import normalize_batch
from torch_tfops.convert._table.registry import op
from torch_tfops.convert._table.state import assign

DRAWING = "_Dropout", "_DropoutDraw", "_DropoutOfShape"  # these are never folded


@op("_Dropout")
def dropout(x: Tensor, *, rate: float) -> Tensor:
    return functional.dropout(x, rate)


@op("_DropoutOfShape")
@helper
def broadcast_dropout(x: Tensor, mask_shape: list[int], *, rate: float) -> Tensor:
    """One mask of that shape broadcasts over `x`, so whole channels or examples are dropped."""
    is_kept = torch.rand(mask_shape, dtype=x.dtype, device=x.device) >= rate
    return torch.where(is_kept, x / (1 - rate), 0.0)


@op("_DropoutDraw")
def dropout_draw(x: Tensor, *, rate: float) -> Tensor:
    """Uniform numbers with which TensorFlow would drop just what `dropout` does."""
    return (functional.dropout(torch.ones_like(x), rate) != 0).to(x.dtype) * ((1 + rate) / 2)


@op("_BatchNormTraining")
@helper
def batch_norm_training(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    moving_mean: Tensor,
    moving_variance: Tensor,
    *,
    axis: int,
    momentum: float,
    epsilon: float,
    unbiased_variance: bool,
) -> Tensor:
    """Normalises by the batch's statistics, and moves the stored ones towards those."""
    x = x.movedim(axis, -1)
    scale, offset = (y.reshape(-1).expand(x.shape[-1]) for y in (scale, offset))
    mean, variance, y = normalize_batch(x, scale, offset, epsilon)
    if unbiased_variance:
        count = math.prod(x.shape[:-1])
        variance = variance * count / max(count - 1, 1)
    for moving, new in (moving_mean, mean), (moving_variance, variance):
        assign(moving, moving * momentum + new.reshape(moving.shape) * (1 - momentum))
    return y.movedim(-1, axis)

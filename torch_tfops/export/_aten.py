"""Other forms of the few ATen ops that would keep a lowered program from a gradient or from ONNX.

Converted models use those that ONNX export lacks, for sparse tensors and for TensorFlow's ties.
"""

from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """What an assignment in place turns into. Torch's own op has no derivative."""
    values = source.to(target.device, target.dtype).expand(target.shape)
    order = list(target.dim_order())
    if order == sorted(order):
        return values.clone(memory_format=torch.contiguous_format)
    stored = values.permute(order).clone(memory_format=torch.contiguous_format)
    return stored.permute([order.index(dim) for dim in range(target.ndim)])


def _prod(x: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    return x.flatten().prod(0, dtype=dtype)


def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """For strides from a shape. Floats would round differently, and so stay as they are."""
    if x.dtype != torch.int64 or dtype or x.ndim != 1 or type(length := x.shape[0]) is not int:
        return NotImplemented
    x = x.clone()
    for step in (2**level for level in range(max(length - 1, 0).bit_length())):
        x = torch.cat([x[:step], x[step:] * x[:-step]])
    return x


def _sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """Sorts again, by keys that all differ: the number of each run of ties, then the position."""
    values, order = x.sort(dim, descending)
    if not stable or x.ndim == 0:
        return values, order
    length = x.shape[dim]
    before = values.index_select(dim, (torch.arange(length, device=x.device) - 1).clamp(min=0))
    starts = values != before
    if x.is_floating_point():
        starts = starts & ~(values.isnan() & before.isnan())
    order = order.gather(dim, (starts.long().cumsum(dim) * length + order).sort(dim).indices)
    return x.gather(dim, order), order


FORMS = {
    _aten.copy.default: _copy,
    _aten.prod.default: _prod,
    _aten.cumprod.default: _cumprod,
    _aten.sort.stable: _sort,
    _aten.argsort.stable: lambda x, **options: _sort(x, **options)[1],
}

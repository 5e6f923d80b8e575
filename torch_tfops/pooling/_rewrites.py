"""Under Inductor, a bias and a relu before a max pool get their gradients at the pooled size.

Forward stays as it is. Adding the bias after the max could round a near tie the other way.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch.rewriting import Replacement, is_call, rewrites, value
from torch_tfops.pooling._axes import NO_TAP, unpack
from torch_tfops.pooling._primitives import MaxWithTaps, Scatter

_aten = torch.ops.aten


@rewrites(_aten.where.self)
def _gradient_of_relu(node: Any) -> Replacement | None:
    """Only chosen elements have a gradient, and each of them equals its window's max."""
    mask, zero, passed = node.args
    scatter, order = _unpermuted(passed)
    if not (
        is_call(scatter, Scatter.overload) and is_call(mask, _aten.le.Scalar) and mask.args[1] == 0
    ):
        return None
    if not (is_call(zero, _aten.full.default, _aten.scalar_tensor.default) and zero.args[-1] == 0):
        return None
    grad, taps, *windows = scatter.args
    pool: Any = taps.args[0] if is_call(taps, operator.getitem) else None
    if not is_call(pool, MaxWithTaps.overload) or [*pool.args[1:3]] != windows:
        return None
    input, pooled_order = _unpermuted(pool.args[0])
    if input is not mask.args[0] or [pooled_order[dim] for dim in order] != sorted(order):
        return None

    def masked(grad: Tensor, largest: Tensor, taps: Tensor, *windows: Any) -> Tensor:
        return Scatter.op(torch.where(largest <= 0, 0, grad), taps, *windows).permute(order)

    for largest in pool.users:
        if largest.args[1] == 0:
            return Replacement(masked, (grad, largest, taps, *windows))
    return None


@rewrites(_aten.sum.dim_IntList)
def _gradient_of_bias(node: Any) -> Replacement | None:
    """A sum over whole planes does not depend on where in them the terms were put."""
    scatter, order = _unpermuted(node.args[0])
    if not is_call(scatter, Scatter.overload) or not node.args[1]:
        return None
    grad, taps, axes, inner_dims = scatter.args
    end = len(order) - inner_dims
    summed = {order[dim] for dim in node.args[1]}
    if value(taps).dtype != torch.uint8 or not summed >= {*range(end - len(unpack(axes)), end)}:
        return None

    def total(grad: Tensor, taps: Tensor) -> Tensor:
        kept = torch.where(taps == NO_TAP, 0, grad).permute(order)
        return _aten.sum.dim_IntList(kept, *node.args[1:], **node.kwargs)

    return Replacement(total, (grad, taps))


def _unpermuted(node: Any) -> tuple[Any, list[int]]:
    """Pooling sees a tensor in the order in which it is stored."""
    order = [*range(value(node).ndim)]
    while is_call(node, _aten.permute.default):
        node, order = node.args[0], [node.args[1][dim] % len(order) for dim in order]
    return node, order

"""The primitive of the gradient ops. Its operands have one shape, whatever vmap does to them."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import Grads
from torch_tfops.elementwise import _formulas


class Gradient(Primitive):
    """Returns `grad * slope(point)`, with the strides of `torch.empty_like(point)`."""

    schema = "_elementwise_grad(Tensor point, Tensor grad, str formula, float alpha) -> Tensor"
    decomposes = True
    portable = staticmethod(_formulas.gradient)

    @staticmethod
    def fake(point: Tensor, *args: Any) -> Tensor:
        return torch.empty_like(point)

    @staticmethod
    def save(out: Tensor, point: Tensor, grad: Tensor, formula: str, alpha: float) -> Any:
        return point, None if formula in _formulas.RAMPS else grad, formula, alpha

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], upstream: Tensor) -> Grads:
        point, grad, formula, alpha = saved
        by_point = by_grad = None
        if needs_grad[0]:
            by_point = _curvature(point, grad, upstream.conj(), formula).to(point.dtype)
            by_point = by_point if formula in _formulas.POWERS else by_point.conj()
        if needs_grad[1]:
            by_grad = Gradient.op(point.conj(), upstream, formula, alpha)
        return by_point, by_grad

    @staticmethod
    def jvp(saved: list[Any], d_point: Tensor | None, d_grad: Tensor | None, *_: None) -> Tensor:
        point, grad, formula, alpha = saved
        if d_point is None:
            return Gradient.op(point, d_grad, formula, alpha)
        d_point = d_point.conj() if formula in _formulas.POWERS else d_point
        out = _curvature(point, grad, d_point, formula)
        if d_grad is not None:
            out = out + Gradient.op(point, d_grad, formula, alpha)
        return out.to(point.dtype)

    @staticmethod
    def vmap(info: Any, in_dims: Any, point: Tensor, grad: Tensor, *args: Any) -> Any:
        # The batch stays where it is. The kernels read a repeated operand through its strides.
        point_dim, grad_dim = in_dims[:2]
        if point_dim is None:
            return Gradient.op(point.unsqueeze(grad_dim).expand_as(grad), grad, *args), grad_dim
        if grad_dim is None:
            grad = grad.unsqueeze(point_dim).expand_as(point)
        else:
            grad = grad.movedim(grad_dim, point_dim)
        return Gradient.op(point, grad, *args), point_dim


def _curvature(point: Tensor, grad: Tensor, change: Tensor, formula: str) -> Tensor:
    """`grad * change` times the derivative of the slope, in the dtype of the arithmetic."""
    if formula in _formulas.RAMPS:
        return torch.zeros_like(change)
    point = dtypes.widened(point)
    weight = grad.to(point.dtype) * change

    def sloped(point: Tensor, weight: Tensor, formula: str = formula) -> Tensor:
        return Gradient.op(point, weight, formula, 0.0)

    # A power's mask is never written as `where(weight == 0, 0, ...)`, whose derivative in the
    # weight would be 0 there.
    match formula:
        case "sqrt":
            return -2 * sloped(point, sloped(point, weight))
        case "rsqrt":
            return 1.5 * sloped(point, weight, "reciprocal")
        case "reciprocal":
            counts = (weight != 0) | point.abs().isfinite()
            return -2 * weight * torch.where(counts, point.conj(), 0)
        case "tanh":
            return -2 * weight * point
        case "sigmoid":
            return weight * (1 - 2 * point)
        case "softplus":
            return sloped(-point, sloped(point, weight))
        case "softsign":
            return -2 * point.sign() * sloped(point, weight) / (1 + point.abs())
    return torch.where(point < 0, weight, 0)  # elu and selu

"""The gradient ops' primitive, and two that give torch's functions TensorFlow's derivatives."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.primitive import Grads, Needs, Primitive, Transpose, Transposed
from torch_tfops._core.rules import total
from torch_tfops._dtensor.rules import Layout
from torch_tfops.elementwise import _lowered, _portable
from torch_tfops.elementwise._portable import POWERS, RAMPS


class _Elementwise(Primitive, is_base=True):
    decomposes = True
    reads_on_host = False
    attempt_dtypes = dtypes.FLOATS

    @staticmethod
    def sharding(*args: Any) -> Layout:
        """A dimension is named by its place in the result, unless it is broadcast."""
        shapes = [arg.shape for arg in args if isinstance(arg, Tensor)]
        whole = torch.broadcast_shapes(*shapes)
        names = [
            [
                dim if size == whole[dim] else None
                for dim, size in enumerate(shape, len(whole) - len(shape))
            ]
            for shape in shapes
        ]
        return Layout(names, [range(len(whole))], keeps_format=True)


class Gradient(_Elementwise):
    """Returns `grad * slope(point)`, of one shape, with the strides of `empty_like(point)`."""

    schema = (
        "_elementwise_grad(Tensor point, Tensor grad, str function_name, float alpha) -> Tensor"
    )
    portable = staticmethod(_portable.gradient)
    lowered = staticmethod(_lowered.gradient)
    point: Tensor
    grad: Tensor
    function_name: str
    alpha: float

    @staticmethod
    def fake(point: Tensor) -> Tensor:
        return torch.empty_like(point)

    @staticmethod
    def unused(point: Tensor, grad: Tensor, function_name: str) -> Collection[str]:
        return ("grad",) if function_name in RAMPS else ()

    def vjp(self, needs: Needs, upstream: Tensor) -> Grads:
        point, function_name = self.point, self.function_name
        by_point = by_grad = None
        if needs.point:
            by_point = dtypes.cast(
                _curvature(point, self.grad, _conj(upstream), function_name), point.dtype
            )
            by_point = by_point if function_name in POWERS else _conj(by_point)
        if needs.grad:
            by_grad = Gradient.op(_conj(point), upstream, function_name, self.alpha)
        return by_point, by_grad

    def jvp(self, d_point: Tensor | None, d_grad: Tensor | None) -> Tensor:
        point, function_name = self.point, self.function_name
        if d_point is None:
            return Gradient.op(point, d_grad, function_name, self.alpha)
        out = _curvature(
            point, self.grad, d_point.conj() if function_name in POWERS else d_point, function_name
        )
        if d_grad is not None:
            out = out + Gradient.op(point, d_grad, function_name, self.alpha)
        return out.to(point.dtype)

    @staticmethod
    def vmap(info: Any, dims: Any, point: Tensor, grad: Tensor, *args: Any) -> Any:
        # The batch stays where it is. The kernels read a repeated operand through its strides.
        point_dim, grad_dim = dims.point, dims.grad
        if point_dim is None:
            return Gradient.op(point.unsqueeze(grad_dim).expand_as(grad), grad, *args), grad_dim
        if grad_dim is None:
            grad = grad.unsqueeze(point_dim).expand_as(point)
        else:
            grad = grad.movedim(grad_dim, point_dim)
        return Gradient.op(point, grad, *args), point_dim


class _Unary(_Elementwise, Transposed, is_base=True):
    """Torch's function, whose derivative is the gradient op of the same name."""

    has_native_kernels = False
    fake = portable = staticmethod(_portable.unary)
    lowered = staticmethod(_lowered.unary)
    transpose = Transpose("_elementwise_grad", ("point", ..., "function_name", 0.0))
    point: Tensor
    function_name: str

    def jvp(self, d_x: Tensor) -> Tensor:
        return Gradient.op(_conj(self.point), d_x, self.function_name, 0.0)

    @classmethod
    def vmap(cls, info: Any, dims: Any, x: Tensor, function_name: str) -> Any:
        x_dim, _ = dims
        return cls.op(x, function_name), x_dim


class SlopedAtResult(_Unary):
    schema = "_elementwise(Tensor x, str function_name) -> Tensor point"


class SlopedAtInput(_Unary):
    schema = "_elementwise_at_input(Tensor point, str function_name) -> Tensor"


class Power(_Elementwise):
    """`x ** y`, for operands of one dtype that broadcast."""

    schema = "_elementwise_pow(Tensor x, Tensor y) -> Tensor"
    has_native_kernels = False
    portable = staticmethod(_portable.power)
    lowered = staticmethod(_lowered.power)
    x: Tensor
    y: Tensor

    @staticmethod
    def fake(x: Tensor, y: Tensor) -> Tensor:
        return torch.pow(x, y).to(x.dtype)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        x, y = self.x, self.y
        return tuple(
            (grad * slope(x, y).conj()).sum_to_size(arg.shape).to(arg.dtype) if needed else None
            for arg, slope, needed in zip((x, y), _SLOPES, needs, strict=True)
        )

    def jvp(self, *tangents: Tensor | None) -> Tensor:
        pairs = zip(tangents, _SLOPES, strict=True)
        terms = [d * slope(self.x, self.y) for d, slope in pairs if d is not None]
        return total(terms).to(self.x.dtype)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Tensor) -> Any:
        pairs = list(zip(args, dims, strict=True))
        rank = max(arg.ndim - (dim is not None) for arg, dim in pairs)

        def aligned(arg: Tensor, dim: int | None) -> Tensor:
            # Broadcasting counts from the last dimension, so the ones go after the batch.
            ones = (None,) * (rank + 1 - arg.ndim)
            return arg if dim is None else arg.movedim(dim, 0)[(slice(None), *ones)]

        return Power.op(*(aligned(arg, dim) for arg, dim in pairs)), 0


def _conj(x: Tensor) -> Tensor:
    return x.conj() if x.is_complex() else x  # which is quicker than asking `conj`


def _curvature(point: Tensor, grad: Tensor, change: Tensor, function_name: str) -> Tensor:
    """`grad * change` times the derivative of the slope, in the dtype of the arithmetic."""
    if function_name in RAMPS:
        return torch.zeros_like(change)
    point = dtypes.widened(point)
    weight = dtypes.cast(grad, point.dtype) * change

    def sloped(point: Tensor, weight: Tensor, function_name: str = function_name) -> Tensor:
        return Gradient.op(point, weight, function_name, 0.0)

    # A power's mask is never written as `where(weight == 0, 0, ...)`, whose derivative in the
    # weight would be 0 there.
    match function_name:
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


def _slope_in_base(x: Tensor, y: Tensor) -> Tensor:
    x, y = dtypes.widened(x), dtypes.widened(y)
    # Any base gives 0 ** 0, but only another one gives its derivative in x, which is 0.
    return y * Power.op(torch.where((x == 0) & (y == 1), 1, x), y - 1)


def _slope_in_exponent(x: Tensor, y: Tensor) -> Tensor:
    x, y = dtypes.widened(x), dtypes.widened(y)
    has_log = x != 0 if x.is_complex() else x > 0
    return Power.op(x, y) * torch.where(has_log, x, 1).log()


_SLOPES = _slope_in_base, _slope_in_exponent

"""Functions whose values torch has, but whose derivatives it takes differently at some points."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import Grads
from torch_tfops._core.tracing import values_of
from torch_tfops.elementwise._primitives import Gradient

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "reciprocal": torch.reciprocal,
    "relu": torch.relu,
    "relu6": lambda x: x.clamp(0, 6),
    "selu": torch.selu,
    "softsign": torch.nn.functional.softsign,
}
# Torch multiplies and divides for these, which is ten times as fast, and right at every point.
_SIMPLE_EXPONENTS = (-1, 0, 1, 2, 3)


class Unary(Primitive):
    """Torch's function, whose derivative is the gradient op of the same name."""

    schema = "_elementwise(Tensor x, str formula) -> Tensor"
    has_native_kernels = False
    decomposes = True

    @staticmethod
    def portable(x: Tensor, formula: str) -> Tensor:
        wide = dtypes.widened(x) if formula == "softsign" else x  # it rounds twice
        return dtypes.cast(_FUNCTIONS[formula](wide), x.dtype)

    fake = portable

    @staticmethod
    def save(out: Tensor, x: Tensor, formula: str) -> Any:
        return x if formula in ("softsign", "relu6") else out, formula

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        point, formula = saved
        return (Gradient.op(point, grad, formula, 0.0),)

    @staticmethod
    def jvp(saved: list[Any], d_x: Tensor, _: None) -> Tensor:
        point, formula = saved
        return Gradient.op(point.conj(), d_x, formula, 0.0)

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, formula: str) -> Any:
        return Unary.op(x, formula), in_dims[0]


class Power(Primitive):
    """`x ** y`, for operands of one dtype that broadcast."""

    schema = "_elementwise_pow(Tensor x, Tensor y) -> Tensor"
    has_native_kernels = False
    decomposes = True

    @staticmethod
    def fake(x: Tensor, y: Tensor) -> Tensor:
        return torch.pow(x, y).to(x.dtype)

    @staticmethod
    def portable(x: Tensor, y: Tensor) -> Tensor:
        if y.dtype in dtypes.INTEGERS and y.numel() > 0:
            _check_exponent(y.min())
        exponent = _known(y) if y.ndim == 0 and y.is_floating_point() else None
        if exponent in _SIMPLE_EXPONENTS:
            return dtypes.cast(torch.pow(dtypes.widened(x), exponent), x.dtype)
        return dtypes.cast(torch.pow(x, y), x.dtype)

    @staticmethod
    def save(out: Tensor, x: Tensor, y: Tensor) -> Any:
        return x, y

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        x, y = saved
        return tuple(
            (grad * slope(x, y).conj()).sum_to_size(arg.shape).to(arg.dtype) if needed else None
            for arg, slope, needed in zip(saved, _SLOPES, needs_grad, strict=True)
        )

    @staticmethod
    def jvp(saved: list[Any], *tangents: Tensor | None) -> Tensor:
        x, y = saved
        pairs = zip(tangents, _SLOPES, strict=True)
        first, *rest = (tangent * slope(x, y) for tangent, slope in pairs if tangent is not None)
        return sum(rest, first).to(x.dtype)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Tensor) -> Any:
        pairs = list(zip(args, in_dims, strict=True))
        rank = max(arg.ndim - (dim is not None) for arg, dim in pairs)

        def aligned(arg: Tensor, dim: int | None) -> Tensor:
            # Broadcasting counts from the last dimension, so the ones go after the batch.
            ones = (None,) * (rank + 1 - arg.ndim)
            return arg if dim is None else arg.movedim(dim, 0)[(slice(None), *ones)]

        return Power.op(*(aligned(arg, dim) for arg, dim in pairs)), 0


def _slope_in_base(x: Tensor, y: Tensor) -> Tensor:
    x, y = dtypes.widened(x), dtypes.widened(y)
    return y * Power.op(x, y - 1)


def _slope_in_exponent(x: Tensor, y: Tensor) -> Tensor:
    x, y = dtypes.widened(x), dtypes.widened(y)
    has_log = x != 0 if x.is_complex() else x > 0
    return Power.op(x, y) * torch.where(has_log, x, 1).log()


_SLOPES = _slope_in_base, _slope_in_exponent


def _known(scalar: Tensor) -> Any:
    """Its value, or None if it is traced or if reading it would wait for a device."""
    found = values_of(scalar) if scalar.is_cpu else None
    return None if found is None else found[0][0]


def _check_exponent(lowest: Tensor) -> None:
    message = "pow: y must not be negative for integers"
    if (value := _known(lowest)) is None:
        torch._assert_async(lowest >= 0, message)
    elif value < 0:
        raise ValueError(f"{message}, got {value}")

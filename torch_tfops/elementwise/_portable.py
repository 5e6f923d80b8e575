"""The primitives in torch's own ops. The gradients follow csrc/common/elementwise/math.h.

Each of those is `grad * slope(point)`, where the point is the input or the output of a function.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.traceable import checked, is_empty
from torch_tfops._torch.lowering import is_lowering
from torch_tfops._torch.tracing import assert_on_device, values_of

SELU_SCALE = 1.0507009873554805
SELU_FLOOR = -1.7580993408473769

# These take the conjugate of a complex point, and give 0 wherever `grad` is 0.
POWERS = ("sqrt", "rsqrt", "reciprocal")
# Their slopes are piecewise constant.
RAMPS = ("relu", "relu6", "leaky_relu")

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "reciprocal": torch.reciprocal,
    "relu": torch.relu,
    "relu6": lambda x: x.clamp(0, 6),
    "selu": torch.selu,
    # Torch's own threshold, 20, is too low for float64.
    "softplus": lambda x: torch.nn.functional.softplus(x, threshold=40),
    # Torch's own rounds twice.
    "softsign": lambda x: dtypes.cast(torch.nn.functional.softsign(dtypes.widened(x)), x.dtype),
}
# Torch multiplies and divides for these, which is ten times as fast, and right at every point.
_SIMPLE_EXPONENTS = (-1, 0, 1, 2, 3)


def unary(x: Tensor, function_name: str) -> Tensor:
    return _FUNCTIONS[function_name](x)


def power(x: Tensor, y: Tensor) -> Tensor:
    if y.dtype in dtypes.INTEGERS and not is_empty(y):
        y = _checked_exponent(y)
    if is_lowering():
        return dtypes.cast(torch.pow(x, y), x.dtype)
    if all(type(step) is int and step == 0 for step in y.stride()) and y.ndim and y.numel():
        x, y = torch.broadcast_tensors(x, y)[0], y[(0,) * y.ndim]  # one number, repeated
    exponent = _known(y) if y.ndim == 0 and y.is_floating_point() else None
    if exponent in _SIMPLE_EXPONENTS:
        return dtypes.cast(torch.pow(dtypes.widened(x), exponent), x.dtype)
    return torch.pow(x, y)


def gradient(point: Tensor, grad: Tensor, function_name: str, alpha: float) -> Tensor:
    x, grad = dtypes.widened(point), dtypes.widened(grad)
    if function_name in POWERS:
        found = torch.where(grad == 0, 0, of_power(x.conj(), grad, function_name))
    elif point.dtype == torch.uint64 and function_name == "relu":
        found = grad * (x != 0)  # its upper half is negative in int64
    else:
        found = _of_activation(x, grad, function_name, alpha)
    return torch.empty_like(point).copy_(found)


def of_power(y: Tensor, grad: Tensor, function_name: str) -> Tensor:
    if function_name == "sqrt":
        return 0.5 * grad / y
    return -0.5 * (grad * y) * (y * y) if function_name == "rsqrt" else -grad * y * y


def _of_activation(point: Tensor, grad: Tensor, function_name: str, alpha: float) -> Tensor:
    match function_name:
        case "tanh":
            return grad * (1 - point * point)
        case "sigmoid":
            return grad * point * (1 - point)
        case "softplus":
            small = torch.where(point < 0, point, -point).exp()  # the slope of abs is 0 at 0
            return grad * torch.where(point < 0, small, 1) / (1 + small)
        case "softsign":
            return grad / (1 + point.abs()).square()
        case "relu":
            return grad * (point > 0)
        case "relu6":
            return grad * ((point > 0) & (point < 6))
        case "elu":
            return grad * torch.where(point < 0, point + 1, 1)
        case "selu":
            return grad * torch.where(point >= 0, SELU_SCALE, point - SELU_FLOOR)
        case "leaky_relu":
            return torch.where(point > 0, grad, grad * alpha)
    raise ValueError(f"_elementwise_grad: unknown function_name '{function_name}'")


def _known(scalar: Tensor) -> Any:
    """Its value, or None if it is traced or if reading it would wait for a device."""
    found = values_of(scalar) if scalar.is_cpu else None
    return None if found is None else found[0][0]


def _checked_exponent(y: Tensor) -> Tensor:
    message = "pow: y must not be negative for integers"
    if is_lowering():
        return checked(y.long(), y < 0, message).to(y.dtype)
    lowest = y.min()
    if (value := _known(lowest)) is None:
        assert_on_device(lowest >= 0, message)
    elif value < 0:
        raise ValueError(f"{message}, got {value}")
    return y

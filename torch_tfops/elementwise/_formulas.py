"""The formulas of csrc/common/elementwise/math.h in plain torch.

Each is `grad * slope(point)`, where the point is the input or the output of a function.
"""

import torch
from torch import Tensor

from torch_tfops._core import dtypes

SELU_SCALE = 1.0507009873554805
SELU_FLOOR = -1.7580993408473769

# These take the conjugate of a complex point, and give 0 wherever `grad` is 0.
POWERS = ("sqrt", "rsqrt", "reciprocal")
# Their slopes are piecewise constant.
RAMPS = ("relu", "relu6", "leaky_relu")


def gradient(point: Tensor, grad: Tensor, formula: str, alpha: float) -> Tensor:
    x, grad = dtypes.widened(point), dtypes.widened(grad)
    if formula in POWERS:
        found = torch.where(grad == 0, 0, _of_power(x.conj(), grad, formula))
    elif point.dtype == torch.uint64 and formula == "relu":
        found = grad * (x != 0)  # its upper half is negative in int64
    else:
        found = _of_activation(x, grad, formula, alpha)
    return torch.empty_like(point).copy_(found)


def _of_power(y: Tensor, grad: Tensor, formula: str) -> Tensor:
    if formula == "sqrt":
        return 0.5 * grad / y
    return -0.5 * (grad * y) * (y * y) if formula == "rsqrt" else -grad * y * y


def _of_activation(point: Tensor, grad: Tensor, formula: str, alpha: float) -> Tensor:
    match formula:
        case "tanh":
            return grad * (1 - point * point)
        case "sigmoid":
            return grad * point * (1 - point)
        case "softplus":
            small = (-point.abs()).exp()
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
    raise ValueError(f"_elementwise_grad: unknown formula '{formula}'")

"""The portable forms, rewritten where torch's derivative of them is not TensorFlow's."""

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._torch.lowering import keeps_gradients
from torch_tfops.elementwise import _portable
from torch_tfops.elementwise._portable import POWERS, SELU_SCALE


def unary(x: Tensor, function_name: str) -> Tensor:
    if not keeps_gradients() or function_name == "softplus":
        return _portable.unary(x, function_name)
    if function_name == "selu":  # at 0, torch takes the slope of the left side
        return torch.where(x >= 0, x * SELU_SCALE, torch.selu(x))
    out = _portable.unary(x.detach(), function_name)
    if function_name in (
        "relu",
        "relu6",
    ):  # torch lets the gradient through at NaN, and at clamp's ends
        return torch.where(x > 0 if function_name == "relu" else (x > 0) & (x < 6), x, out)
    wide, point = dtypes.widened(x), dtypes.widened(out)
    if function_name == "softsign":  # the two terms of the quotient rule would cancel
        side = torch.where(wide < 0, -1, 1)
        curve = -side / (1 + side * wide)
        return (point + (curve - curve.detach())).to(x.dtype)
    # Where the slope is not finite, torch would turn a gradient of 0 into NaN.
    is_steep = ~_portable.of_power(point, torch.ones_like(point), function_name).isfinite()
    linear = _times_slope(point, wide - wide.detach(), function_name)
    if not x.is_complex():
        linear = linear + _infinite_curvature(point, wide.where(is_steep, 0), function_name)
    usual = _portable.unary(wide.masked_fill(is_steep, 1), function_name)
    return torch.where(is_steep, point + linear, usual).to(x.dtype)


def gradient(point: Tensor, grad: Tensor, function_name: str, alpha: float) -> Tensor:
    if not (keeps_gradients() and function_name in POWERS):
        return _portable.gradient(point, grad, function_name, alpha)
    found = _times_slope(dtypes.widened(point).conj(), dtypes.widened(grad), function_name)
    return torch.empty_like(point).copy_(found)


def power(x: Tensor, y: Tensor) -> Tensor:
    if keeps_gradients() and y.dtype in dtypes.INEXACT:  # a base with no logarithm counts as 1
        y = torch.where(x != 0 if x.is_complex() else x > 0, y, y.detach())
    return _portable.power(x, y)


def _infinite_curvature(y: Tensor, x: Tensor, function_name: str) -> Tensor:
    """Zeros with a slope of 0, whose higher derivatives overflow with the signs of those of `y`."""
    x = x.nan_to_num(0, 0, 0)
    side = torch.where(y < 0, -1, 1)
    change = (x - x.detach()) * -side * torch.finfo(x.dtype).max ** 0.75
    return (change.exp() - 1 - change) * (-1 if function_name == "sqrt" else side)


def _times_slope(y: Tensor, grad: Tensor, function_name: str) -> Tensor:
    """Linear in `grad`, and yet 0 for 0: an infinite slope is three huge factors in turn."""
    point, huge = y.detach(), torch.finfo(y.dtype).max
    size = point.abs()
    is_pole = (
        size == 0
        if function_name == "sqrt"
        else (size * size if function_name == "rsqrt" else size) > huge
    )
    is_nan = size.isnan()
    sign = torch.where(
        _portable.of_power(point, torch.ones_like(point), function_name).real < 0, -1, 1
    )
    # This leaves an infinity as it is, and gives it its derivative in y.
    growth = torch.where(
        is_pole & (grad != 0), 1 - sign * y if function_name == "sqrt" else y.abs(), 1
    )
    steep = torch.where(is_pole | is_nan, grad, 0) * growth * sign * huge * huge * huge
    opposite = torch.where(is_nan, grad, 0) * sign * huge * huge * huge
    usual = _portable.of_power(y.masked_fill(is_pole | is_nan, 1), grad, function_name)
    return torch.where(is_pole | is_nan, steep - opposite, usual)

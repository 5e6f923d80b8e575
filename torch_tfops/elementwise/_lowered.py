"""The portable forms, rewritten where torch's derivative of them is not TensorFlow's."""

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._torch.lowering import keeps_gradients
from torch_tfops.elementwise import _portable
from torch_tfops.elementwise._portable import POWERS, SELU_SCALE


def unary(x: Tensor, formula: str) -> Tensor:
    if not keeps_gradients() or formula == "softplus":
        return _portable.unary(x, formula)
    if formula == "selu":  # at 0, torch takes the slope of the left side
        return torch.where(x >= 0, x * SELU_SCALE, torch.selu(x))
    out = _portable.unary(x.detach(), formula)
    if formula in ("relu", "relu6"):  # torch lets the gradient through at NaN, and at clamp's ends
        return torch.where(x > 0 if formula == "relu" else (x > 0) & (x < 6), x, out)
    wide, point = dtypes.widened(x), dtypes.widened(out)
    if formula == "softsign":  # the two terms of the quotient rule would cancel
        side = torch.where(wide < 0, -1, 1)
        curve = -side / (1 + side * wide)
        return (point + (curve - curve.detach())).to(x.dtype)
    # Where the slope is not finite, torch would turn a gradient of 0 into NaN.
    is_steep = ~_portable.of_power(point, torch.ones_like(point), formula).isfinite()
    linear = _times_slope(point, wide - wide.detach(), formula)
    if not x.is_complex():
        linear = linear + _infinite_curvature(point, wide.where(is_steep, 0), formula)
    usual = _portable.unary(wide.masked_fill(is_steep, 1), formula)
    return torch.where(is_steep, point + linear, usual).to(x.dtype)


def gradient(point: Tensor, grad: Tensor, formula: str, alpha: float) -> Tensor:
    if not (keeps_gradients() and formula in POWERS):
        return _portable.gradient(point, grad, formula, alpha)
    found = _times_slope(dtypes.widened(point).conj(), dtypes.widened(grad), formula)
    return torch.empty_like(point).copy_(found)


def power(x: Tensor, y: Tensor) -> Tensor:
    if keeps_gradients() and y.dtype in dtypes.INEXACT:  # a base with no logarithm counts as 1
        y = torch.where(x != 0 if x.is_complex() else x > 0, y, y.detach())
    return _portable.power(x, y)


def _infinite_curvature(y: Tensor, x: Tensor, formula: str) -> Tensor:
    """Zeros with a slope of 0, whose higher derivatives overflow with the signs of those of `y`."""
    x = x.nan_to_num(0, 0, 0)
    side = torch.where(y < 0, -1, 1)
    change = (x - x.detach()) * -side * torch.finfo(x.dtype).max ** 0.75
    return (change.exp() - 1 - change) * (-1 if formula == "sqrt" else side)


def _times_slope(y: Tensor, grad: Tensor, formula: str) -> Tensor:
    """Linear in `grad`, and yet 0 for 0: an infinite slope is three huge factors in turn."""
    point, huge = y.detach(), torch.finfo(y.dtype).max
    size = point.abs()
    is_pole = (
        size == 0 if formula == "sqrt" else (size * size if formula == "rsqrt" else size) > huge
    )
    is_nan = size.isnan()
    sign = torch.where(_portable.of_power(point, torch.ones_like(point), formula).real < 0, -1, 1)
    # This leaves an infinity as it is, and gives it its derivative in y.
    growth = torch.where(is_pole & (grad != 0), 1 - sign * y if formula == "sqrt" else y.abs(), 1)
    steep = torch.where(is_pole | is_nan, grad, 0) * growth * sign * huge * huge * huge
    opposite = torch.where(is_nan, grad, 0) * sign * huge * huge * huge
    usual = _portable.of_power(y.masked_fill(is_pole | is_nan, 1), grad, formula)
    return torch.where(is_pole | is_nan, steep - opposite, usual)

"""Functions of one tensor. Each is torch's own, except where that is not TensorFlow's."""

import functools

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import TensorLike, as_tensor
from torch_tfops._core.registry import composite
from torch_tfops.elementwise._forward_primitives import Unary
from torch_tfops.elementwise._operands import (
    FLOATS,
    INEXACT,
    NUMBERS,
    REALS,
    SIGNED,
    Compute,
    Kind,
    check,
    unary,
)


def real(input: TensorLike) -> Tensor:
    """Returns a copy of the real part of `input`, which may be real already.

    Example:
        >>> tfops.real([1 + 2j, 3j])
        tensor([1., 0.])
    """
    return _REAL(as_tensor("real", "input", input))


def reciprocal(x: TensorLike) -> Tensor:
    """Returns `1 / x`. The gradient is 0 wherever the upstream one is, even at `x = 0`.

    Example:
        >>> tfops.reciprocal([4.0, 0.0])
        tensor([0.2500,    inf])
    """
    return _RECIPROCAL(x)


def relu(features: TensorLike) -> Tensor:
    """Returns `max(features, 0)`. NaN stays NaN, and its gradient is 0.

    Example:
        >>> tfops.relu([-1.0, 2.0, torch.nan])
        tensor([0., 2., nan])
    """
    return _RELU(features)


def relu6(features: TensorLike) -> Tensor:
    """Clamps `features` to [0, 6]. NaN stays NaN. The gradient is 0 there and at both ends.

    Example:
        >>> tfops.relu6([-1, 2, 9])
        tensor([0, 2, 6])
    """
    return _RELU6(features)


def rint(x: TensorLike) -> Tensor:
    """Rounds floats to the nearest whole number, and halves to the even one. The gradient is 0.

    Example:
        >>> tfops.rint([0.5, 1.5, 2.5])
        tensor([0., 2., 2.])
    """
    return _RINT(x)


def round(x: TensorLike) -> Tensor:
    """As `rint`, and it takes integers too.

    Example:
        >>> tfops.round([-1.5, 2.6])
        tensor([-2.,  3.])
    """
    return _ROUND(x)


def rsqrt(x: TensorLike) -> Tensor:
    """Returns `1 / sqrt(x)`. The gradient is 0 wherever the upstream one is, even at `x <= 0`.

    Example:
        >>> tfops.rsqrt([4.0, 0.0])
        tensor([0.5000,    inf])
    """
    return _RSQRT(x)


def selu(features: TensorLike) -> Tensor:
    """The scaled exponential linear unit. Its gradient at 0 is that from the right, 1.0507.

    Example:
        >>> tfops.selu([-torch.inf, 1.0])
        tensor([-1.7581,  1.0507])
    """
    return _SELU(features)


def sigmoid(x: TensorLike) -> Tensor:
    """Returns `1 / (1 + exp(-x))`, for floats or complex numbers.

    Example:
        >>> tfops.sigmoid([0.0, torch.inf])
        tensor([0.5000, 1.0000])
    """
    return _SIGMOID(x)


def sign(x: TensorLike) -> Tensor:
    """Returns -1, 0 or 1, and NaN for NaN. A complex number gives `x / abs(x)`, or 0 for 0.

    Example:
        >>> tfops.sign([-3.0, 0.0, torch.nan])
        tensor([-1.,  0., nan])
    """
    return _SIGN(x)


def sin(x: TensorLike) -> Tensor:
    """Returns the sine of floats or complex numbers. That of an infinity is NaN.

    Example:
        >>> tfops.sin([0.0, torch.pi / 2])
        tensor([0., 1.])
    """
    return _SIN(x)


def softplus(features: TensorLike) -> Tensor:
    """Returns `log(1 + exp(features))`, to full precision and with no overflow.

    Example:
        >>> tfops.softplus([0.0, 100.0])
        tensor([  0.6931, 100.0000])
    """
    return _SOFTPLUS(features)


def softsign(features: TensorLike) -> Tensor:
    """Returns `features / (1 + abs(features))`. At an infinity that is NaN, with a gradient of 0.

    Example:
        >>> tfops.softsign([-1.0, 3.0])
        tensor([-0.5000,  0.7500])
    """
    return _SOFTSIGN(features)


def sqrt(x: TensorLike) -> Tensor:
    """Returns the square root. The gradient is 0 wherever the upstream one is, even at `x <= 0`.

    Example:
        >>> x = torch.tensor([0.0, 4.0], requires_grad=True)
        >>> tfops.sqrt(x)[1].backward()
        >>> x.grad  # torch.sqrt gives NaN for the first
        tensor([0.0000, 0.2500])
    """
    return _SQRT(x)


def square(x: TensorLike) -> Tensor:
    """Returns `x * x`. Integers wrap.

    Example:
        >>> tfops.square([-3, 4])
        tensor([ 9, 16])
    """
    return _SQUARE(x)


def _real(input: Tensor) -> Tensor:
    check("real", "input", input, NUMBERS)
    return (torch.real(input) if input.is_complex() else input).clone()


def _relu(x: Tensor) -> Tensor:
    if x.is_floating_point():
        return Unary.op(x, "relu")
    return x.relu() if x.is_signed() else x.clone()


def _relu6(x: Tensor) -> Tensor:
    if x.is_floating_point():
        return Unary.op(x, "relu6")
    if x.dtype not in dtypes.WIDE_UNSIGNED:
        return x.clamp(0, 6)
    wide = x.long()  # in which the upper half of uint64 is negative
    return torch.where(wide < 0, 6, wide.clamp(max=6))


def _round(x: Tensor) -> Tensor:
    return x.round() if x.is_floating_point() else x.clone()


def _sign(x: Tensor) -> Tensor:
    return x.sign().masked_fill_(x.isnan(), torch.nan) if x.is_floating_point() else x.sgn()


def _square(x: Tensor) -> Tensor:
    return (x.long() if x.dtype in dtypes.WIDE_UNSIGNED else x).square()


def _with_gradient_op(op: str, name: str, kind: Kind) -> Compute:
    return unary(op, name, kind, lambda x: Unary.op(x, op))


# Torch's own threshold, 20, is too low for float64.
_softplus = functools.partial(torch.nn.functional.softplus, threshold=40)

_REAL = composite("real(Tensor input) -> Tensor", _real)
_RECIPROCAL = _with_gradient_op("reciprocal", "x", INEXACT)
_RELU = unary("relu", "features", REALS, _relu)
_RELU6 = unary("relu6", "features", REALS, _relu6)
_RINT = unary("rint", "x", FLOATS, torch.round)
_ROUND = unary("round", "x", REALS, _round)
_RSQRT = _with_gradient_op("rsqrt", "x", INEXACT)
_SELU = _with_gradient_op("selu", "features", FLOATS)
_SIGMOID = unary("sigmoid", "x", INEXACT, torch.sigmoid)
_SIGN = unary("sign", "x", SIGNED, _sign)
_SIN = unary("sin", "x", INEXACT, torch.sin)
_SOFTPLUS = unary("softplus", "features", FLOATS, _softplus)
_SOFTSIGN = _with_gradient_op("softsign", "features", FLOATS)
_SQRT = _with_gradient_op("sqrt", "x", INEXACT)
_SQUARE = unary("square", "x", NUMBERS, _square)

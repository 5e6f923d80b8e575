"""The public ops in `torch.ops.tfops`, each as a function that takes any form of its operands."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_tensor
from torch_tfops._core.composite import composite
from torch_tfops._core.dtypes import FLOATS, FULL_FLOATS, INEXACT, INTEGERS, NUMBERS, REALS, SIGNED
from torch_tfops._core.windows import channel_dim
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.batch_norm._internal import Total, total
from torch_tfops.elementwise._operands import Compute, binary, unary
from torch_tfops.elementwise._primitives import Gradient, Power, SlopedAtInput, SlopedAtResult

ALPHA = 0.2


def _real(input: Tensor) -> Tensor:
    check_tensor("real", "input", input, NUMBERS)
    return (torch.real(input) if input.is_complex() else input).clone()


def _relu(x: Tensor) -> Tensor:
    if x.is_floating_point():
        return SlopedAtResult.op(x, "relu")
    return x.relu() if x.is_signed() else x.clone()


def _relu6(x: Tensor) -> Tensor:
    if x.is_floating_point():
        return SlopedAtInput.op(x, "relu6")
    if x.dtype not in dtypes.WIDE_UNSIGNED:
        return x.clamp(0, 6)
    wide = x.long()  # in which the upper half of uint64 is negative
    return torch.where(wide < 0, 6, wide.clamp(max=6))


def _round(x: Tensor) -> Tensor:
    return x.round() if x.is_floating_point() else x.clone()


def _sign(x: Tensor) -> Tensor:
    return x.sign().masked_fill_(x.isnan(), torch.nan) if x.is_floating_point() else x.sgn()


def _square(x: Tensor) -> Tensor:
    x = x.long() if x.dtype in dtypes.WIDE_UNSIGNED else x
    return x * x  # CUDA's autocast would widen the derivative of torch's `square`


def _with_gradient_op(
    op: str, name: str, kind: frozenset[torch.dtype], compute: Compute | None = None
) -> Compute:
    primitive = SlopedAtInput if op in ("relu6", "softplus", "softsign") else SlopedAtResult
    checked = unary(op, name, kind, compute or (lambda x: primitive.op(x, op)))
    return lambda x: checked(x) if (out := primitive.attempt(x, op)) is None else out


def _right_shift(x: Tensor, y: Tensor) -> Tensor:
    most = 8 * x.dtype.itemsize - 1
    if x.dtype not in dtypes.WIDE_UNSIGNED:
        return torch.bitwise_right_shift(x, y.clamp(0, most))
    # In int64, the upper half of uint64 is negative, and ones would come in from the left.
    count = torch.where(y.long() < 0, most, y.long().clamp(max=most))
    incoming = torch.bitwise_left_shift(torch.full_like(count, -2), 63 - count)
    return (torch.bitwise_right_shift(x.long(), count) & ~incoming).to(x.dtype)


def _squared_difference(x: Tensor, y: Tensor) -> Tensor:
    difference = dtypes.widened(x) - dtypes.widened(y)
    if x.is_complex():
        return (difference.real.square() + difference.imag.square()).to(x.dtype)
    return difference.square().to(x.dtype)


def _bias_add_grad(x: Tensor, data_format: str = "NHWC") -> Tensor:
    check_tensor("bias_add_grad", "out_backprop", x, NUMBERS)
    if x.ndim < 2:
        raise ValueError(
            f"bias_add_grad: out_backprop must have 2 or more dimensions, got shape {list(x.shape)}"
        )
    axis = channel_dim("bias_add_grad", data_format, x.ndim, any_rank=True)
    if x.dtype in dtypes.INTEGERS:
        return total(x.long(), [axis]).to(x.dtype)
    if x.is_complex():
        return torch.view_as_complex(Total.op(torch.view_as_real(x.resolve_conj()), [axis, x.ndim]))
    return dtypes.cast(Total.op(x, [axis]), x.dtype)


def attempt_bias_add_grad(x: Any) -> Tensor | None:
    """With the channels last, in a dtype that the sums keep."""
    is_usual = is_ordinary(x) and x.ndim > 1 and x.dtype in FULL_FLOATS
    return Total.attempt(x, [x.ndim - 1]) if is_usual else None


def _output_first(function_name: str) -> Compute:
    def compute(y: Tensor, dy: Tensor) -> Tensor:
        return Gradient.op(y, dy, function_name, 0.0)

    def function(y: Any, dy: Any) -> Tensor:
        out = Gradient.attempt(y, dy, function_name, 0.0)
        return checked(y, dy) if out is None else out

    checked = binary(f"{function_name}_grad", ("y", "dy"), INEXACT, compute, broadcasts=False)
    return function


def _gradients_first(
    function_name: str, point_name: str, kind: frozenset[torch.dtype], options: str = ""
) -> Compute:
    def compute(gradients: Tensor, point: Tensor, alpha: float = ALPHA) -> Tensor:
        return Gradient.op(point, gradients, function_name, alpha)

    def function(gradients: Any, point: Any, *rest: float) -> Tensor:
        out = Gradient.attempt(point, gradients, function_name, rest[0] if rest else ALPHA)
        return checked(gradients, point, *rest) if out is None else out

    names = "gradients", point_name
    checked = binary(
        f"{function_name}_grad", names, kind, compute, broadcasts=False, options=options
    )
    return function


REAL = composite("real(Tensor input) -> Tensor", _real)
RECIPROCAL = _with_gradient_op("reciprocal", "x", INEXACT)
RELU = _with_gradient_op("relu", "features", REALS, _relu)
RELU6 = _with_gradient_op("relu6", "features", REALS, _relu6)
RINT = unary("rint", "x", FLOATS, torch.round)
ROUND = unary("round", "x", REALS, _round)
RSQRT = _with_gradient_op("rsqrt", "x", INEXACT)
SELU = _with_gradient_op("selu", "features", FLOATS)
SIGMOID = unary("sigmoid", "x", INEXACT, torch.sigmoid)
SIGN = unary("sign", "x", SIGNED, _sign)
SIN = unary("sin", "x", INEXACT, torch.sin)
SOFTPLUS = _with_gradient_op("softplus", "features", FLOATS)
SOFTSIGN = _with_gradient_op("softsign", "features", FLOATS)
SQRT = _with_gradient_op("sqrt", "x", INEXACT)
SQUARE = unary("square", "x", NUMBERS, _square)
_XY = "x", "y"
POW = binary("pow", _XY, SIGNED, Power.op, broadcasts=True)
REALDIV = binary("realdiv", _XY, INEXACT, torch.div, broadcasts=True)
RIGHT_SHIFT = binary("right_shift", _XY, INTEGERS, _right_shift, broadcasts=True)
SQUARED_DIFFERENCE = binary("squared_difference", _XY, SIGNED, _squared_difference, broadcasts=True)
SQRT_GRAD = _output_first("sqrt")
RSQRT_GRAD = _output_first("rsqrt")
RECIPROCAL_GRAD = _output_first("reciprocal")
TANH_GRAD = _output_first("tanh")
SIGMOID_GRAD = _output_first("sigmoid")
SOFTPLUS_GRAD = _gradients_first("softplus", "features", FLOATS)
SOFTSIGN_GRAD = _gradients_first("softsign", "features", FLOATS)
RELU_GRAD = _gradients_first("relu", "features", REALS)
RELU6_GRAD = _gradients_first("relu6", "features", REALS)
ELU_GRAD = _gradients_first("elu", "outputs", FLOATS)
SELU_GRAD = _gradients_first("selu", "outputs", FLOATS)
LEAKY_RELU_GRAD = _gradients_first("leaky_relu", "features", FLOATS, f"float alpha={ALPHA}")
BIAS_ADD_GRAD = composite(
    "bias_add_grad(Tensor out_backprop, str data_format='NHWC') -> Tensor", _bias_add_grad
)

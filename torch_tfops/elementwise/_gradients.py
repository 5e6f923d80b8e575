"""TensorFlow's gradient ops. Their two operands must have one shape and dtype: none broadcasts."""

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import Number, TensorLike, as_float, as_tensor, as_text
from torch_tfops._core.registry import composite
from torch_tfops.batch_norm._channels import total
from torch_tfops.batch_norm._primitives import Total
from torch_tfops.elementwise._operands import (
    FLOATS,
    INEXACT,
    NUMBERS,
    REALS,
    Compute,
    Kind,
    binary,
    check,
)
from torch_tfops.elementwise._primitives import Gradient

_ALPHA = 0.2


def sqrt_grad(y: TensorLike, dy: TensorLike) -> Tensor:
    """Returns `0.5 * dy / conj(y)` for `y = sqrt(x)`, and 0 wherever `dy` is 0, whatever `y` is.

    Example:
        >>> tfops.sqrt_grad(y=[0.0, 0.0, 2.0], dy=[0.0, 1.0, 1.0])
        tensor([0.0000,    inf, 0.2500])
    """
    return _SQRT(y, dy)


def rsqrt_grad(y: TensorLike, dy: TensorLike) -> Tensor:
    """Returns `-0.5 * dy * conj(y)**3` for `y = rsqrt(x)`, and 0 wherever `dy` is 0.

    Example:
        >>> tfops.rsqrt_grad([2.0, torch.inf], [1.0, 0.0])
        tensor([-4.,  0.])
    """
    return _RSQRT(y, dy)


def reciprocal_grad(y: TensorLike, dy: TensorLike) -> Tensor:
    """Returns `-dy * conj(y)**2` for `y = 1 / x`, and 0 wherever `dy` is 0.

    Example:
        >>> tfops.reciprocal_grad([3.0, torch.nan], [1.0, 0.0])
        tensor([-9.,  0.])
    """
    return _RECIPROCAL(y, dy)


def tanh_grad(y: TensorLike, dy: TensorLike) -> Tensor:
    """Returns `dy * (1 - y**2)` for `y = tanh(x)`. It does not conjugate a complex `y`.

    Example:
        >>> tfops.tanh_grad([0.0, 0.5], [1.0, 4.0])
        tensor([1., 3.])
    """
    return _TANH(y, dy)


def sigmoid_grad(y: TensorLike, dy: TensorLike) -> Tensor:
    """Returns `dy * y * (1 - y)` for `y = sigmoid(x)`. It does not conjugate a complex `y`.

    Example:
        >>> tfops.sigmoid_grad([0.5, 1.0], [4.0, 4.0])
        tensor([1., 0.])
    """
    return _SIGMOID(y, dy)


def softplus_grad(gradients: TensorLike, features: TensorLike) -> Tensor:
    """Returns `gradients * sigmoid(features)`, with no overflow for any `features`.

    Example:
        >>> tfops.softplus_grad([2.0, 2.0, 2.0], [-torch.inf, 0.0, 1000.0])
        tensor([0., 1., 2.])
    """
    return _SOFTPLUS(gradients, features)


def softsign_grad(gradients: TensorLike, features: TensorLike) -> Tensor:
    """Returns `gradients / (1 + abs(features))**2`, which is 0 at either infinity.

    Example:
        >>> tfops.softsign_grad([8.0, 8.0], [-1.0, torch.inf])
        tensor([2., 0.])
    """
    return _SOFTSIGN(gradients, features)


def relu_grad(gradients: TensorLike, features: TensorLike) -> Tensor:
    """Returns `gradients * (features > 0)`, for floats or integers.

    It multiplies, so an infinite or NaN gradient gives NaN where `features` is not positive.

    Example:
        >>> tfops.relu_grad([5.0, 5.0, 5.0], [0.0, 2.0, torch.nan])
        tensor([0., 5., 0.])
    """
    return _RELU(gradients, features)


def relu6_grad(gradients: TensorLike, features: TensorLike) -> Tensor:
    """As `relu_grad`, for `features` above 0 and below 6.

    Example:
        >>> tfops.relu6_grad([5, 5, 5], [0, 3, 6])
        tensor([0, 5, 0])
    """
    return _RELU6(gradients, features)


def elu_grad(gradients: TensorLike, outputs: TensorLike) -> Tensor:
    """Returns `gradients * (outputs + 1)` where `outputs` is negative, and else `gradients`.

    Example:
        >>> tfops.elu_grad([4.0, 4.0, 4.0], [-0.5, 3.0, torch.nan])
        tensor([2., 4., 4.])
    """
    return _ELU(gradients, outputs)


def selu_grad(gradients: TensorLike, outputs: TensorLike) -> Tensor:
    """Multiplies `gradients` by 1.0507 where `outputs >= 0`, and else by `outputs + 1.7581`.

    Example:
        >>> tfops.selu_grad([1.0, 1.0, 1.0], [-1.0, 0.0, torch.nan])
        tensor([0.7581, 1.0507,    nan])
    """
    return _SELU(gradients, outputs)


def leaky_relu_grad(gradients: TensorLike, features: TensorLike, alpha: Number = _ALPHA) -> Tensor:
    """Returns `gradients` where `features` is positive, and else `gradients * alpha`.

    Example:
        >>> tfops.leaky_relu_grad([5.0, 5.0, 5.0], [-1.0, 0.0, 1.0])
        tensor([1., 1., 5.])
    """
    return _LEAKY_RELU(gradients, features, as_float("leaky_relu_grad", "alpha", alpha))


def bias_add_grad(out_backprop: TensorLike, data_format: str | None = "NHWC") -> Tensor:
    """Sums over every axis but that of the channels. With no elements, the sums are 0.

    Args:
        out_backprop: Numbers, with 2 or more dimensions. Half types are summed in float32, and
            integers wrap.
        data_format: The channels are last for "NHWC", "NWC" and "NDHWC", and are axis 1 for "NCHW",
            "NCW" and "NCDHW", whatever the rank.

    Example:
        >>> tfops.bias_add_grad([[1.0, 2.0], [10.0, 20.0]])
        tensor([11., 22.])
    """
    op = "bias_add_grad"
    data_format = "NHWC" if data_format is None else as_text(op, "data_format", data_format)
    return _BIAS_ADD(as_tensor(op, "out_backprop", out_backprop), data_format)


def _bias_add_grad(x: Tensor, data_format: str = "NHWC") -> Tensor:
    check("bias_add_grad", "out_backprop", x, NUMBERS)
    if x.ndim < 2:
        raise ValueError(
            f"bias_add_grad: out_backprop must have 2 or more dimensions, got shape {list(x.shape)}"
        )
    if data_format.upper() not in _CHANNEL_AXES:
        raise ValueError(
            f"bias_add_grad: data_format must be one of {', '.join(_CHANNEL_AXES)}, "
            f"got {data_format!r}"
        )
    axis = _CHANNEL_AXES[data_format.upper()] % x.ndim
    if x.dtype in dtypes.INTEGERS:
        return total(x.long(), [axis]).to(x.dtype)
    if x.is_complex():
        return torch.view_as_complex(Total.op(torch.view_as_real(x.resolve_conj()), [axis, x.ndim]))
    return dtypes.cast(Total.op(x, [axis]), x.dtype)


def _output_first(formula: str) -> Compute:
    def compute(y: Tensor, dy: Tensor) -> Tensor:
        return Gradient.op(y, dy, formula, 0.0)

    return binary(f"{formula}_grad", ("y", "dy"), INEXACT, compute, broadcasts=False)


def _gradients_first(formula: str, point_name: str, kind: Kind, options: str = "") -> Compute:
    def compute(gradients: Tensor, point: Tensor, alpha: float = _ALPHA) -> Tensor:
        return Gradient.op(point, gradients, formula, alpha)

    names = "gradients", point_name
    return binary(f"{formula}_grad", names, kind, compute, broadcasts=False, options=options)


_CHANNEL_AXES = {"NWC": -1, "NHWC": -1, "NDHWC": -1, "NCW": 1, "NCHW": 1, "NCDHW": 1}

_SQRT = _output_first("sqrt")
_RSQRT = _output_first("rsqrt")
_RECIPROCAL = _output_first("reciprocal")
_TANH = _output_first("tanh")
_SIGMOID = _output_first("sigmoid")
_SOFTPLUS = _gradients_first("softplus", "features", FLOATS)
_SOFTSIGN = _gradients_first("softsign", "features", FLOATS)
_RELU = _gradients_first("relu", "features", REALS)
_RELU6 = _gradients_first("relu6", "features", REALS)
_ELU = _gradients_first("elu", "outputs", FLOATS)
_SELU = _gradients_first("selu", "outputs", FLOATS)
_LEAKY_RELU = _gradients_first("leaky_relu", "features", FLOATS, f"float alpha={_ALPHA}")
_BIAS_ADD = composite(
    "bias_add_grad(Tensor out_backprop, str data_format='NHWC') -> Tensor", _bias_add_grad
)

"""The elementwise functions, and TensorFlow's gradient ops.

Each function is torch's own, except where that is not TensorFlow's. Two operands broadcast, except
in a gradient op, and a number or list takes the other's dtype.
"""

from torch import Tensor

from torch_tfops._core.arguments import Number, TensorLike, as_float, as_tensor, as_text
from torch_tfops.elementwise import _ops


def real(input: TensorLike) -> Tensor:
    """Returns a copy of the real part of `input`, which may be real already.

    Example:
        >>> tfops.real([1 + 2j, 3j])
        tensor([1., 0.])
    """
    return _ops.REAL(as_tensor("real", "input", input))


def reciprocal(x: TensorLike) -> Tensor:
    """Returns `1 / x`. The gradient is 0 wherever the upstream one is, even at `x = 0`.

    Example:
        >>> tfops.reciprocal([4.0, 0.0])
        tensor([0.2500,    inf])
    """
    return _ops.RECIPROCAL(x)


def relu(features: TensorLike) -> Tensor:
    """Returns `max(features, 0)`. NaN stays NaN, and its gradient is 0.

    Example:
        >>> tfops.relu([-1.0, 2.0, torch.nan])
        tensor([0., 2., nan])
    """
    return _ops.RELU(features)


def relu6(features: TensorLike) -> Tensor:
    """Clamps `features` to [0, 6]. NaN stays NaN. The gradient is 0 there and at both ends.

    Example:
        >>> tfops.relu6([-1, 2, 9])
        tensor([0, 2, 6])
    """
    return _ops.RELU6(features)


def rint(x: TensorLike) -> Tensor:
    """Rounds floats to the nearest whole number, and halves to the even one. The gradient is 0.

    Example:
        >>> tfops.rint([0.5, 1.5, 2.5])
        tensor([0., 2., 2.])
    """
    return _ops.RINT(x)


def round(x: TensorLike) -> Tensor:
    """As `rint`, and it takes integers too.

    Example:
        >>> tfops.round([-1.5, 2.6])
        tensor([-2.,  3.])
    """
    return _ops.ROUND(x)


def rsqrt(x: TensorLike) -> Tensor:
    """Returns `1 / sqrt(x)`. The gradient is 0 wherever the upstream one is, even at `x <= 0`.

    Example:
        >>> tfops.rsqrt([4.0, 0.0])
        tensor([0.5000,    inf])
    """
    return _ops.RSQRT(x)


def selu(features: TensorLike) -> Tensor:
    """The scaled exponential linear unit. Its gradient at 0 is that from the right, 1.0507.

    Example:
        >>> tfops.selu([-torch.inf, 1.0])
        tensor([-1.7581,  1.0507])
    """
    return _ops.SELU(features)


def sigmoid(x: TensorLike) -> Tensor:
    """Returns `1 / (1 + exp(-x))`, for floats or complex numbers.

    Example:
        >>> tfops.sigmoid([0.0, torch.inf])
        tensor([0.5000, 1.0000])
    """
    return _ops.SIGMOID(x)


def sign(x: TensorLike) -> Tensor:
    """Returns -1, 0 or 1, and NaN for NaN. A complex number gives `x / abs(x)`, or 0 for 0.

    Example:
        >>> tfops.sign([-3.0, 0.0, torch.nan])
        tensor([-1.,  0., nan])
    """
    return _ops.SIGN(x)


def sin(x: TensorLike) -> Tensor:
    """Returns the sine of floats or complex numbers. That of an infinity is NaN.

    Example:
        >>> tfops.sin([0.0, torch.pi / 2])
        tensor([0., 1.])
    """
    return _ops.SIN(x)


def softplus(features: TensorLike) -> Tensor:
    """Returns `log(1 + exp(features))`, to full precision and with no overflow.

    Example:
        >>> tfops.softplus([0.0, 100.0])
        tensor([  0.6931, 100.0000])
    """
    return _ops.SOFTPLUS(features)


def softsign(features: TensorLike) -> Tensor:
    """Returns `features / (1 + abs(features))`. At an infinity that is NaN, with a gradient of 0.

    Example:
        >>> tfops.softsign([-1.0, 3.0])
        tensor([-0.5000,  0.7500])
    """
    return _ops.SOFTSIGN(features)


def sqrt(x: TensorLike) -> Tensor:
    """Returns the square root. The gradient is 0 wherever the upstream one is, even at `x <= 0`.

    Example:
        >>> x = torch.tensor([0.0, 4.0], requires_grad=True)
        >>> tfops.sqrt(x)[1].backward()
        >>> x.grad  # torch.sqrt gives NaN for the first
        tensor([0.0000, 0.2500])
    """
    return _ops.SQRT(x)


def square(x: TensorLike) -> Tensor:
    """Returns `x * x`. Integers wrap.

    Example:
        >>> tfops.square([-3, 4])
        tensor([ 9, 16])
    """
    return _ops.SQUARE(x)


def pow(x: TensorLike, y: TensorLike) -> Tensor:
    """Returns `x ** y`. For integers, a negative `y` is an error.

    The derivative in `x` is `y * x ** (y - 1)` everywhere, so it is NaN at `0 ** 0`. That in `y`
    takes the logarithm of a real `x <= 0` to be 0.

    Example:
        >>> tfops.pow([[2.0], [-torch.inf]], [3.0, 0.5])
        tensor([[8.0000, 1.4142],
                [  -inf,    inf]])
    """
    return _ops.POW(x, y)


def realdiv(x: TensorLike, y: TensorLike) -> Tensor:
    """Returns `x / y`, for floats or complex numbers.

    Example:
        >>> tfops.realdiv([1.0, 0.0], 0)
        tensor([inf, nan])
    """
    return _ops.REALDIV(x, y)


def right_shift(x: TensorLike, y: TensorLike) -> Tensor:
    """Shifts the integers `x` right by `y` bits, keeping the sign.

    `y` is clamped to the range from 0 to one less than the number of bits.

    Example:
        >>> tfops.right_shift([100, 100, -100], [2, -1, 99])
        tensor([ 25, 100,  -1])
    """
    return _ops.RIGHT_SHIFT(x, y)


def squared_difference(x: TensorLike, y: TensorLike) -> Tensor:
    """Returns `abs(x - y) ** 2`, in the dtype of `x` even if that is complex.

    Example:
        >>> tfops.squared_difference([1 + 1j, 4 + 5j], 1 + 1j)
        tensor([ 0.+0.j, 25.+0.j])
    """
    return _ops.SQUARED_DIFFERENCE(x, y)


def sqrt_grad(y: TensorLike, dy: TensorLike) -> Tensor:
    """Returns `0.5 * dy / conj(y)` for `y = sqrt(x)`, and 0 wherever `dy` is 0, whatever `y` is.

    Example:
        >>> tfops.sqrt_grad(y=[0.0, 0.0, 2.0], dy=[0.0, 1.0, 1.0])
        tensor([0.0000,    inf, 0.2500])
    """
    return _ops.SQRT_GRAD(y, dy)


def rsqrt_grad(y: TensorLike, dy: TensorLike) -> Tensor:
    """Returns `-0.5 * dy * conj(y)**3` for `y = rsqrt(x)`, and 0 wherever `dy` is 0.

    Example:
        >>> tfops.rsqrt_grad([2.0, torch.inf], [1.0, 0.0])
        tensor([-4.,  0.])
    """
    return _ops.RSQRT_GRAD(y, dy)


def reciprocal_grad(y: TensorLike, dy: TensorLike) -> Tensor:
    """Returns `-dy * conj(y)**2` for `y = 1 / x`, and 0 wherever `dy` is 0.

    Example:
        >>> tfops.reciprocal_grad([3.0, torch.nan], [1.0, 0.0])
        tensor([-9.,  0.])
    """
    return _ops.RECIPROCAL_GRAD(y, dy)


def tanh_grad(y: TensorLike, dy: TensorLike) -> Tensor:
    """Returns `dy * (1 - y**2)` for `y = tanh(x)`. It does not conjugate a complex `y`.

    Example:
        >>> tfops.tanh_grad([0.0, 0.5], [1.0, 4.0])
        tensor([1., 3.])
    """
    return _ops.TANH_GRAD(y, dy)


def sigmoid_grad(y: TensorLike, dy: TensorLike) -> Tensor:
    """Returns `dy * y * (1 - y)` for `y = sigmoid(x)`. It does not conjugate a complex `y`.

    Example:
        >>> tfops.sigmoid_grad([0.5, 1.0], [4.0, 4.0])
        tensor([1., 0.])
    """
    return _ops.SIGMOID_GRAD(y, dy)


def softplus_grad(gradients: TensorLike, features: TensorLike) -> Tensor:
    """Returns `gradients * sigmoid(features)`, with no overflow for any `features`.

    Example:
        >>> tfops.softplus_grad([2.0, 2.0, 2.0], [-torch.inf, 0.0, 1000.0])
        tensor([0., 1., 2.])
    """
    return _ops.SOFTPLUS_GRAD(gradients, features)


def softsign_grad(gradients: TensorLike, features: TensorLike) -> Tensor:
    """Returns `gradients / (1 + abs(features))**2`, which is 0 at either infinity.

    Example:
        >>> tfops.softsign_grad([8.0, 8.0], [-1.0, torch.inf])
        tensor([2., 0.])
    """
    return _ops.SOFTSIGN_GRAD(gradients, features)


def relu_grad(gradients: TensorLike, features: TensorLike) -> Tensor:
    """Returns `gradients * (features > 0)`, for floats or integers.

    It multiplies, so an infinite or NaN gradient gives NaN where `features` is not positive.

    Example:
        >>> tfops.relu_grad([5.0, 5.0, 5.0], [0.0, 2.0, torch.nan])
        tensor([0., 5., 0.])
    """
    return _ops.RELU_GRAD(gradients, features)


def relu6_grad(gradients: TensorLike, features: TensorLike) -> Tensor:
    """As `relu_grad`, for `features` above 0 and below 6.

    Example:
        >>> tfops.relu6_grad([5, 5, 5], [0, 3, 6])
        tensor([0, 5, 0])
    """
    return _ops.RELU6_GRAD(gradients, features)


def elu_grad(gradients: TensorLike, outputs: TensorLike) -> Tensor:
    """Returns `gradients * (outputs + 1)` where `outputs` is negative, and else `gradients`.

    Example:
        >>> tfops.elu_grad([4.0, 4.0, 4.0], [-0.5, 3.0, torch.nan])
        tensor([2., 4., 4.])
    """
    return _ops.ELU_GRAD(gradients, outputs)


def selu_grad(gradients: TensorLike, outputs: TensorLike) -> Tensor:
    """Multiplies `gradients` by 1.0507 where `outputs >= 0`, and else by `outputs + 1.7581`.

    Example:
        >>> tfops.selu_grad([1.0, 1.0, 1.0], [-1.0, 0.0, torch.nan])
        tensor([0.7581, 1.0507,    nan])
    """
    return _ops.SELU_GRAD(gradients, outputs)


def leaky_relu_grad(
    gradients: TensorLike, features: TensorLike, alpha: Number = _ops.ALPHA
) -> Tensor:
    """Returns `gradients` where `features` is positive, and else `gradients * alpha`.

    Example:
        >>> tfops.leaky_relu_grad([5.0, 5.0, 5.0], [-1.0, 0.0, 1.0])
        tensor([1., 1., 5.])
    """
    return _ops.LEAKY_RELU_GRAD(gradients, features, as_float("leaky_relu_grad", "alpha", alpha))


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
    if data_format == "NHWC" and (out := _ops.attempt_bias_add_grad(out_backprop)) is not None:
        return out
    data_format = "NHWC" if data_format is None else as_text(op, "data_format", data_format)
    return _ops.BIAS_ADD_GRAD(as_tensor(op, "out_backprop", out_backprop), data_format)

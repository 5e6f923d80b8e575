"""Functions of two tensors, which broadcast. A number or list takes the other's dtype."""

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import TensorLike
from torch_tfops.elementwise._forward_primitives import Power
from torch_tfops.elementwise._operands import INEXACT, INTEGERS, SIGNED, binary


def pow(x: TensorLike, y: TensorLike) -> Tensor:
    """Returns `x ** y`. For integers, a negative `y` is an error.

    The derivative in `x` is `y * x ** (y - 1)` everywhere, so it is NaN at `0 ** 0`. That in `y`
    takes the logarithm of a real `x <= 0` to be 0.

    Example:
        >>> tfops.pow([[2.0], [-torch.inf]], [3.0, 0.5])
        tensor([[8.0000, 1.4142],
                [  -inf,    inf]])
    """
    return _POW(x, y)


def realdiv(x: TensorLike, y: TensorLike) -> Tensor:
    """Returns `x / y`, for floats or complex numbers.

    Example:
        >>> tfops.realdiv([1.0, 0.0], 0)
        tensor([inf, nan])
    """
    return _REALDIV(x, y)


def right_shift(x: TensorLike, y: TensorLike) -> Tensor:
    """Shifts the integers `x` right by `y` bits, keeping the sign.

    `y` is clamped to the range from 0 to one less than the number of bits.

    Example:
        >>> tfops.right_shift([100, 100, -100], [2, -1, 99])
        tensor([ 25, 100,  -1])
    """
    return _RIGHT_SHIFT(x, y)


def squared_difference(x: TensorLike, y: TensorLike) -> Tensor:
    """Returns `abs(x - y) ** 2`, in the dtype of `x` even if that is complex.

    Example:
        >>> tfops.squared_difference([1 + 1j, 4 + 5j], 1 + 1j)
        tensor([ 0.+0.j, 25.+0.j])
    """
    return _SQUARED_DIFFERENCE(x, y)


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


_XY = "x", "y"
_POW = binary("pow", _XY, SIGNED, Power.op, broadcasts=True)
_REALDIV = binary("realdiv", _XY, INEXACT, torch.div, broadcasts=True)
_RIGHT_SHIFT = binary("right_shift", _XY, INTEGERS, _right_shift, broadcasts=True)
_SQUARED_DIFFERENCE = binary(
    "squared_difference", _XY, SIGNED, _squared_difference, broadcasts=True
)

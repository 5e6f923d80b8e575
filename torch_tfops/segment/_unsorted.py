"""The unsorted segment reductions: Python functions, and the torch ops that they call."""

import functools
from collections.abc import Callable

from torch import Tensor

from torch_tfops._core.arguments import (
    Number,
    Size,
    TensorLike,
    as_number,
)
from torch_tfops._core.registry import composite
from torch_tfops.segment import _checks
from torch_tfops.segment._arguments import with_ids
from torch_tfops.segment._primitives import Reduce


def unsorted_segment_sum(data: TensorLike, segment_ids: TensorLike, num_segments: Size) -> Tensor:
    """Sums the rows of `data` that share an id.

    Args:
        data: Floats, integers or complex numbers, with any strides. Integers wrap. float16 and
            bfloat16 are added in float32 and rounded once.
        segment_ids: Integers in any order, whose shape is a prefix of `data`'s. A negative id
            drops its row, which then has a gradient of exactly 0.
        num_segments: The length of the result. An id that is not below it raises IndexError.

    Returns:
        A tensor of shape `(num_segments, *data.shape[segment_ids.ndim:])`. Empty segments are 0.

    Example:
        >>> tfops.unsorted_segment_sum(torch.tensor([2, 9, 4, 5]), [0, -1, 1, 0], 3)
        tensor([7, 4, 0])
    """
    return _SUM(*with_ids("unsorted_segment_sum", data, segment_ids, num_segments))


def unsorted_segment_mean(data: TensorLike, segment_ids: TensorLike, num_segments: Size) -> Tensor:
    """Averages the rows of `data` that share an id. See `unsorted_segment_sum` for the arguments.

    Empty segments are 0, and dropped rows are not counted. Integers are summed in 64 bits; 8- and
    16-bit ones give float32, and wider ones float64.

    Example:
        >>> tfops.unsorted_segment_mean(torch.tensor([-4.0, -6.0, -1.0]), [0, 0, 2], 3)
        tensor([-5.,  0., -1.])
    """
    return _MEAN(*with_ids("unsorted_segment_mean", data, segment_ids, num_segments))


def unsorted_segment_sqrt_n(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> Tensor:
    """Divides each segment's sum by the square root of its number of rows.

    This is `unsorted_segment_mean` in every other way, except that `data` must be real.

    Example:
        >>> tfops.unsorted_segment_sqrt_n(torch.tensor([1.0, 2.0, 3.0, 4.0]), [1, 1, 1, 1], 2)
        tensor([0., 5.])
    """
    return _SQRT_N(*with_ids("unsorted_segment_sqrt_n", data, segment_ids, num_segments))


def unsorted_segment_prod(data: TensorLike, segment_ids: TensorLike, num_segments: Size) -> Tensor:
    """Multiplies the rows of `data` that share an id. See `unsorted_segment_sum` for the arguments.

    Empty segments are 1. Derivatives of every order are right with any number of zeros, and
    complex gradients are conjugated, as torch's are.

    Example:
        >>> data = torch.tensor([4.0, 0.0, 5.0], requires_grad=True)
        >>> tfops.unsorted_segment_prod(data, [0, 0, 0], 1).backward()
        >>> data.grad
        tensor([ 0., 20.,  0.])
    """
    return _PROD(*with_ids("unsorted_segment_prod", data, segment_ids, num_segments))


def unsorted_segment_max(
    data: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size,
    *,
    empty_value: Number | None = None,
) -> Tensor:
    """Takes the largest of the rows that share an id. See `unsorted_segment_sum` for the arguments.

    `data` must be real. Ties share the gradient equally. A NaN makes its segment NaN, with no
    gradient. A segment that holds only -inf gives the dtype's lowest finite value.

    Args:
        empty_value: The result for segments with no rows; by default, the lowest finite value.

    Example:
        >>> data = torch.tensor([-4.0, -6.0, -1.0])
        >>> tfops.unsorted_segment_max(data, [0, 0, 2], 3, empty_value=0)
        tensor([-4.,  0., -1.])
    """
    return _extremum(_MAX, "unsorted_segment_max", data, segment_ids, num_segments, empty_value)


def unsorted_segment_min(
    data: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size,
    *,
    empty_value: Number | None = None,
) -> Tensor:
    """Takes the smallest of the rows that share an id. This mirrors `unsorted_segment_max`.

    A segment that holds only +inf gives the dtype's highest finite value. So does one with no
    rows, unless `empty_value` is given.

    Example:
        >>> tfops.unsorted_segment_min(torch.tensor([4, 6, 1], dtype=torch.int8), [0, 0, 2], 3)
        tensor([  4, 127,   1], dtype=torch.int8)
    """
    return _extremum(_MIN, "unsorted_segment_min", data, segment_ids, num_segments, empty_value)


def _extremum(
    op: Callable[..., Tensor],
    name: str,
    data: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size,
    empty_value: Number | None,
) -> Tensor:
    arguments = with_ids(name, data, segment_ids, num_segments)
    if empty_value is None:
        return op(*arguments)
    return op(*arguments, empty_value=as_number(name, "empty_value", empty_value))


def _reduce(
    reduction: str,
    data: Tensor,
    segment_ids: Tensor,
    num_segments: int,
    *,
    empty_value: float | None = None,
) -> Tensor:
    rows, ids = _checks.unsorted_rows(reduction, data, segment_ids, num_segments)
    fill = None
    if empty_value is not None:
        fill = _checks.fill_for(_checks.op_name(reduction), data, empty_value)
    return Reduce.op(rows, ids, num_segments, reduction, fill)


def _define(reduction: str, options: str = "") -> Callable[..., Tensor]:
    arguments = f"Tensor data, Tensor segment_ids, SymInt num_segments{options}"
    schema = f"unsorted_segment_{reduction}({arguments}) -> Tensor"
    return composite(schema, functools.partial(_reduce, reduction))


_SUM = _define("sum")
_MEAN = _define("mean")
_SQRT_N = _define("sqrt_n")
_PROD = _define("prod")
_MAX = _define("max", ", *, Scalar? empty_value=None")
_MIN = _define("min", ", *, Scalar? empty_value=None")

"""The unsorted segment functions. They only put their arguments in order for the ops."""

from torch import Tensor

from torch_tfops._core.arguments import Number, Size, TensorLike
from torch_tfops.segment._arguments import as_empty_value, with_ids
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._rows import _ops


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
    return _call("sum", data, segment_ids, num_segments)


def unsorted_segment_mean(data: TensorLike, segment_ids: TensorLike, num_segments: Size) -> Tensor:
    """Averages the rows of `data` that share an id. See `unsorted_segment_sum` for the arguments.

    Empty segments are 0, and dropped rows are not counted. Integers are summed in 64 bits; 8- and
    16-bit ones give float32, and wider ones float64.

    Example:
        >>> tfops.unsorted_segment_mean(torch.tensor([-4.0, -6.0, -1.0]), [0, 0, 2], 3)
        tensor([-5.,  0., -1.])
    """
    return _call("mean", data, segment_ids, num_segments)


def unsorted_segment_sqrt_n(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> Tensor:
    """Divides each segment's sum by the square root of its number of rows.

    This is `unsorted_segment_mean` in every other way, except that `data` must be real.

    Example:
        >>> tfops.unsorted_segment_sqrt_n(torch.tensor([1.0, 2.0, 3.0, 4.0]), [1, 1, 1, 1], 2)
        tensor([0., 5.])
    """
    return _call("sqrt_n", data, segment_ids, num_segments)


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
    return _call("prod", data, segment_ids, num_segments)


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
    return _call("max", data, segment_ids, num_segments, empty_value)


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
    return _call("min", data, segment_ids, num_segments, empty_value)


def unsorted_segment_softmax(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> Tensor:
    """Takes the softmax of each column over the rows that share an id.

    The result has the shape of `data`, which must be floats. See `unsorted_segment_sum` for the
    other arguments. A dropped row is 0, and so is a segment of only -inf; neither gets a gradient.
    Rows of +inf share their segment equally. A NaN makes its segment NaN.

    Example:
        >>> scores = torch.tensor([1000.0, 1000.0, -torch.inf, 5.0])
        >>> tfops.unsorted_segment_softmax(scores, [0, 0, 1, -1], 2)
        tensor([0.5000, 0.5000, 0.0000, 0.0000])
    """
    return _call("softmax", data, segment_ids, num_segments)


def unsorted_segment_logsumexp(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> Tensor:
    """Takes `log(sum(exp(data)))` over the rows that share an id, without overflow.

    `data` must be floats. See `unsorted_segment_sum` for the other arguments. A segment that is
    empty or holds only -inf gives -inf. The gradient is `unsorted_segment_softmax`.

    Example:
        >>> tfops.unsorted_segment_logsumexp(torch.tensor([1000.0, 1000.0]), [0, 0], 2)
        tensor([1000.6932,      -inf])
    """
    return _call("logsumexp", data, segment_ids, num_segments)


def unsorted_segment_argmax(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> Tensor:
    """Finds the row that holds each segment's largest value, in each column.

    `data` must be real. See `unsorted_segment_sum` for the other arguments. The result is int64,
    and counts rows as positions in the flattened ids. The first row wins a tie, the first NaN wins
    over any number, and an empty segment gives -1.

    Example:
        >>> tfops.unsorted_segment_argmax(torch.tensor([3, 8, 5, 8]), [0, 0, 1, 0], 3)
        tensor([ 1,  2, -1])
    """
    return _call("argmax", data, segment_ids, num_segments)


def unsorted_segment_argmin(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> Tensor:
    """Finds the row that holds each segment's smallest value. See `unsorted_segment_argmax`.

    Example:
        >>> tfops.unsorted_segment_argmin(torch.tensor([3, 8, 5, 3]), [0, 0, 1, 0], 3)
        tensor([ 0,  2, -1])
    """
    return _call("argmin", data, segment_ids, num_segments)


def _call(
    reduction: str,
    data: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size,
    empty_value: Number | None = None,
) -> Tensor:
    out = _ops.attempt(reduction, data, segment_ids, num_segments) if empty_value is None else None
    if out is not None:
        return out
    op = op_name(reduction)
    options = {} if empty_value is None else {"empty_value": as_empty_value(op, empty_value)}
    return _ops.UNSORTED[reduction](*with_ids(op, data, segment_ids, num_segments), **options)

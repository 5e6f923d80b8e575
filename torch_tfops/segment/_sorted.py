"""The segment reductions for sorted ids: Python functions, and the torch ops that they call."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import INT64_MAX, Number, Size, TensorLike
from torch_tfops._core.registry import composite
from torch_tfops.segment import _checks
from torch_tfops.segment._arguments import as_empty_value, with_sorted_ids
from torch_tfops.segment._edges import Edges
from torch_tfops.segment._gather_primitives import Gather
from torch_tfops.segment._gathering import reduce_edges, segment_sizes
from torch_tfops.segment._ids import SortedEnds
from torch_tfops.segment._products import per_row


def segment_sum(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size | None = None
) -> Tensor:
    """Sums the runs of rows of `data` that share an id.

    Args:
        data: Floats, integers or complex numbers, with any strides. Integers wrap. float16 and
            bfloat16 are added in float32 and rounded once.
        segment_ids: One integer for each row. They must not be negative, and must not decrease.
        num_segments: The length of the result; by default the last id plus one, which makes a GPU
            wait and gives a compiled graph a symbolic size. Meta tensors and vmap over the ids
            need it.

    Returns:
        A tensor of shape `(num_segments, *data.shape[1:])`. Empty segments are 0.

    Example:
        >>> tfops.segment_sum(torch.tensor([1, 2, 4]), [0, 0, 2])
        tensor([3, 0, 4])
    """
    return _SUM(*with_sorted_ids("segment_sum", data, segment_ids, num_segments))


def segment_mean(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size | None = None
) -> Tensor:
    """Averages the runs of rows that share an id. See `segment_sum` for the arguments.

    Empty segments are 0. Integers are summed in 64 bits, and their mean is truncated towards zero
    and keeps their dtype.

    Example:
        >>> tfops.segment_mean(torch.tensor([-4, -7, -1]), [0, 0, 2])
        tensor([-5,  0, -1])
    """
    return _MEAN(*with_sorted_ids("segment_mean", data, segment_ids, num_segments))


def segment_prod(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size | None = None
) -> Tensor:
    """Multiplies the runs of rows that share an id. See `segment_sum` for the arguments.

    Empty segments are 1. Derivatives are those of `unsorted_segment_prod`.

    Example:
        >>> tfops.segment_prod(torch.tensor([3, 2, 4]), [0, 0, 2])
        tensor([6, 1, 4])
    """
    return _PROD(*with_sorted_ids("segment_prod", data, segment_ids, num_segments))


def segment_max(
    data: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size | None = None,
    *,
    empty_value: Number | None = None,
) -> Tensor:
    """Takes the largest of each run of rows that share an id. See `segment_sum` for the arguments.

    `data` must be real. Ties share the gradient equally. A NaN makes its segment NaN, with no
    gradient. A segment that holds only -inf gives -inf.

    Args:
        empty_value: The result for segments with no rows; by default 0.

    Example:
        >>> tfops.segment_max(torch.tensor([-4.0, -6.0, -1.0]), [0, 0, 2])
        tensor([-4.,  0., -1.])
    """
    arguments = with_sorted_ids("segment_max", data, segment_ids, num_segments)
    return _MAX(*arguments, empty_value=as_empty_value("segment_max", empty_value))


def segment_min(
    data: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size | None = None,
    *,
    empty_value: Number | None = None,
) -> Tensor:
    """Takes the smallest of each run of rows that share an id. This mirrors `segment_max`.

    Example:
        >>> tfops.segment_min(torch.tensor([4, 6, 1]), [0, 0, 2], 4, empty_value=-1)
        tensor([ 4, -1,  1, -1])
    """
    arguments = with_sorted_ids("segment_min", data, segment_ids, num_segments)
    return _MIN(*arguments, empty_value=as_empty_value("segment_min", empty_value))


def sorted_gather(
    op: str, data: Tensor, indices: Tensor | None, ids: Tensor, num_segments: int | None
) -> Gather:
    ids = _checks.integer_vector(op, "segment_ids", ids, data.device)
    if indices is None:
        _checks.check_length(op, "data", data, ids)
    else:
        indices = _checks.integer_vector(op, "indices", indices, data.device)
        _checks.check_length(op, "indices", indices, ids)
    _checks.check_num_segments(op, num_segments, math.prod(data.shape[1:]) * data.itemsize)
    ends = SortedEnds.op(ids, num_segments, op)
    return Gather(op, Edges(indices, ids, None, ends), ends.shape[0])


def _reduce(
    reduction: str,
    data: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    *,
    empty_value: float | None = None,
) -> Tensor:
    op = f"segment_{reduction}"
    _checks.check_data(op, data, _checks.DTYPES[reduction])
    gather = sorted_gather(op, data, None, segment_ids, num_segments)
    if reduction == "mean" and data.dtype in dtypes.INTEGERS:
        return _truncated_mean(gather, data)
    return reduce_edges(gather, data, None, reduction, empty_value)


def _truncated_mean(gather: Gather, data: Tensor) -> Tensor:
    sums = gather.reduce(data.long())
    sizes = per_row(segment_sizes(gather).clamp(min=1), sums)
    if data.dtype != torch.uint64:
        return sums.div(sizes, rounding_mode="trunc").to(data.dtype)
    # Torch cannot divide uint64, so divide half of it, and correct the last bit.
    quotients = (sums.bitwise_right_shift(1) & INT64_MAX) // sizes * 2  # DTensor's >> is wrong
    return (quotients + (sums - quotients * sizes >= sizes)).to(data.dtype)


def _define(reduction: str, options: str = "") -> Callable[..., Tensor]:
    arguments = f"Tensor data, Tensor segment_ids, SymInt? num_segments=None{options}"
    schema = f"segment_{reduction}({arguments}) -> Tensor"
    return composite(schema, functools.partial(_reduce, reduction))


_SUM = _define("sum")
_MEAN = _define("mean")
_PROD = _define("prod")
_MAX = _define("max", ", *, Scalar? empty_value=None")
_MIN = _define("min", ", *, Scalar? empty_value=None")

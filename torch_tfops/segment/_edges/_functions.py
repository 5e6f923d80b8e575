"""The sorted and sparse functions. They only put their arguments in order for the ops."""

from torch import Tensor

from torch_tfops._core.arguments import Number, Size, TensorLike, as_indices
from torch_tfops.segment._arguments import as_empty_value, as_weights, with_sorted_ids
from torch_tfops.segment._edges import _ops
from torch_tfops.segment._edges._attempts import attempt_sorted
from torch_tfops.segment._edges._sparse_primitives import SortedLookup

_SPARSE_NAMES = {reduction: f"sparse_segment_{reduction}" for reduction in _ops.SPARSE}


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
    return _sorted("sum", data, segment_ids, num_segments)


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
    return _sorted("mean", data, segment_ids, num_segments)


def segment_prod(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size | None = None
) -> Tensor:
    """Multiplies the runs of rows that share an id. See `segment_sum` for the arguments.

    Empty segments are 1. Derivatives are those of `unsorted_segment_prod`.

    Example:
        >>> tfops.segment_prod(torch.tensor([3, 2, 4]), [0, 0, 2])
        tensor([6, 1, 4])
    """
    return _sorted("prod", data, segment_ids, num_segments)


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
    return _sorted("max", data, segment_ids, num_segments, empty_value)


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
    return _sorted("min", data, segment_ids, num_segments, empty_value)


def sparse_segment_sum(
    data: TensorLike,
    indices: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size | None = None,
    *,
    weights: TensorLike | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    """Computes `segment_sum(data[indices] * weights, segment_ids)` without building those rows.

    Args:
        data: The table: floats or integers.
        indices: A row of `data` for each id. One outside the table raises IndexError.
        segment_ids, num_segments: As for `segment_sum`. Empty segments are 0.
        weights: A differentiable factor for each index, for floating-point `data`. More dimensions
            line up with the leading ones of a row, and broadcast against them in both directions.
        sparse_gradient: Whether `data` gets a coalesced sparse gradient, whose cost does not grow
            with the table. That serves first-order, unbatched reverse mode only.

    Example:
        >>> table = torch.tensor([[10.0], [20.0]])
        >>> tfops.sparse_segment_sum(table, [0, 1, 1], [0, 0, 1], weights=[3, 4, 0.5])
        tensor([[110.],
                [ 10.]])
    """
    return _sparse("sum", data, indices, segment_ids, num_segments, weights, sparse_gradient)


def sparse_segment_mean(
    data: TensorLike,
    indices: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size | None = None,
    *,
    weights: TensorLike | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    """Divides `sparse_segment_sum` by the number of indices, or by the sum of their weights.

    `data` must be floats. A segment that is empty, or whose weights add up to 0, gives 0.

    Example:
        >>> tfops.sparse_segment_mean(torch.tensor([10.0, 20.0]), [0, 1], [0, 0], weights=[3, 4])
        tensor([15.7143])
    """
    return _sparse("mean", data, indices, segment_ids, num_segments, weights, sparse_gradient)


def sparse_segment_sqrt_n(
    data: TensorLike,
    indices: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size | None = None,
    *,
    weights: TensorLike | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    """Divides `sparse_segment_sum` by the root of the number of indices, or by the weights' norm.

    `data` must be floats. A segment that is empty, or whose weights are all 0, gives 0.

    Example:
        >>> tfops.sparse_segment_sqrt_n(torch.tensor([10.0, 20.0]), [0, 1], [0, 0], weights=[3, 4])
        tensor([22.])
    """
    return _sparse("sqrt_n", data, indices, segment_ids, num_segments, weights, sparse_gradient)


def _sorted(
    reduction: str,
    data: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size | None,
    empty_value: Number | None = None,
) -> Tensor:
    op = f"segment_{reduction}"
    out = attempt_sorted(op, data, None, None, segment_ids, num_segments, reduction)
    if out is not None:
        return out
    options = {} if empty_value is None else {"empty_value": as_empty_value(op, empty_value)}
    return _ops.SORTED[reduction](*with_sorted_ids(op, data, segment_ids, num_segments), **options)


def _sparse(
    reduction: str,
    data: TensorLike,
    indices: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size | None,
    weights: TensorLike | None,
    sparse_gradient: bool,
) -> Tensor:
    op, out = _SPARSE_NAMES[reduction], None
    if weights is None:
        given = data, indices, segment_ids, num_segments
        out = SortedLookup.attempt(*given, reduction, sparse_gradient, op)
    elif indices is not None and sparse_gradient is False:
        out = attempt_sorted(op, data, weights, indices, segment_ids, num_segments, reduction)
    if out is not None:
        return out
    table, ids, count = with_sorted_ids(op, data, segment_ids, num_segments)
    return _ops.SPARSE[reduction](
        table,
        as_indices(op, "indices", indices, table.device),
        ids,
        count,
        weights=as_weights(op, weights, table),
        sparse_gradient=bool(sparse_gradient),
    )

"""The functions that take a `Segments`. They only put their arguments in order for the ops."""

from torch import Tensor

from torch_tfops._core.arguments import (
    Number,
    Size,
    TensorLike,
    as_indices,
    as_size,
    as_tensor,
    as_text,
)
from torch_tfops.segment._arguments import as_empty_value, as_weights, with_sorted_ids
from torch_tfops.segment._edges import _ops
from torch_tfops.segment._edges._attempts import attempt_edges
from torch_tfops.segment._ids._functions import Segments


def segment_reduce(
    data: TensorLike,
    segments: Segments,
    reduce: str,
    *,
    indices: TensorLike | None = None,
    weights: TensorLike | None = None,
    empty_value: Number | None = None,
    correction: int = 0,
) -> Tensor:
    """Reduces `data[indices] * weights` over `segments`, without building those rows.

    For message passing, `data` holds the nodes, `indices` each edge's source, and `segments` each
    edge's target.

    Args:
        data: As for the `unsorted_segment_*` op of the same reduction, whose rules apply, except
            that min and max give 0 for an empty segment and may give an infinity.
        segments: The id of each row or index.
        reduce: "sum", "mean", "sqrt_n", "prod", "min", "max", "logsumexp", "argmax", "argmin",
            "var" or "std". The last two take floats; the gradient of a "std" of 0 is 0.
        indices: A row of `data` for each id; by default, the row at the id's own position. The
            index of a dropped row is never used, and may be anything.
        weights: As for `sparse_segment_sum`. A mean divides by their sum, and sqrt_n by their norm.
            Every other reduction, "var" too, takes the weighted rows as they are.
        empty_value: The result for segments with no rows.
        correction: "var" and "std" divide by the number of rows less this, so 1 gives the sample
            variance. A segment with no more rows than that gives 0.

    Example:
        >>> nodes = torch.tensor([[1.0], [10.0]])
        >>> sources, targets = [0, 1, 1], tfops.Segments([1, 0, 1], 3)
        >>> tfops.segment_reduce(nodes, targets, "max", indices=sources, weights=[30, 1, 2])
        tensor([[10.],
                [30.],
                [ 0.]])
    """
    op = "segment_reduce"
    if not isinstance(segments, Segments):
        raise TypeError(
            f"{op}: segments must be a Segments, such as Segments(segment_ids, num_segments), "
            f"got {type(segments).__name__}"
        )
    reduce = as_text(op, "reduce", reduce)
    if empty_value is None and type(correction) is int and correction == 0:
        edges = indices, segments._ids, segments._order, segments._ends
        if (out := attempt_edges(op, data, weights, edges, reduce)) is not None:
            return out
    data = as_tensor(op, "data", data)
    return _ops.GROUPED(
        data,
        segments._ids,
        segments._ends,
        segments._order,
        reduce,
        None if indices is None else as_indices(op, "indices", indices, data.device),
        as_weights(op, weights, data),
        as_empty_value(op, empty_value),
        as_size(op, "correction", correction),
    )


def segment_softmax(
    data: TensorLike, segment_ids: TensorLike | Segments, num_segments: Size | None = None
) -> Tensor:
    """Takes the softmax of each column over the rows of each segment, without sorting them.

    The result has the shape of `data`, which must be floats. A dropped row is 0, and so is a
    segment of only -inf; neither gets a gradient. Rows of +inf share their segment equally. A NaN
    makes its segment NaN.

    Args:
        segment_ids: A `Segments`, or sorted ids as for `segment_sum`.
        num_segments: As for `segment_sum`. A `Segments` has its own, so leave this out.

    Example:
        >>> tfops.segment_softmax(torch.tensor([1000.0, 5.0, 1000.0]), tfops.Segments([0, 1, 0], 2))
        tensor([0.5000, 1.0000, 0.5000])
    """
    return _softmax("segment_softmax", data, segment_ids, num_segments)


def segment_log_softmax(
    data: TensorLike, segment_ids: TensorLike | Segments, num_segments: Size | None = None
) -> Tensor:
    """Takes the logarithm of `segment_softmax`, and stays finite where that would underflow.

    A row of -inf gives -inf. So does a dropped row, which gets no gradient.

    Example:
        >>> tfops.segment_log_softmax(torch.tensor([0.0, -200.0, 5.0]), [0, 0, 1])
        tensor([   0., -200.,    0.])
    """
    return _softmax("segment_log_softmax", data, segment_ids, num_segments)


def _softmax(op: str, data: TensorLike, ids: TensorLike | Segments, count: Size | None) -> Tensor:
    if not isinstance(ids, Segments):
        return _ops.SOFTMAX[op](*with_sorted_ids(op, data, ids, count))
    if count is not None:
        raise ValueError(f"{op}: a Segments has its own num_segments, so leave it out; got {count}")
    return _ops.SOFTMAX[op](as_tensor(op, "data", data), ids._ids, None, ids._ends, ids._order)

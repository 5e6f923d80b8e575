"""The sparse segment reductions, which look rows up as they reduce them, and their torch ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import Size, TensorLike, as_indices
from torch_tfops._core.registry import composite
from torch_tfops._core.tracing import call_outside_the_graph, is_exporting
from torch_tfops.segment import _checks
from torch_tfops.segment._arguments import as_weights, with_sorted_ids
from torch_tfops.segment._gathering import as_heads, reduce_edges, weighted_form
from torch_tfops.segment._sorted import sorted_gather
from torch_tfops.segment._sparse_gradient import SparseLookup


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
            must match the leading ones of a row, and give each part of the row its own factor.
        sparse_gradient: Whether `data` gets a coalesced sparse gradient, whose cost does not grow
            with the table. That serves first-order, unbatched reverse mode only, and under
            `torch.compile` it breaks the graph.

    Example:
        >>> table = torch.tensor([[10.0], [20.0]])
        >>> tfops.sparse_segment_sum(table, [0, 1, 1], [0, 0, 1], weights=[3, 4, 0.5])
        tensor([[110.],
                [ 10.]])
    """
    return _call(_SUM, "sum", data, indices, segment_ids, num_segments, weights, sparse_gradient)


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
    return _call(_MEAN, "mean", data, indices, segment_ids, num_segments, weights, sparse_gradient)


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
    return _call(
        _SQRT_N, "sqrt_n", data, indices, segment_ids, num_segments, weights, sparse_gradient
    )


def _call(
    op: Callable[..., Tensor],
    reduction: str,
    data: TensorLike,
    indices: TensorLike,
    segment_ids: TensorLike,
    num_segments: Size | None,
    weights: TensorLike | None,
    sparse_gradient: bool,
) -> Tensor:
    name = f"sparse_segment_{reduction}"
    table, ids, count = with_sorted_ids(name, data, segment_ids, num_segments)
    arguments = table, as_indices(name, "indices", indices, table.device), ids, count
    options: dict[str, Any] = {
        "weights": as_weights(name, weights, table),
        "sparse_gradient": bool(sparse_gradient),
    }
    if sparse_gradient and table.requires_grad and torch.is_grad_enabled() and _is_compiling():
        reason = "sparse_gradient=True: a compiled graph cannot return a sparse gradient"
        return call_outside_the_graph(reason, op, *arguments, **options)
    return op(*arguments, **options)


def _is_compiling() -> bool:
    return torch.compiler.is_dynamo_compiling() and not is_exporting()


def _reduce(
    reduction: str,
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    *,
    weights: Tensor | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    op = f"sparse_segment_{reduction}"
    _checks.check_data(op, data, dtypes.REALS if reduction == "sum" else dtypes.FLOATS)
    gather = sorted_gather(op, data, indices, segment_ids, num_segments)
    weights = as_heads(gather, data, weights)
    if not sparse_gradient:
        return reduce_edges(gather, data, weights, reduction)
    if weights is not None:
        gather, weights, reduction = weighted_form(gather, weights, reduction)
    edges = gather.edges
    return SparseLookup.op(data, weights, edges.indices, edges.ids, edges.ends, reduction, op)


def _define(reduction: str) -> Callable[..., Tensor]:
    schema = (
        f"sparse_segment_{reduction}(Tensor data, Tensor indices, Tensor segment_ids, "
        "SymInt? num_segments=None, *, Tensor? weights=None, bool sparse_gradient=False) -> Tensor"
    )
    return composite(schema, functools.partial(_reduce, reduction))


_SUM = _define("sum")
_MEAN = _define("mean")
_SQRT_N = _define("sqrt_n")

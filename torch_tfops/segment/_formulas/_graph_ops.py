"""The ops behind the layers of `pyg`. Exported programs name them, so their schemas last.

Each ends with a graph: the source and target of each edge, the `ends` and `order` that
`segments_from_ids` gave for the targets, and optionally those for the sources, which spare the
gradient a sort. With those, an edge whose target is negative must have a negative source too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.composite import composite
from torch_tfops.segment import _checks
from torch_tfops.segment._edges._gathering import segment_sizes
from torch_tfops.segment._edges._primitives import Gather
from torch_tfops.segment._edges._terms import Edges, Gate
from torch_tfops.segment._formulas._primitives import sum_onto
from torch_tfops.segment._formulas._terms import Formula
from torch_tfops.segment._formulas._weights import reduce_weighted
from torch_tfops.segment._rows._products import per_row

_GRAPH = (
    "Tensor? sources, Tensor targets, Tensor ends, Tensor order, "
    "Tensor? source_ends, Tensor? source_order"
)
_REDUCTIONS = "sum", "mean", "prod", "min", "max"


def _reduce(gather: Gather, data: Tensor, weights: Tensor | None, reduction: str) -> Tensor:
    """`segment_reduce`, except that a mean divides by the number of edges, and dtypes promote."""
    if reduction not in _REDUCTIONS:
        names = ", ".join(_REDUCTIONS)
        raise ValueError(f"{gather.op}: reduce must be one of {names}, got {reduction!r}")
    if weights is None:
        return reduce_weighted(gather, data, None, reduction)
    data = dtypes.cast(data, torch.promote_types(data.dtype, weights.dtype))
    if reduction != "mean":
        return reduce_weighted(gather, data, weights, reduction)
    return _averaged(gather, reduce_weighted(gather, data, weights, "sum"))


def _dot(gather: Gather, data: Tensor, by_target: Tensor) -> Tensor:
    """For each edge and head, the dot product of its row of `data` with its target's."""
    dtype, (rows, queries) = _operands(gather, data, by_target)
    heads = queries.shape[1]
    if gather.edges.indices is not None:
        return dtypes.cast(gather.dot(rows, queries, heads), dtype)
    # Read through indices, since backward would multiply an edge factor by the edge's gradient,
    # and so build another row for each edge.
    gather, products = gather.through_indices(), Formula(index_factor=rows, id_factor=queries)
    return dtypes.cast(sum_onto("edge", products, gather, heads, 1).squeeze(2), dtype)


def _additive_scores(
    gather: Gather,
    data: Tensor,
    by_target: Tensor | None,
    by_edge: Tensor | None,
    coefficients: Tensor | None,
    slope: float,
) -> Tensor:
    """For each edge and head, the sum of `coefficients * leaky_relu(the three rows' sum)`."""
    dtype, (*terms, factors) = _operands(gather, data, by_target, by_edge, coefficients)
    if factors is not None:
        factors = factors.expand(gather.num_segments, -1, -1)
    scores = Formula(None, factors, None, *terms)._replace(function="rectifier", slope=float(slope))
    return dtypes.cast(sum_onto("edge", scores, gather, data.shape[1], 1).squeeze(2), dtype)


def _reduce_rectified(gather: Gather, data: Tensor, by_edge: Tensor, mean: bool) -> Tensor:
    """Each target's sum or mean of `relu(data[source] + by_edge)`."""
    dtype, (table, rows) = _operands(gather, data, by_edge)
    messages = Formula(index_term=table, edge_term=rows, function="rectifier", slope=0.0)
    sums = sum_onto("id", messages, gather, table.shape[1], table.shape[2])
    return dtypes.cast(_averaged(gather, sums) if mean else sums, dtype)


def _averaged(gather: Gather, sums: Tensor) -> Tensor:
    return sums / per_row(segment_sizes(gather).clamp(min=1), sums)


def _operands(gather: Gather, *tensors: Tensor | None) -> tuple[torch.dtype, list[Any]]:
    """The dtype that the tensors promote to, and each tensor cast to its accumulator."""
    present = [tensor for tensor in tensors if tensor is not None]
    if {tensor.ndim for tensor in present} != {3}:
        shapes = [list(tensor.shape) for tensor in present]
        raise ValueError(f"{gather.op}: rows must be heads by width, got shapes {shapes}")
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in present})
    wide = dtypes.accumulator(dtype)
    return dtype, [None if tensor is None else dtypes.cast(tensor, wide) for tensor in tensors]


def _define(op: str, arguments: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(data: Tensor, *args: Any) -> Tensor:
        *rest, sources, targets, ends, order, source_ends, source_order = args
        _checks.check_data(op, data, dtypes.FLOATS)
        name, by_edge = ("data", data) if sources is None else ("sources", sources)
        _checks.check_length(op, name, by_edge, targets, "targets")
        back = (None, None) if sources is None else (source_order, source_ends)
        gather = Gather(op, Edges(sources, targets, order, ends), ends.shape[0], Gate(), *back)
        return function(gather, data, *rest)

    return composite(f"{op}(Tensor data, {arguments}, {_GRAPH}) -> Tensor", call)


REDUCE = _define("graph_reduce", "Tensor? weights, str reduce", _reduce)
DOT = _define("graph_dot", "Tensor by_target", _dot)
ADDITIVE_SCORES = _define(
    "graph_additive_scores",
    "Tensor? by_target, Tensor? by_edge, Tensor? coefficients, float negative_slope",
    _additive_scores,
)
REDUCE_RECTIFIED = _define("graph_reduce_rectified", "Tensor by_edge, bool mean", _reduce_rectified)

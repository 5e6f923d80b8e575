"""The primitives that reduce rows of a table without copying them. `_terms.py` defines the terms.

A weighted sum is linear in the table and in the weights. Its transpose in the table is the same op
on the transposed edges, and its transpose in the weights is `GatherDot`. The derivatives of min and
max are those same ops behind a gate.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.primitive import Grads, Needs, Primitive
from torch_tfops._core.rules import total
from torch_tfops._dtensor.rules import Shards
from torch_tfops._torch.tracing import may_be_differentiated
from torch_tfops.segment._edges import _portable, _sharding
from torch_tfops.segment._edges._batching import EdgeBatch, is_one_head
from torch_tfops.segment._edges._portable import by_head, scaled
from torch_tfops.segment._edges._products import vjp_by_tables
from torch_tfops.segment._edges._terms import Edges, Gate
from torch_tfops.segment._ids._primitives import ROW, checked_rows
from torch_tfops.segment._rows._batching import member_size
from torch_tfops.segment._rows._primitives import (
    LINEAR,
    Add,
    Reduce,
    ReduceJvp,
    ReduceVjp,
    Spread,
    point,
    reduce_across,
)
from torch_tfops.segment._rows._products import per_row

EDGES = "Tensor? indices, Tensor ids, Tensor? order, Tensor? ends"
BACK = "Tensor? back_order, Tensor? back_ends"
_GATE = "Tensor? by_index, Tensor? index_weights, Tensor? by_id, Tensor? id_weights"
_NO_GATE = Gate()


class Gather(NamedTuple):
    """All the arguments of a gather primitive but the table and the weights."""

    op: str  # the public name, for errors
    edges: Edges
    num_segments: int
    gate: Gate = _NO_GATE
    # A grouping of the indices, which spares the gradient a sort. With one, a dropped edge's index
    # must be negative.
    back_order: Tensor | None = None
    back_ends: Tensor | None = None

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The run of arguments that `GatherReduce` and `GatherDot` share."""
        return *self.edges, *self.gate, self.back_order, self.back_ends

    def reduce(
        self,
        table: Tensor,
        weights: Tensor | None = None,
        reduction: str = "sum",
        fill: Tensor | None = None,
    ) -> Tensor:
        count = self.num_segments
        return GatherReduce.op(table, weights, count, *self.arguments, reduction, fill, self.op)

    def dot(self, table: Tensor, by_segment: Tensor, heads: int) -> Tensor:
        return GatherDot.op(table, by_segment, heads, *self.arguments, self.op)

    def transposed(self, rows: int) -> "Gather":
        """The same edges, from the segments back to a table of so many rows."""
        edges = self.edges.transposed(self.back_order, self.back_ends)
        return Gather(self.op, edges, rows, self.gate.transposed())

    def through_indices(self) -> "Gather":
        """The same call, with indices even where each edge carries the row at its own position."""
        if self.edges.indices is not None:
            return self
        indices = torch.arange(self.edges.ids.shape[0], device=self.edges.ids.device)
        return self._replace(edges=self.edges._replace(indices=indices))

    def of_own_rows(self) -> "Gather":
        """The same segments, where each edge carries the row at its own position."""
        return Gather(self.op, self.edges._replace(indices=None), self.num_segments)

    def on_shard(self, shards: Shards) -> "Gather":
        """The call on this rank's edges. A grouping of all the ids serves only if it is sorted."""
        indices, ids, order, ends = edges = self.edges
        if ROW in shards.sizes and ends is not None and order is None:
            edges = Edges(indices, ids, None, (ends - shards.start(ROW)).clamp(0, ids.shape[0]))
        elif ROW in shards.sizes:
            edges = Edges(indices, ids)
        return Gather(self.op, edges, self.num_segments, self.gate)


class GatherReduce(Primitive):
    """Reduces each segment's weighted rows of `data`.

    Min and max start from infinity. Weights and gates need indices, and a reduction that is not an
    average.
    """

    schema = (
        f"_segment_gather_reduce(Tensor data, Tensor? weights, SymInt num_segments, {EDGES}, "
        f"{_GATE}, {BACK}, str reduction, Tensor? empty_value, str op) -> Tensor result"
    )
    portable = staticmethod(_portable.reduce)
    sharding = staticmethod(_sharding.reduce_layout)
    attempt_dtypes = dtypes.FLOATS
    data: Tensor
    data_rows: int
    weights: Any
    gather: Gather
    reduction: str
    result: Tensor

    @staticmethod
    def fake(table: Tensor, *, ids: Tensor, num_segments: int, reduction: str) -> Tensor:
        return Reduce.fake(table, ids, num_segments, reduction)

    @staticmethod
    def unused(table: Tensor, weights: Tensor | None, *, reduction: str) -> Collection[str]:
        if reduction not in LINEAR:
            return ()
        return ("result", "data") if weights is None else ("result",)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        table, weights, reduction, gather = self.data, self.weights, self.reduction, self.gather
        (indices, ids, _, _), dtype = gather.edges, grad.dtype
        if indices is None and reduction in LINEAR:
            return (Spread.op(grad, ids, reduction),)
        if indices is None:
            return (ReduceVjp.op(grad, *point(table, self.result, ids, reduction)),)
        if reduction == "prod":
            return _product_vjp(gather, table, weights, self.result, grad)
        if reduction in ("mean", "sqrt_n"):
            weights = averaging_weights(grad, ids, reduction)
        elif reduction != "sum":
            gather, ties = _winners(gather, table, weights, self.result)
            grad = grad / ties
        back = gather.transposed(self.data_rows) if needs.data else None
        by_table = back and dtypes.cast(back.reduce(grad, weights), dtype)
        return by_table, gather.dot(table, grad, weights.shape[1]) if needs.weights else None

    def jvp(self, d_table: Tensor | None, d_weights: Tensor | None) -> Tensor:
        table, weights, result, reduction = self.data, self.weights, self.result, self.reduction
        gather, ids = self.gather, self.gather.edges.ids
        if gather.edges.indices is None and reduction not in LINEAR:
            return ReduceJvp.op(d_table, *point(table, result, ids, reduction))
        pairs = [] if d_table is None else [(d_table, weights)]
        pairs += [] if d_weights is None else [(table, d_weights)]
        if reduction in LINEAR:
            return total([gather.reduce(x, w, reduction) for x, w in pairs])
        if reduction == "prod":
            tangent = total([messages(gather, x, w) for x, w in pairs])
            rows = messages(gather, table, weights)
            return ReduceJvp.op(tangent, *point(rows, result, ids, reduction))
        gather, ties = _winners(gather, table, weights, result)
        totals = total([gather.reduce(x.to(ties.dtype), w) for x, w in pairs])
        return (totals / ties).to(result.dtype)

    @staticmethod
    def vmap(
        info: Any,
        dims: Any,
        table: Tensor,
        weights: Any,
        *,
        gather: Gather,
        reduction: str,
        empty_value: Any,
    ) -> Any:
        if dims.empty_value is not None:
            raise ValueError(f"{gather.op}: empty_value cannot be batched")
        batch = EdgeBatch(info.batch_size, gather, dims, table, is_one_head(weights, dims.weights))
        weights = batch.weights(weights, dims.weights)
        out = batch.gather.reduce(batch.table, weights, reduction, empty_value)
        return batch.unfold(out, gather.num_segments)

    @staticmethod
    def combine(
        shards: Shards,
        table: Tensor,
        weights: Any,
        *,
        gather: Gather,
        reduction: str,
        empty_value: Any,
    ) -> Any:
        def reduce_own(rows: Tensor, how: str) -> Tensor:
            return gather.on_shard(shards).reduce(rows, weights, how)

        ids, count = gather.edges.ids, gather.num_segments
        return reduce_across(shards, reduce_own, table, ids, count, reduction, empty_value)


class GatherDot(Primitive):
    """For each edge and head, the dot product of its row of the table with that of its segment."""

    schema = (
        "_segment_gather_dot(Tensor data, Tensor by_segment, SymInt heads, Tensor indices, "
        f"Tensor ids, Tensor? order, Tensor? ends, {_GATE}, {BACK}, str op) -> Tensor"
    )
    portable = staticmethod(_portable.dot)
    sharding = staticmethod(_sharding.dot_layout)
    data: Tensor
    by_segment: Tensor
    heads: int
    gather: Gather  # without `num_segments`, which is the length of `by_segment`

    @staticmethod
    def fake(table: Tensor, *, heads: int, ids: Tensor) -> Tensor:
        return table.new_empty((ids.shape[0], heads), dtype=dtypes.accumulator(table.dtype))

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        table, by_segment = self.data, self.by_segment
        gather = self.gather._replace(num_segments=by_segment.shape[0])
        return (
            gather.transposed(table.shape[0]).reduce(by_segment, grad) if needs.data else None,
            gather.reduce(table, grad) if needs.by_segment else None,
        )

    def jvp(self, d_table: Tensor | None, d_by_segment: Tensor | None) -> Tensor:
        pairs, dot = ((d_table, self.by_segment), (self.data, d_by_segment)), self.gather.dot
        return total([dot(a, b, self.heads) for a, b in pairs if a is not None and b is not None])

    @staticmethod
    def vmap(
        info: Any, dims: Any, table: Tensor, by_segment: Tensor, heads: int, *, gather: Gather
    ) -> Any:
        gather = gather._replace(num_segments=member_size(by_segment, dims.by_segment))
        batch, size = EdgeBatch(info.batch_size, gather, dims, table, False), info.batch_size
        operands = batch.table, batch.by_id(by_segment, dims.by_segment)
        if batch.dim == 1:
            return batch.gather.dot(*operands, size * heads).unflatten(1, (size, heads)), 1
        return batch.unfold(batch.gather.dot(*operands, heads), batch.rows)

    @staticmethod
    def combine(
        shards: Shards, table: Tensor, by_segment: Tensor, heads: int, *, gather: Gather
    ) -> Any:
        (names,) = shards.layout.results
        own_heads = table.shape[1] if 1 in names else heads
        dots = gather.on_shard(shards).dot(table, by_segment, own_heads)
        summed = [dim for dim in range(1, table.ndim) if dim not in names]
        return shards.all_reduce(dots, "sum", summed)


def averaging_weights(result: Tensor, ids: Tensor, reduction: str) -> Tensor:
    """The weight of each edge that turns a sum into this mean or sqrt_n."""
    ones = result.new_ones((result.shape[0], 1), dtype=dtypes.accumulator(result.dtype))
    return Spread.op(ones, ids, reduction)


def messages(gather: Gather, table: Tensor, weights: Tensor | None) -> Tensor:
    """The row that each edge carries. Those of dropped edges mean nothing, and pass no gradient."""
    indices, ids = gather.edges[:2]
    is_dropped = ids < 0
    if indices is not None:
        indices = checked_rows(indices, ids, table.shape[0], gather.op)
        if table.dtype in dtypes.INTEGERS:  # which Spread does not take
            return torch.cat([table, table.new_zeros(1, *table.shape[1:])])[indices]
        table = Spread.op(table, torch.where(is_dropped, -1, indices), "sum")
    if weights is None:
        return table
    rows = torch.where(per_row(is_dropped, table), 0, table)
    return scaled(rows, torch.where(is_dropped.unsqueeze(1), 0, weights))


def _winners(
    gather: Gather, table: Tensor, weights: Tensor | None, result: Tensor
) -> tuple[Gather, Tensor]:
    """The gather that keeps only the winners of a min or max, and how many they are, or 1."""
    dtype = dtypes.accumulator(table.dtype)
    table, result = table.detach().to(dtype), result.detach().to(dtype)
    gather = gather._replace(
        gate=Gate(table, None if weights is None else weights.detach(), result)
    )
    ones = table.new_ones(table.shape[1:]).expand_as(table)
    return gather, gather.reduce(ones).clamp_min_(1)


def _product_vjp(
    gather: Gather, table: Tensor, weights: Tensor | None, result: Tensor, grad: Tensor
) -> Grads:
    if not may_be_differentiated(table, weights):
        back = gather.transposed(table.shape[0]).reduce
        return vjp_by_tables(gather.reduce, back, gather.edges.ids, table, weights, grad)
    ids, sources = gather.edges.ids, gather.edges.transposed().ids
    by_message = ReduceVjp.op(grad, messages(gather, table, weights), result.detach(), ids, "prod")
    by_table = Add.op(scaled(by_message, weights), sources, table.shape[0], "sum")
    if weights is None:
        return (by_table,)
    return by_table, by_head(by_message * messages(gather, table, None), weights.shape[1]).sum(2)

"""The primitives that reduce rows without first gathering them. `_terms.py` has their terms.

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
from torch_tfops._dtensor.rules import Shards
from torch_tfops._torch.tracing import may_be_differentiated
from torch_tfops.segment._edges import _portable, _sharding
from torch_tfops.segment._edges._batching import EdgeBatch, is_one_head
from torch_tfops.segment._edges._portable import by_head, scaled
from torch_tfops.segment._edges._products import vjp_by_tables
from torch_tfops.segment._edges._terms import Edges, Gate
from torch_tfops.segment._hints import Hinted, with_grouping
from torch_tfops.segment._ids._primitives import CheckedIndices
from torch_tfops.segment._rows._batching import member_size
from torch_tfops.segment._rows._primitives import (
    LINEAR,
    Add,
    Reduce,
    ReduceJvp,
    ReduceVjp,
    Spread,
    reduce_across,
)
from torch_tfops.segment._rows._products import per_row

_GATE = "Tensor? by_index, Tensor? index_weights, Tensor? by_id, Tensor? id_weights"
_NO_GATE = Gate()


class Gather(NamedTuple):
    """All but the table and the weights of a call."""

    op: str  # the public name, for errors
    edges: Edges
    num_segments: int
    gate: Gate = _NO_GATE
    # The `order` and `ends` of the indices. With them, a dropped edge's index must be negative.
    back: tuple[Any, ...] = (None, None)

    def reduce(
        self,
        table: Tensor,
        weights: Tensor | None = None,
        reduction: str = "sum",
        fill: Tensor | None = None,
    ) -> Tensor:
        args = table, weights, self.num_segments, *self.edges, *self.gate, reduction, fill, self.op
        return (
            GatherReduce.op(*args) if self.back[1] is None else TwoWayReduce.op(*args, *self.back)
        )

    def dot(self, table: Tensor, by_segment: Tensor, heads: int) -> Tensor:
        args = table, by_segment, heads, *self.edges, *self.gate, self.op
        return GatherDot.op(*args) if self.back[1] is None else TwoWayDot.op(*args, *self.back)

    def transposed(self, rows: int) -> "Gather":
        return Gather(self.op, self.edges.transposed(*self.back), rows, self.gate.transposed())

    def through_indices(self) -> "Gather":
        """The same call, with indices even where each edge carries the row at its own position."""
        if self.edges.indices is not None:
            return self
        indices = torch.arange(self.edges.ids.shape[0], device=self.edges.ids.device)
        return self._replace(edges=self.edges._replace(indices=indices))

    def of_own_rows(self) -> "Gather":
        """The same segments, where each edge carries the row at its own position."""
        return Gather(self.op, self.edges._replace(indices=None), self.num_segments)


def _gather(count: int, tensors: Any, op: str) -> Gather:
    return Gather(op, Edges(*tensors[:4]), count, Gate(*tensors[4:]))


class _Gathering(Primitive, is_base=True):
    indices: Tensor | None
    segment_ids: Tensor
    order: Tensor | None
    ends: Tensor | None
    by_index: Tensor | None
    index_weights: Tensor | None
    by_id: Tensor | None
    id_weights: Tensor | None
    caller: str

    def gather(self, count: int) -> Gather:
        edges = Edges(self.indices, self.segment_ids, self.order, self.ends)
        gate = Gate(self.by_index, self.index_weights, self.by_id, self.id_weights)
        return Gather(self.caller, edges, count, gate)


class GatherReduce(_Gathering):
    """Min and max start from infinity. Weights and gates need indices, and no average."""

    schema = (
        "_segment_gather_reduce(Tensor data, Tensor? weights, SymInt num_segments, "
        f"Tensor? indices, Tensor segment_ids, Tensor? order, Tensor? ends, {_GATE}, "
        "str reduction, Tensor? empty_value, str caller) -> Tensor result"
    )
    sharding = staticmethod(_sharding.reduce_layout)
    data: Tensor
    data_rows: int
    weights: Any
    num_segments: int
    reduction: str
    result: Tensor

    @staticmethod
    def portable(table: Tensor, weights: Tensor | None, count: int, *rest: Any) -> Tensor:
        *tensors, reduction, fill, op = rest
        _, edges, _, gate, _ = _gather(count, tensors, op)
        return _portable.reduce(table, weights, count, edges, gate, reduction, fill, op)

    @staticmethod
    def fake(table: Tensor, weights: Tensor | None, count: int, *rest: Any) -> Tensor:
        return Reduce.fake(table, rest[1], count, *rest[-3:-1])

    @staticmethod
    def unused(table: Tensor, weights: Tensor | None, *rest: Any) -> Collection[str]:
        if rest[-3] not in LINEAR:
            return ()
        return ("result", "data") if weights is None else ("result",)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        table, weights, reduction, ids = self.data, self.weights, self.reduction, self.segment_ids
        if self.indices is None and reduction in LINEAR:
            return (Spread.op(grad, ids, reduction),)
        if self.indices is None:
            return (ReduceVjp.op(grad, *self._point()),)
        gather, dtype = self.gather(self.num_segments), grad.dtype
        if reduction == "prod":
            return _product_vjp(gather, table, weights, self.result, grad)
        if reduction in ("mean", "sqrt_n"):
            weights = averaging_weights(grad, ids, reduction)
        elif reduction != "sum":
            gather, ties = _winners(gather, table, weights, self.result)
            grad = grad / ties
        back = gather.transposed(self.data_rows) if needs[0] else None
        by_table = back and dtypes.cast(back.reduce(grad, weights), dtype)
        return by_table, gather.dot(table, grad, weights.shape[1]) if needs[1] else None

    def jvp(self, d_table: Tensor | None, d_weights: Tensor | None, *_: Any) -> Tensor:
        table, weights, result, reduction = self.data, self.weights, self.result, self.reduction
        if self.indices is None and reduction not in LINEAR:
            return ReduceJvp.op(d_table, *self._point())
        gather = self.gather(self.num_segments)
        pairs = [] if d_table is None else [(d_table, weights)]
        pairs += [] if d_weights is None else [(table, d_weights)]
        if reduction in LINEAR:
            return _total([gather.reduce(x, w, reduction) for x, w in pairs])
        if reduction == "prod":
            tangent = _total([messages(gather, x, w) for x, w in pairs])
            rows = messages(gather, table, weights)
            return ReduceJvp.op(tangent, rows, result.detach(), self.segment_ids, "prod")
        gather, ties = _winners(gather, table, weights, result)
        totals = _total([gather.reduce(x.to(ties.dtype), w) for x, w in pairs])
        return (totals / ties).to(result.dtype)

    @staticmethod
    def vmap(info: Any, in_dims: Any, table: Tensor, weights: Any, count: int, *rest: Any) -> Any:
        *tensors, reduction, fill, op = rest
        if in_dims[12] is not None:
            raise ValueError(f"{op}: empty_value cannot be batched")
        gather = _gather(count, tensors, op)
        folded, gather = _fold(info, in_dims, gather, table, is_one_head(weights, in_dims[1]))
        out = gather.reduce(folded.table, folded.weights(weights, in_dims[1]), reduction, fill)
        return folded.batch.unfold(out, count)

    @staticmethod
    def combine(shards: Shards, table: Tensor, weights: Any, count: int, *rest: Any) -> Any:
        indices, ids, order, ends, *gate, reduction, fill, op = rest
        edges = _sharding.own_edges(shards, indices, ids, order, ends)

        def reduce_own(rows: Tensor, how: str) -> Tensor:
            return GatherReduce.op(rows, weights, count, *edges, *gate, how, None, op)

        return reduce_across(shards, reduce_own, table, ids, count, reduction, fill)

    def _point(self) -> tuple[Any, ...]:
        ids, reduction = self.segment_ids, self.reduction
        return Reduce(
            data=self.data, result=self.result, segment_ids=ids, reduction=reduction
        ).point()


class GatherDot(_Gathering):
    """For each edge and head, the dot product of its row of the table with that of its segment."""

    schema = (
        "_segment_gather_dot(Tensor data, Tensor by_segment, SymInt heads, "
        f"Tensor indices, Tensor segment_ids, Tensor? order, Tensor? ends, {_GATE}, "
        "str caller) -> Tensor"
    )
    sharding = staticmethod(_sharding.dot_layout)
    data: Tensor
    by_segment: Tensor
    heads: int

    @staticmethod
    def portable(table: Tensor, by_segment: Tensor, heads: int, *rest: Any) -> Tensor:
        op, edges, _, gate, _ = _gather(0, rest[:-1], rest[-1])
        return _portable.dot(table, by_segment, heads, edges, gate, op)

    @staticmethod
    def fake(
        table: Tensor, by_segment: Tensor, heads: int, indices: Tensor, ids: Tensor, *_: Any
    ) -> Tensor:
        return table.new_empty((ids.shape[0], heads), dtype=dtypes.accumulator(table.dtype))

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        table, by_segment = self.data, self.by_segment
        gather = self.gather(by_segment.shape[0])
        return (
            gather.transposed(table.shape[0]).reduce(by_segment, grad) if needs[0] else None,
            gather.reduce(table, grad) if needs[1] else None,
        )

    def jvp(self, d_table: Tensor | None, d_by_segment: Tensor | None, *_: Any) -> Tensor:
        pairs = (d_table, self.by_segment), (self.data, d_by_segment)
        dot = self.gather(self.by_segment.shape[0]).dot
        return _total([dot(a, b, self.heads) for a, b in pairs if a is not None and b is not None])

    @staticmethod
    def vmap(info: Any, in_dims: Any, table: Tensor, by_segment: Tensor, *args: Any) -> Any:
        heads, *tensors, op = args
        gather = _gather(member_size(by_segment, in_dims[1]), tensors, op)
        folded, gather = _fold(info, in_dims, gather, table, False)
        by_segment, size = folded.by_id(by_segment, in_dims[1]), info.batch_size
        if folded.batch.dim == 1:
            return gather.dot(folded.table, by_segment, size * heads).unflatten(1, (size, heads)), 1
        return folded.batch.unfold(gather.dot(folded.table, by_segment, heads), folded.edge_count)

    @staticmethod
    def combine(shards: Shards, table: Tensor, by_segment: Tensor, heads: int, *rest: Any) -> Any:
        (names,), edges = shards.layout.results, _sharding.own_edges(shards, *rest[:4])
        own_heads = table.shape[1] if 1 in names else heads
        dots = GatherDot.op(table, by_segment, own_heads, *edges, *rest[4:])
        summed = [dim for dim in range(1, table.ndim) if dim not in names]
        return shards.all_reduce(dots, "sum", summed)


class _TwoWay(Hinted, _Gathering, is_base=True):
    """Only keeps a grouping of the indices for the derivatives, which follow the edges back."""

    has_native_kernels = False
    back_order: Tensor | None
    back_ends: Tensor | None

    def gather(self, count: int) -> Gather:
        return super().gather(count)._replace(back=(self.back_order, self.back_ends))


class TwoWayReduce(_TwoWay, GatherReduce):
    schema = with_grouping(GatherReduce.schema, "_segment_two_way_reduce", "back_")
    plain = GatherReduce


class TwoWayDot(_TwoWay, GatherDot):
    schema = with_grouping(GatherDot.schema, "_segment_two_way_dot", "back_")
    plain = GatherDot


def averaging_weights(result: Tensor, ids: Tensor, reduction: str) -> Tensor:
    """The weight of each edge that turns a sum into this mean or sqrt_n."""
    ones = result.new_ones((result.shape[0], 1), dtype=dtypes.accumulator(result.dtype))
    return Spread.op(ones, ids, reduction)


def messages(gather: Gather, table: Tensor, weights: Tensor | None) -> Tensor:
    """The row that each edge carries. Those of dropped edges mean nothing, and pass no gradient."""
    indices, ids = gather.edges[:2]
    is_dropped = ids < 0
    if indices is not None:
        indices = CheckedIndices.op(indices, ids, table.shape[0], gather.op)
        if table.dtype in dtypes.INTEGERS:  # which Spread does not take
            return torch.cat([table, table.new_zeros(1, *table.shape[1:])])[indices]
        table = Spread.op(table, torch.where(is_dropped, -1, indices), "sum")
    if weights is None:
        return table
    rows = torch.where(per_row(is_dropped, table), 0, table)
    return scaled(rows, torch.where(is_dropped.unsqueeze(1), 0, weights))


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _fold(
    info: Any, in_dims: Any, gather: Gather, table: Tensor, shares_heads: bool
) -> tuple[EdgeBatch, Gather]:
    op, edges, count, gate, _ = gather
    operands = edges, in_dims[3:7], gate, in_dims[7:11], table, in_dims[0]
    folded = EdgeBatch(info.batch_size, op, *operands, count, shares_heads)
    return folded, Gather(op, folded.edges, folded.batch.num_segments, folded.gate)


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

"""The primitives that reduce rows without first gathering them. `_edges.py` has their terms.

A weighted sum is linear in the table and in the weights. Its transpose in the table is the same op
on the transposed edges, and its transpose in the weights is `GatherDot`. The derivatives of min and
max are those same ops behind a gate.
"""

from typing import Any, NamedTuple

from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import Grads
from torch_tfops.segment import _gather_portable
from torch_tfops.segment._batching import member_size
from torch_tfops.segment._edges import EdgeBatch, Edges, Gate, is_one_head
from torch_tfops.segment._gather_products import messages, product_vjp
from torch_tfops.segment._primitives import LINEAR, Reduce, ReduceJvp, Spread

_GATE = "Tensor? by_index, Tensor? index_weights, Tensor? by_id, Tensor? id_weights"
_NO_GATE = Gate()


class Gather(NamedTuple):
    """All but the table and the weights of a call."""

    op: str  # the public name, for errors
    edges: Edges
    num_segments: int
    gate: Gate = _NO_GATE

    def reduce(
        self,
        table: Tensor,
        weights: Tensor | None = None,
        reduction: str = "sum",
        fill: Tensor | None = None,
    ) -> Tensor:
        return GatherReduce.op(
            table, weights, self.num_segments, *self.edges, *self.gate, reduction, fill, self.op
        )

    def dot(self, table: Tensor, by_segment: Tensor, heads: int) -> Tensor:
        return GatherDot.op(table, by_segment, heads, *self.edges, *self.gate, self.op)

    def transposed(self, rows: int) -> "Gather":
        return Gather(self.op, self.edges.transposed(), rows, self.gate.transposed())


def _gather(count: int, tensors: Any, op: str) -> Gather:
    return Gather(op, Edges(*tensors[:4]), count, Gate(*tensors[4:]))


def averaging_weights(result: Tensor, ids: Tensor, reduction: str) -> Tensor:
    """The weight of each edge that turns a sum into this mean or sqrt_n."""
    ones = result.new_ones((result.shape[0], 1), dtype=dtypes.accumulator(result.dtype))
    return Spread.op(ones, ids, reduction)


class GatherReduce(Primitive):
    """Min and max start from infinity. Weights and gates need indices, and no average."""

    schema = (
        "_segment_gather_reduce(Tensor data, Tensor? weights, SymInt num_segments, "
        f"Tensor? indices, Tensor segment_ids, Tensor? order, Tensor? ends, {_GATE}, "
        "str reduction, Tensor? empty_value, str op) -> Tensor"
    )

    @staticmethod
    def portable(table: Tensor, weights: Tensor | None, count: int, *rest: Any) -> Tensor:
        *tensors, reduction, fill, op = rest
        _, edges, _, gate = _gather(count, tensors, op)
        return _gather_portable.reduce(table, weights, count, edges, gate, reduction, fill, op)

    @staticmethod
    def fake(table: Tensor, weights: Tensor | None, count: int, *rest: Any) -> Tensor:
        return Reduce.fake(table, rest[1], count, *rest[-3:-1])

    @staticmethod
    def save(result: Tensor, table: Tensor, weights: Tensor | None, *rest: Any) -> tuple[Any, ...]:
        is_linear = rest[-3] in LINEAR
        kept_table = None if is_linear and weights is None else table
        return None if is_linear else result, table.shape[0], kept_table, weights, *rest

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        result, rows, table, weights, count, *tensors, reduction, _, op = saved
        gather = _gather(count, tensors, op)
        indices, ids = gather.edges[:2]
        if indices is None:
            return Reduce.vjp([table, result, ids, count, reduction], (False,) * 5, grad)
        dtype = grad.dtype
        if reduction == "prod":
            return product_vjp(gather, table, weights, result, grad)
        if reduction in ("mean", "sqrt_n"):
            weights = averaging_weights(grad, ids, reduction)
        elif reduction != "sum":
            gather, ties = _winners(gather, table, weights, result)
            grad = grad / ties
        by_table = (
            gather.transposed(rows).reduce(grad, weights).to(dtype) if needs_grad[0] else None
        )
        return by_table, gather.dot(table, grad, weights.shape[1]) if needs_grad[1] else None

    @staticmethod
    def jvp(saved: list[Any], d_table: Tensor | None, d_weights: Tensor | None, *_: Any) -> Tensor:
        result, _rows, table, weights, count, *tensors, reduction, _fill, op = saved
        gather = _gather(count, tensors, op)
        indices, ids = gather.edges[:2]
        if indices is None and reduction not in LINEAR:
            assert d_table is not None
            return Reduce.jvp([table, result, ids, count, reduction], d_table, *[None] * 4)
        pairs = [] if d_table is None else [(d_table, weights)]
        pairs += [] if d_weights is None else [(table, d_weights)]
        if reduction in LINEAR:
            return _total([gather.reduce(x, w, reduction) for x, w in pairs])
        if reduction == "prod":
            tangent = _total([messages(gather, x, w) for x, w in pairs])
            return ReduceJvp.op(
                tangent, messages(gather, table, weights), result.detach(), ids, "prod"
            )
        gather, ties = _winners(gather, table, weights, result)
        return (_total([gather.reduce(x.to(ties.dtype), w) for x, w in pairs]) / ties).to(
            result.dtype
        )

    @staticmethod
    def vmap(
        info: Any,
        in_dims: tuple[Any, ...],
        table: Tensor,
        weights: Tensor | None,
        count: int,
        *rest: Any,
    ) -> tuple[Tensor, int]:
        *tensors, reduction, fill, op = rest
        if in_dims[12] is not None:
            raise ValueError(f"{op}: empty_value cannot be batched")
        folded, gather = _fold(
            info, in_dims, _gather(count, tensors, op), table, is_one_head(weights, in_dims[1])
        )
        out = gather.reduce(folded.table, folded.weights(weights, in_dims[1]), reduction, fill)
        return folded.batch.unfold(out, count)


class GatherDot(Primitive):
    """For each edge and head, the dot product of its row of the table with that of its segment."""

    schema = (
        "_segment_gather_dot(Tensor data, Tensor by_segment, SymInt heads, "
        f"Tensor indices, Tensor segment_ids, Tensor? order, Tensor? ends, {_GATE}, "
        "str op) -> Tensor"
    )

    @staticmethod
    def portable(table: Tensor, by_segment: Tensor, heads: int, *rest: Any) -> Tensor:
        op, edges, _, gate = _gather(0, rest[:-1], rest[-1])
        return _gather_portable.dot(table, by_segment, heads, edges, gate, op)

    @staticmethod
    def fake(
        table: Tensor, by_segment: Tensor, heads: int, indices: Tensor, ids: Tensor, *_: Any
    ) -> Tensor:
        return table.new_empty((ids.shape[0], heads), dtype=dtypes.accumulator(table.dtype))

    @staticmethod
    def save(out: Tensor, *args: Any) -> tuple[Any, ...]:
        return args

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        table, by_segment, _, *tensors, op = saved
        gather = _gather(by_segment.shape[0], tensors, op)
        return (
            gather.transposed(table.shape[0]).reduce(by_segment, grad) if needs_grad[0] else None,
            gather.reduce(table, grad) if needs_grad[1] else None,
        )

    @staticmethod
    def jvp(
        saved: list[Any], d_table: Tensor | None, d_by_segment: Tensor | None, *_: Any
    ) -> Tensor:
        table, by_segment, *rest = saved
        pairs = (d_table, by_segment), (table, d_by_segment)
        return _total(
            [GatherDot.op(a, b, *rest) for a, b in pairs if a is not None and b is not None]
        )

    @staticmethod
    def vmap(
        info: Any,
        in_dims: tuple[Any, ...],
        table: Tensor,
        by_segment: Tensor,
        heads: int,
        *rest: Any,
    ) -> tuple[Tensor, int]:
        gather = _gather(member_size(by_segment, in_dims[1]), rest[:-1], rest[-1])
        folded, gather = _fold(info, in_dims, gather, table, False)
        by_segment, size = folded.by_id(by_segment, in_dims[1]), info.batch_size
        if folded.batch.dim == 1:
            return gather.dot(folded.table, by_segment, size * heads).unflatten(1, (size, heads)), 1
        return folded.batch.unfold(gather.dot(folded.table, by_segment, heads), folded.edge_count)


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _fold(
    info: Any, in_dims: tuple[Any, ...], gather: Gather, table: Tensor, shares_heads: bool
) -> tuple[EdgeBatch, Gather]:
    op, edges, count, gate = gather
    folded = EdgeBatch(
        info.batch_size,
        op,
        edges,
        in_dims[3:7],
        gate,
        in_dims[7:11],
        table,
        in_dims[0],
        count,
        shares_heads,
    )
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

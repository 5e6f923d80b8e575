"""The primitives that compute a value for each edge, and keep only what it reduces to."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import INT64_MAX
from torch_tfops._core.checks import check_one_device
from torch_tfops._core.primitive import Grads, Needs, NoDerivative, Primitive
from torch_tfops._core.rules import batch_first
from torch_tfops._dtensor.rules import Layout, Names, Shards
from torch_tfops.segment._edges import _sharding
from torch_tfops.segment._edges._batching import EdgeBatch, is_one_head
from torch_tfops.segment._edges._primitives import Gather
from torch_tfops.segment._edges._terms import Edges, Gate
from torch_tfops.segment._formulas import _portable
from torch_tfops.segment._formulas._terms import SIDES, Formula
from torch_tfops.segment._ids._primitives import ROW, CheckedIndices
from torch_tfops.segment._rows._batching import Batch, member_size
from torch_tfops.segment._rows._primitives import new_rows

_EDGES = "Tensor? indices, Tensor segment_ids, Tensor? order, Tensor? ends"


def sum_onto(side: str, formula: Formula, gather: Gather, heads: int, width: int) -> Tensor:
    """A row for each segment ("id") or edge. A `heads` or `width` of 1 sums that dimension."""
    call = side == "edge", heads, width, gather.num_segments
    return Evaluate.op(*formula, *call, *gather.edges, *gather.back, gather.op)


def _sum_like(operand: Tensor, side: str, formula: Formula, gather: Gather) -> Tensor:
    if side == "index":
        formula, gather = formula.transposed(), gather.transposed(operand.shape[0])
    return sum_onto(side, formula, gather, operand.shape[1], operand.shape[2])


def _has_columns_of(rows: Tensor | None, operand: Tensor) -> bool:
    return rows is not None and rows.shape[1:] == operand.shape[1:]


def _parts(args: tuple[Any, ...]) -> tuple[Formula, bool, int, int, Gather]:
    by_edge, heads, width, count = args[10:14]
    gather = Gather(args[20], Edges(*args[14:18]), count, back=args[18:20])
    return Formula(*args[:10]), by_edge, heads, width, gather


class Evaluate(Primitive):
    """Sums a `Formula` of float32 or float64 into a result. Dropped edges give 0."""

    schema = (
        "_segment_formula(Tensor? index_factor, Tensor? id_factor, Tensor? edge_factor, "
        "Tensor? index_term, Tensor? id_term, Tensor? edge_term, Tensor? scale, "
        "bool scales_id_term, str function, float slope, "
        f"bool by_edge, SymInt heads, SymInt width, SymInt num_segments, {_EDGES}, "
        "Tensor? back_order, Tensor? back_ends, str caller) -> Tensor"
    )

    @classmethod
    def _fields(cls, arguments: list[str]) -> list[str]:
        cls._arguments = arguments
        return arguments

    _arguments: list[str]

    def parts(self) -> tuple[Formula, bool, int, int, Gather]:
        return _parts(tuple(map(vars(self).get, self._arguments)))

    @staticmethod
    def portable(*args: Any) -> Tensor:
        return _portable.evaluate(*_parts(args))

    @staticmethod
    def fake(*args: Any) -> Tensor:
        formula, by_edge, heads, width, gather = _parts(args)
        like, ids = next(x for x in formula.operands if x is not None), gather.edges.ids
        check_one_device(ids, *formula.operands)
        return like.new_empty(ids.shape[0] if by_edge else gather.num_segments, heads, width)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        formula, by_edge, _, _, gather = self.parts()
        result, operands = "edge" if by_edge else "id", formula.operands
        grads: list[Tensor | None] = [None] * len(operands)
        for at, side in enumerate(SIDES):
            if needs[at]:
                others = formula.with_factor(side, None).times(result, grad)
                grads[at] = _sum_like(operands[at], side, others, gather)
        if not any(needs[3:7]) or (inner := formula.derivative()) is None:
            return tuple(grads)
        inner = inner.times(result, grad)
        by_edge_term: Any = _sum_like(operands[5], "edge", inner, gather) if needs[5] else None
        grads[5] = by_edge_term
        for at, side in enumerate(SIDES[:2], 3):
            scale = formula.scale if side == formula.scaled_side else None
            if needs[at] and scale is None and _has_columns_of(by_edge_term, operands[at]):
                towards = gather.transposed(operands[at].shape[0]) if side == "index" else gather
                grads[at] = towards.of_own_rows().reduce(by_edge_term)  # in one pass
            elif needs[at]:
                grads[at] = _sum_like(operands[at], side, inner.times("edge", scale), gather)
            if scale is not None and needs[6]:
                grads[6] = _sum_like(operands[6], "edge", inner.times(side, operands[at]), gather)
        return tuple(grads)

    def jvp(self, *tangents: Tensor | None) -> Tensor:
        formula, by_edge, heads, width, gather = self.parts()
        pairs = zip(SIDES, tangents[:3], strict=True)
        terms = [formula.with_factor(side, d) for side, d in pairs if d is not None]
        if (inner := formula.derivative()) is not None:
            for at, side in enumerate(SIDES, 3):
                is_scaled = side == formula.scaled_side
                if tangents[at] is not None:
                    scale = formula.scale if is_scaled else None
                    terms.append(inner.times(side, tangents[at]).times("edge", scale))
                if is_scaled and tangents[6] is not None:
                    terms.append(inner.times(side, formula.operands[at]).times("edge", tangents[6]))
        if not terms:
            like = next(tangent for tangent in tangents if tangent is not None)
            rows = gather.edges.ids.shape[0] if by_edge else gather.num_segments
            return like.new_zeros(rows, heads, width)
        first, *rest = (
            sum_onto("edge" if by_edge else "id", x, gather, heads, width) for x in terms
        )
        return sum(rest, first)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        """The members become one graph, side by side."""
        formula, by_edge, heads, width, gather = _parts(args)
        size, count, op = info.batch_size, gather.num_segments, gather.op
        ids, indices = batch_first(gather.edges.ids, in_dims[15], size), None
        batch = Batch(size, ids, 0, count, op)
        if formula.by_index is not None and gather.edges.indices is not None:
            rows = member_size(formula.by_index, in_dims[3 if formula.index_factor is None else 0])
            indices = batch_first(gather.edges.indices, in_dims[14], size)
            indices = batch.shift(CheckedIndices.op(indices, ids, rows, op), rows).flatten()
        pairs = zip(formula.operands, in_dims, strict=False)
        folded: list[Any] = [None if x is None else batch.fold(x, dim) for x, dim in pairs]
        gather = Gather(op, Edges(indices, batch.ids), batch.num_segments)
        formula = Formula(*folded, *args[7:10])
        out = sum_onto("edge" if by_edge else "id", formula, gather, heads, width)
        return batch.unfold(out, ids.shape[1] if by_edge else count)

    @staticmethod
    def sharding(*args: Any) -> Layout:
        formula, by_edge, heads, width, _ = _parts(args)
        rows = None, None, ROW, None, None, ROW, ROW
        pairs = zip(rows, formula.operands, strict=True)
        operands = [() if x is None else _names(row, *x.shape[1:]) for row, x in pairs]
        result = _names(ROW if by_edge else None, heads, width)
        return Layout([*operands, *[()] * 7, [ROW], [ROW]], [result], [ROW, 1, 2])

    @staticmethod
    def combine(shards: Shards, *args: Any) -> Tensor:
        (names,), sizes = shards.layout.results, list(args[11:13])
        for dim in 1, 2:
            if dim in names and dim in shards.sizes:
                lengths, own = shards.lengths(dim)
                sizes[dim - 1] = lengths[own]
        edges = _sharding.own_edges(shards, *args[14:18])
        out = Evaluate.op(*args[:11], *sizes, args[13], *edges, None, None, args[20])
        return shards.all_reduce(out, "sum", [name for name in (ROW, 1, 2) if name not in names])


def _names(row: str | None, heads: int, width: int) -> Names:
    """To a sharding rule, a dimension that is broadcast or summed has no name."""
    return [row, None if heads == 1 else 1, None if width == 1 else 2]


class GatherWinners(NoDerivative):
    """The first edge whose row equals its segment's `best`, or is NaN; -1 if it has none."""

    schema = (
        "_segment_gather_winners(Tensor data, Tensor? weights, Tensor best, "
        f"{_EDGES}, str caller) -> Tensor"
    )
    sharding = staticmethod(_sharding.winners_layout)

    @staticmethod
    def portable(data: Tensor, weights: Tensor | None, best: Tensor, *rest: Any) -> Tensor:
        gather = Gather(rest[4], Edges(*rest[:4]), best.shape[0])
        return _portable.winners(data, weights, best, gather)

    @staticmethod
    def fake(data: Tensor, weights: Tensor | None, best: Tensor, *rest: Any) -> Tensor:
        return new_rows(data, best.shape[0], rest[1], torch.int64)

    @staticmethod
    def vmap(info: Any, in_dims: Any, data: Tensor, weights: Any, best: Tensor, *rest: Any) -> Any:
        count, op = member_size(best, in_dims[2]), rest[4]
        operands = Edges(*rest[:4]), in_dims[3:7], Gate(), (None,) * 4, data, in_dims[0]
        folded = EdgeBatch(info.batch_size, op, *operands, count, is_one_head(weights, in_dims[1]))
        weights, best = folded.weights(weights, in_dims[1]), folded.by_id(best, in_dims[2])
        firsts = GatherWinners.op(folded.table, weights, best, *folded.edges, op)
        if folded.batch.dim == 0:  # count from each member's own first edge
            firsts = torch.where(firsts < 0, -1, firsts % torch.sym_max(folded.edge_count, 1))
        return folded.batch.unfold(firsts, count)

    @staticmethod
    def combine(shards: Shards, *args: Any) -> Tensor:
        own = GatherWinners.op(*args[:3], *_sharding.own_edges(shards, *args[3:7]), args[7])
        firsts = shards.all_reduce(torch.where(own < 0, INT64_MAX, own + shards.start(ROW)), "min")
        return firsts.masked_fill(firsts == INT64_MAX, -1)

"""The primitives that compute a value for each edge, and keep only what it reduces to."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.checks import check_one_device
from torch_tfops._core.primitive import Grads, Needs, NoDerivative, Primitive
from torch_tfops._core.rules import batch_first, total
from torch_tfops._dtensor.rules import Layout, Names, Shards
from torch_tfops.segment._edges import _sharding
from torch_tfops.segment._edges._batching import EdgeBatch, is_one_head
from torch_tfops.segment._edges._primitives import BACK, EDGES, Gather
from torch_tfops.segment._edges._terms import Edges
from torch_tfops.segment._formulas import _portable
from torch_tfops.segment._formulas._terms import SIDES, Formula, Target
from torch_tfops.segment._ids._primitives import ROW, checked_rows
from torch_tfops.segment._rows._batching import Batch, member_size
from torch_tfops.segment._rows._primitives import new_rows
from torch_tfops.segment._rows._sharding import first_across


def sum_onto(side: str, formula: Formula, gather: Gather, heads: int, width: int) -> Tensor:
    """A row for each segment ("id") or edge. A `heads` or `width` of 1 sums that dimension."""
    return _evaluate(formula, Target(side == "edge", heads, width), gather)


def _evaluate(formula: Formula, target: Target, gather: Gather) -> Tensor:
    edges = *gather.edges, gather.back_order, gather.back_ends
    return Evaluate.op(*formula, *target, gather.num_segments, *edges, gather.op)


def _sum_like(operand: Tensor, side: str, formula: Formula, gather: Gather) -> Tensor:
    if side == "index":
        formula, gather = formula.transposed(), gather.transposed(operand.shape[0])
    return sum_onto(side, formula, gather, operand.shape[1], operand.shape[2])


def _has_columns_of(rows: Tensor | None, operand: Tensor) -> bool:
    return rows is not None and rows.shape[1:] == operand.shape[1:]


class Evaluate(Primitive):
    """Sums a `Formula` of float32 or float64 into a result. Dropped edges give 0."""

    schema = (
        "_segment_formula(Tensor? index_factor, Tensor? id_factor, Tensor? edge_factor, "
        "Tensor? index_term, Tensor? id_term, Tensor? edge_term, Tensor? scale, "
        "bool scales_id_term, str function, float slope, "
        f"bool by_edge, SymInt heads, SymInt width, SymInt num_segments, {EDGES}, {BACK}, str op) "
        "-> Tensor"
    )
    portable = staticmethod(_portable.evaluate)
    formula: Formula
    target: Target
    gather: Gather

    @staticmethod
    def fake(*, formula: Formula, target: Target, gather: Gather) -> Tensor:
        like = next(x for x in formula.operands if x is not None)
        check_one_device(gather.edges.ids, *formula.operands)
        return like.new_empty(target.shape(gather))

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        formula, gather, result, needs = self.formula, self.gather, self.target.side, needs.formula
        grads: dict[str, Any] = {}
        for side in filter(needs.factor, SIDES):
            others = formula.with_factor(side, None).times(result, grad)
            grads[f"{side}_factor"] = _sum_like(formula.factor(side), side, others, gather)
        if (needs.scale or any(map(needs.term, SIDES))) and (inner := formula.derivative()):
            grads |= _term_gradients(formula, inner.times(result, grad), gather, needs)
        return Formula(**grads).operands

    def jvp(self, *, formula: Formula) -> Tensor:
        tangents, formula, target = formula, self.formula, self.target
        terms = [formula.with_factor(x, d) for x in SIDES if (d := tangents.factor(x)) is not None]
        if inner := formula.derivative():
            for side in SIDES:
                if (d_term := tangents.term(side)) is not None:
                    terms.append(inner.times(side, d_term).times("edge", formula.scale_of(side)))
                if side == formula.scaled_side and (d_scale := tangents.scale) is not None:
                    terms.append(inner.times(side, formula.term(side)).times("edge", d_scale))
        if not terms:
            like = next(tangent for tangent in tangents.operands if tangent is not None)
            return like.new_zeros(target.shape(self.gather))
        return total([_evaluate(term, target, self.gather) for term in terms])

    @staticmethod
    def vmap(info: Any, dims: Any, *, formula: Formula, target: Target, gather: Gather) -> Any:
        """The members become one graph, side by side."""
        size, count, op = info.batch_size, gather.num_segments, gather.op
        ids, indices = batch_first(gather.edges.ids, dims.ids, size), None
        batch = Batch(size, ids, 0, count, op)
        if formula.by_index is not None and gather.edges.indices is not None:
            dim = dims.index_term if formula.index_factor is None else dims.index_factor
            rows = member_size(formula.by_index, dim)
            indices = batch_first(gather.edges.indices, dims.indices, size)
            indices = batch.shift(checked_rows(indices, ids, rows, op), rows).flatten()
        pairs = zip(formula, dims.formula, strict=True)
        folded: list[Any] = [batch.fold(x, dim) if torch.is_tensor(x) else x for x, dim in pairs]
        gather = Gather(op, Edges(indices, batch.ids), batch.num_segments)
        out = _evaluate(Formula(*folded), target, gather)
        return batch.unfold(out, batch.rows if target.by_edge else count)

    @staticmethod
    def sharding(*, formula: Formula, target: Target) -> Layout:
        rows = None, None, ROW, None, None, ROW, ROW
        pairs = zip(rows, formula.operands, strict=True)
        operands = [() if x is None else _names(row, *x.shape[1:]) for row, x in pairs]
        result = _names(ROW if target.by_edge else None, target.heads, target.width)
        return Layout([*operands, *[()] * 7, [ROW], [ROW]], [result], [ROW, 1, 2])

    @staticmethod
    def combine(shards: Shards, *, formula: Formula, target: Target, gather: Gather) -> Tensor:
        (names,), sizes = shards.layout.results, {1: target.heads, 2: target.width}
        for dim in sizes.keys() & names & shards.sizes.keys():
            lengths, own = shards.lengths(dim)
            sizes[dim] = lengths[own]
        out = sum_onto(target.side, formula, gather.on_shard(shards), *sizes.values())
        return shards.all_reduce(out, "sum", [name for name in (ROW, 1, 2) if name not in names])


def _term_gradients(formula: Formula, inner: Formula, gather: Gather, needs: Any) -> Any:
    """By their names. `inner` is the gradient of the function's argument."""
    grads = {}
    if needs.edge_term:
        grads["edge_term"] = _sum_like(formula.term("edge"), "edge", inner, gather)
    for side in "index", "id":
        term, scale, by_edge = formula.term(side), formula.scale_of(side), grads.get("edge_term")
        if needs.term(side) and scale is None and _has_columns_of(by_edge, term):
            towards = gather.transposed(term.shape[0]) if side == "index" else gather
            grads[f"{side}_term"] = towards.of_own_rows().reduce(grads["edge_term"])  # in one pass
        elif needs.term(side):
            grads[f"{side}_term"] = _sum_like(term, side, inner.times("edge", scale), gather)
        if scale is not None and needs.scale:
            grads["scale"] = _sum_like(scale, "edge", inner.times(side, term), gather)
    return grads


def _names(row: str | None, heads: int, width: int) -> Names:
    """To a sharding rule, a dimension that is broadcast or summed has no name."""
    return [row, None if heads == 1 else 1, None if width == 1 else 2]


class GatherWinners(NoDerivative):
    """The first edge whose row equals its segment's `best`, or is NaN; -1 if it has none."""

    schema = (
        f"_segment_gather_winners(Tensor data, Tensor? weights, Tensor best, {EDGES}, str op) "
        "-> Tensor"
    )
    portable = staticmethod(_portable.winners)
    sharding = staticmethod(_sharding.winners_layout)
    gather: Gather

    @staticmethod
    def fake(data: Tensor, *, best: Tensor, ids: Tensor) -> Tensor:
        return new_rows(data, best.shape[0], ids, torch.int64)

    @staticmethod
    def vmap(
        info: Any, dims: Any, data: Tensor, weights: Any, best: Tensor, *, gather: Gather
    ) -> Any:
        gather = gather._replace(num_segments=member_size(best, dims.best))
        batch = EdgeBatch(info.batch_size, gather, dims, data, is_one_head(weights, dims.weights))
        weights, best = batch.weights(weights, dims.weights), batch.by_id(best, dims.best)
        firsts = GatherWinners.op(batch.table, weights, best, *batch.gather.edges, gather.op)
        return batch.unfold(batch.within_members(firsts), gather.num_segments)

    @staticmethod
    def combine(shards: Shards, data: Tensor, weights: Any, best: Tensor, *, gather: Gather) -> Any:
        edges = gather.on_shard(shards).edges
        return first_across(shards, GatherWinners.op(data, weights, best, *edges, gather.op))

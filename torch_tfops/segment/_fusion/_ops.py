"""Ops that are added after autograd, so have no rules. The CPU's choose their way as they run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.composite import LIBRARY, define
from torch_tfops.segment._along._primitives import ExtremumAlong, RunIds
from torch_tfops.segment._edges._portable import scaled
from torch_tfops.segment._edges._primitives import EDGES, Gather, messages
from torch_tfops.segment._edges._terms import Edges, Gate
from torch_tfops.segment._formulas._primitives import GatherWinners
from torch_tfops.segment._ids._primitives import Group
from torch_tfops.segment._rows._primitives import Spread

_PIECE_BYTES = 2 << 20  # which stay in the cache, and need no fresh pages


def _define(name: str, arguments: str, function: Callable[..., Any], results: int = 1) -> Any:
    """Each takes a matrix, its weights, the arguments of a gather, and then its own."""
    first = f"Tensor data, Tensor? weights, SymInt num_segments, {EDGES}, str op"
    op = define(f"{name}({first}, {arguments}) -> ({', '.join(['Tensor'] * results)})")

    def kernel(table: Tensor, weights: Tensor | None, count: int, *rest: Any) -> Any:
        return function(Gather(rest[4], Edges(*rest[:4]), count), table, weights, *rest[5:])

    def fake(table: Tensor, weights: Tensor | None, count: int, *rest: Any) -> Any:
        out = table.new_empty(count, table.shape[1])
        return out if results == 1 else (out, torch.empty_like(out, dtype=torch.int64))

    LIBRARY.impl(op, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op


def _grouping(gather: Gather) -> tuple[Any, Any]:
    _, ids, order, ends = gather.edges
    return Group.op(ids, gather.num_segments, gather.op) if ends is None else (order, ends)


def _sum_of_pairs(
    gather: Gather, table: Tensor, weights: Tensor | None, other: Tensor, positions: Tensor
) -> Tensor:
    """A sum whose rows are also multiplied by `other[positions]`, which is built in pieces."""
    indices: Any = gather.edges.indices
    ids, step = gather.edges.ids, max(_PIECE_BYTES // (other.shape[1] * other.itemsize), 1)
    if ids.shape[0] <= step:
        return gather.reduce(table, scaled(Spread.op(other, positions, "sum"), weights))
    order, ends = _grouping(gather)
    order = order[: int(ends[-1:].sum())]  # without the dropped edges
    ids = RunIds.op(torch.cat([ends.new_zeros(1), ends]), len(order), gather.op)
    indices, positions = indices.gather(0, order), positions.gather(0, order)
    out = table.new_zeros(gather.num_segments, table.shape[1])
    for start in range(0, len(order), step):
        piece = slice(start, start + step)
        first, end = int(ids[start]), int(ids[piece][-1]) + 1
        rows = Spread.op(other, positions[piece], "sum")
        rows = scaled(rows, None if weights is None else weights[order[piece]])
        edges = Edges(indices[piece], ids[piece] - first)
        out[first:end].add_(Gather(gather.op, edges, end - first).reduce(table, rows))
    return out


def _masked_sum(gather: Gather, table: Tensor, weights: Tensor | None, *sides: Any) -> Tensor:
    """A sum whose rows are multiplied by a gate's mask, so that a loser's infinity gives NaN."""
    gate: Any = Gate(*sides)
    if all(x.sum().isfinite() for x in (table, weights) if x is not None):
        return gather._replace(gate=gate).reduce(table, weights)
    by_id = scaled(Spread.op(gate.by_id, gather.edges.ids, "sum"), gate.id_weights)
    wins = messages(gather, gate.by_index, gate.index_weights) == by_id
    return gather.of_own_rows().reduce(scaled(wins * messages(gather, table, None), weights))


def _extremum(
    gather: Gather, table: Tensor, weights: Tensor | None, reduction: str
) -> tuple[Tensor, Tensor]:
    """`ExtremumAlong` of the weighted rows. The gather kernels cannot leave NaNs out."""
    edges, op = Edges(*gather.edges[:2], *_grouping(gather)), gather.op
    best = gather._replace(edges=edges).reduce(table, weights, reduction, table.new_zeros(()))
    if best.isnan().any():
        rows = messages(gather, table, weights)
        return ExtremumAlong.op(rows, edges.ids, 0, len(best), reduction == "max", True, op)
    winners = GatherWinners.op(table, weights, best, *edges, op)
    return best, winners.masked_fill_(winners < 0, edges.ids.shape[0])


SUM_OF_PAIRS = _define("_segment_gather_pairs", "Tensor other, Tensor positions", _sum_of_pairs)
MASKED_SUM = _define(
    "_segment_gather_masked",
    "Tensor by_index, Tensor? index_weights, Tensor by_id, Tensor? id_weights",
    _masked_sum,
)
EXTREMUM = _define("_segment_gather_extremum", "str reduction", _extremum, results=2)

# A copy that no compiler sees through, on any device.
STORED = define("_segment_stored(Tensor data) -> Tensor")
LIBRARY.impl(STORED, torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake(STORED, lambda data: torch.empty_like(data), lib=LIBRARY)

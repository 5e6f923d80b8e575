"""Rules for the primitives that take a row for each id. Only the segments' results cross between
ranks, and nothing if only columns are cut. A product's rows are gathered.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tfops._core.arguments import INT64_MAX
from torch_tfops._core.dtypes import widened
from torch_tfops.distributed import _reductions
from torch_tfops.distributed._reductions import ROW, by_row, by_segment, total
from torch_tfops.distributed._shards import Layout, Names, Rule, Shards
from torch_tfops.segment._ids import CheckedIndices, SortedEnds
from torch_tfops.segment._primitives import Reduce, ReduceJvp, ReduceVjp, Spread
from torch_tfops.segment._products import per_row
from torch_tfops.segment._softmax import LogSumExp, Softmax, SoftmaxVjp
from torch_tfops.segment._sparse_gradient import SparseLookup
from torch_tfops.segment._winners import Winners


def _rule(arguments: str, result: str, combine: Any, leader: int = 0) -> Rule:
    """Each tensor has a letter: `r` if it has rows, `s` if it has segments, and `i` for the ids."""

    def layout(*args: Any) -> Layout:
        names: dict[str, Names] = {"r": by_row(args[0]), "s": by_segment(args[0]), "i": [ROW]}
        if any(arg == "prod" for arg in args if isinstance(arg, str)):
            names.update(r=names["s"], i=())
        return Layout([names[kind] for kind in arguments], [names[result]], [ROW], leader)

    return Rule(layout, combine)


def _reduce(shards: Shards, data: Tensor, ids: Tensor, count: int, *args: Any) -> Tensor:
    def reduce_own(rows: Tensor, reduction: str) -> Tensor:
        return Reduce.op(rows, ids, count, reduction, None)

    return _reductions.reduce_across(shards, reduce_own, data, ids, count, *args)


def _spread(shards: Shards, values: Tensor, ids: Tensor, reduction: str) -> Tensor:
    if reduction != "sum":
        sizes = _reductions.sizes(shards, ids, values.shape[0])
        values = _reductions.divided(widened(values), sizes, reduction).to(values.dtype)
    return Spread.op(values, ids, "sum")


def _ties(shards: Shards, data: Tensor, result: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Which elements equal their segment's min or max, and how many do on all ranks, or 1."""
    wins = data == Spread.op(result, ids, "sum")
    ties = shards.all_reduce(Reduce.op(wins.int(), ids, result.shape[0], "sum", None), "sum")
    return wins, ties.clamp(min=1)


def _reduce_jvp(
    shards: Shards, tangent: Tensor, data: Tensor, result: Tensor, ids: Tensor, _: str
) -> Tensor:
    wins, ties = _ties(shards, data, result, ids)
    totals = total(shards, torch.where(wins, tangent, 0), ids, result.shape[0])
    return (totals / ties).to(data.dtype)


def _reduce_vjp(
    shards: Shards, grad: Tensor, data: Tensor, result: Tensor, ids: Tensor, _: str
) -> Tensor:
    wins, ties = _ties(shards, data, result, ids)
    shares = Spread.op((widened(grad) / ties).to(data.dtype), ids, "sum")
    return shares.masked_fill(~wins, 0).contiguous()


def _exponentials(
    shards: Shards, data: Tensor, ids: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    largest = _reduce(shards, data, ids, count, "max", None)  # finite, even for only -inf
    shift = Spread.op(largest, ids, "sum")
    terms = torch.where(data == shift, 0, data - shift).exp()
    return largest, terms, total(shards, terms, ids, count)


def _logsumexp(shards: Shards, *args: Any) -> Tensor:
    largest, _, totals = _exponentials(shards, *args)
    return largest + totals.log()


def _softmax(shards: Shards, data: Tensor, ids: Tensor, count: int) -> Tensor:
    _, terms, totals = _exponentials(shards, data, ids, count)
    return _kept(terms / Spread.op(totals.masked_fill(totals == 0, 1), ids, "sum"), ids)


def _softmax_vjp(shards: Shards, grad: Tensor, softmax: Tensor, ids: Tensor, count: int) -> Tensor:
    totals = total(shards, grad * softmax, ids, count)
    return _kept(softmax * (grad - Spread.op(totals, ids, "sum")), ids)


def _kept(rows: Tensor, ids: Tensor) -> Tensor:
    return rows.masked_fill(per_row(ids < 0, rows), 0).contiguous()


def _winners(shards: Shards, data: Tensor, ids: Tensor, count: int, largest: bool) -> Tensor:
    reduction = "max" if largest else "min"
    rows = Winners.op(data, ids, count, largest)
    if data.is_floating_point() and data.shape[0] > 0:  # Reduce would turn -inf into a number
        values = data.gather(0, rows.clamp(min=0))
        values = values.masked_fill(values == 0, 0)  # so that -0.0 ties with 0.0
    else:
        values = Reduce.op(data, ids, count, reduction, None)
    keys = _reductions.ordered_keys(values, reduction)
    limits = torch.iinfo(keys.dtype)
    keys = keys.masked_fill(rows < 0, limits.min if largest else limits.max)
    wins = (keys == shards.all_reduce(keys, reduction)) & (rows >= 0)
    first = shards.all_reduce(torch.where(wins, rows + shards.start(ROW), INT64_MAX), "min")
    return first.masked_fill(first == INT64_MAX, -1)


def _ids_layout(*args: Any) -> Layout:
    names = [ROW] if args[0].ndim == 1 else []  # more dimensions are a batch of vmap's
    return Layout([names] * 2, [names])


def _sorted_ends(shards: Shards, ids: Tensor, count: int | None, op: str) -> Tensor:
    lengths, _ = shards.lengths(ROW)
    borders = shards.stack(torch.cat([ids[:1], ids[-1:]]) if len(ids) else ids.new_zeros(2))
    borders = torch.cat([ids[:0], *(borders[part] for part, rows in enumerate(lengths) if rows)])
    # Every rank checks the order of the parts, and learns the last id.
    seen = SortedEnds.op(borders, count, f"{op}, among the first and last ids of each shard")
    ends = shards.all_reduce(SortedEnds.op(ids, seen.shape[0], op), "sum")
    return torch.maximum(ends, seen.sign())  # which is `ends`, but a compiler must keep the check


def _refuse_sparse_gradient(*args: Any) -> NoReturn:
    raise NotImplementedError(f"{args[-1]}: sparse_gradient=True does not take DTensors")


RULES = {
    Reduce: _rule("ri", "s", _reduce),
    Spread: _rule("si", "r", _spread, leader=1),
    ReduceJvp: _rule("rrsi", "s", _reduce_jvp, leader=1),
    ReduceVjp: _rule("srsi", "r", _reduce_vjp, leader=1),
    LogSumExp: _rule("ri", "s", _logsumexp),
    Softmax: _rule("ri", "r", _softmax),
    SoftmaxVjp: _rule("rri", "r", _softmax_vjp, leader=1),
    Winners: _rule("ri", "s", _winners),
    CheckedIndices: Rule(_ids_layout),
    SortedEnds: Rule(
        lambda ids, *_: Layout(_ids_layout(ids).arguments, meeting=[ROW]), _sorted_ends
    ),
    SparseLookup: Rule(_refuse_sparse_gradient),
}

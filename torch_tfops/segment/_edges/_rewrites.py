"""Under Inductor, `unsorted_segment_sum(x[sources] * weights, ...)` builds no row for each edge.

It and its two gradients are each a call of a gather primitive:

    Add(x[sources] * weights, ids)                             GatherReduce
    zeros.index_add(0, sources, Spread(grad, ids) * weights)   GatherReduce, on transposed edges
    (Spread(grad, ids) * x[sources]).sum(last dimensions)      GatherDot
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_tfops._core import dtypes
from torch_tfops._core.rules import total
from torch_tfops._torch.rewriting import Replacement, are_equal, is_call, rewrites, value
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._edges._primitives import Gather
from torch_tfops.segment._edges._terms import Edges
from torch_tfops.segment._rows._primitives import Add, Spread
from torch_tfops.segment._rows._products import per_row

_aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default
_VIEWS = _aten.view.default, _aten.unsqueeze.default, _aten.squeeze.dim, _aten.squeeze.dims


@rewrites(Add.overload)
def _sum_of_messages(node: Any) -> Replacement | None:
    messages, ids, count, reduction = node.args
    like = value(node)

    def fused(terms: list[Any], ids: Tensor, count: int) -> Tensor:
        is_rounded_once = reduction == "sum" and len(terms) == 1
        dtype, sums = like.dtype if is_rounded_once else dtypes.accumulator(like.dtype), []
        for table, sources, weights in terms:
            edges = Edges(*_checked(sources, ids, table.shape[0]))
            gather = Gather(op_name(reduction), edges, count)
            sums.append(gather.reduce(_as_table(table, like, dtype), _as_heads(weights, dtype)))
        return _divided(total(sums), ids, reduction).to(like.dtype)

    terms = _terms(messages, _as_lookup)
    return Replacement(fused, (terms, ids, count)) if terms else None


@rewrites(_aten.index_put.default, _aten.index_add.default)
def _gradient_of_table(node: Any) -> Replacement | None:
    if is_call(node, _aten.index_put.default):
        start, indices, messages, *accumulates = node.args
        sources = _only_index(indices, start) if accumulates == [True] else None
    else:
        start, dim, index, messages = node.args
        sources = _only_index([index], start) if dim == 0 and not node.kwargs else None
    like = value(node)
    if sources is None or not is_call(start, _aten.full.default) or start.args[1] != 0:
        return None
    shape = *value(sources).shape, *like.shape[1:]
    if _ones(value(messages).shape) != _ones(shape):  # the messages are broadcast
        return None

    def fused(terms: list[Any], sources: Tensor, rows: int) -> Tensor:
        sums = []
        for grad, ids, reduction, weights in terms:
            grad, (targets, ids) = _divided(grad, ids, reduction), _checked(sources, ids, rows)
            # A source below the table must raise, and not pass for a dropped id.
            edges = Edges(torch.where(sources < -rows, rows, targets), ids)
            back = Gather(op_name(reduction), edges.transposed(), rows)
            dtype = torch.promote_types(grad.dtype, like.dtype)
            sums.append(back.reduce(_as_table(grad, like, dtype), _as_heads(weights, dtype)))
        return total(sums).to(like.dtype)

    # The gradient of a table that was promoted is rounded once, and not for each edge.
    terms = _terms(_unwrapped(messages, also_narrowed=True), _as_spread)
    return Replacement(fused, (terms, sources, start.args[0][0])) if terms else None


@rewrites(_aten.sum.dim_IntList)
def _gradient_of_weights(node: Any) -> Replacement | None:
    product, dims = node.args[:2]
    like, rows = value(node), value(product)
    if not (is_call(product, _aten.mul.Tensor) and dims and like.is_floating_point()):
        return None
    summed = {dim % max(rows.ndim, 1) for dim in dims}
    kept = [rows.shape[dim] for dim in range(min(summed), rows.ndim) if dim not in summed]
    if 0 in summed or not all(_ones(kept)):
        return None

    def fused(grad: Tensor, ids: Tensor, reduction: str, table: Tensor, sources: Tensor) -> Tensor:
        grad = _divided(grad, ids, reduction)
        edges = Edges(*_checked(sources, ids, table.shape[0]))
        gather = Gather(op_name(reduction), edges, grad.shape[0])
        dtype = torch.promote_types(torch.promote_types(grad.dtype, rows.dtype), like.dtype)
        table, grad = _as_table(table, rows, dtype), _as_table(grad, rows, dtype)
        dots = gather.dot(table, grad, math.prod(rows.shape[1 : min(summed)]))
        return dots.reshape(ids.shape[0], *like.shape[1:]).to(like.dtype)

    for first, second in product.args, product.args[::-1]:
        if all(_has_shape(x, rows.shape) for x in (first, second)):
            spread, lookup = _as_spread(_unwrapped(first)), _as_lookup(_unwrapped(second))
            if spread and lookup and rows.dtype in dtypes.FLOATS:
                return Replacement(fused, (*spread, *lookup))
    return None


def _ones(shape: Sequence[int]) -> list[bool]:
    return [are_equal([size], [1]) for size in shape]


def _has_shape(node: Any, shape: Sequence[int]) -> bool:
    return isinstance(value(node), Tensor) and are_equal(value(node).shape, shape)


def _unwrapped(node: Any, also_narrowed: bool = False) -> Any:
    """Looks through views within each row, and through casts to wider floats."""
    while is_call(node, _CAST, *_VIEWS):
        before, after = value(node.args[0]), value(node)
        if not (before.is_floating_point() and are_equal(before.shape[:1], after.shape[:1])):
            break
        if not also_narrowed and torch.promote_types(before.dtype, after.dtype) != after.dtype:
            break
        node = node.args[0]
    return node


def _terms(messages: Node, read: Callable[[Node], tuple[Any, ...] | None]) -> list[Any]:
    """`messages` as a sum of terms: what `read` finds in some rows, and their weights or None."""
    node = _unwrapped(messages)
    shape = value(node).shape
    if value(messages).dtype not in dtypes.FLOATS:
        return []
    if found := read(node):
        return [(*found, None)]
    if is_call(node, _aten.add.Tensor) and not node.kwargs:  # as in a second derivative
        parts = [_terms(x, read) if _has_shape(x, shape) else [] for x in node.args]
        return parts[0] + parts[1] if all(parts) else []
    if is_call(node, _aten.mul.Tensor):
        forms = [(*shape[:n], *[1] * (len(shape) - n)) for n in range(1, len(shape) + 1)]
        for rows, factor in node.args, node.args[::-1]:
            if _has_shape(rows, shape) and (found := read(_unwrapped(rows))):
                unexpanded = factor.args[:1] if is_call(factor, _aten.expand.default) else ()
                for weights in *unexpanded, factor:
                    if any(_has_shape(weights, form) for form in forms):
                        return [(*found, weights)]
    return []


def _as_spread(node: Any) -> tuple[Node, Node, str] | None:
    return node.args if is_call(node, Spread.overload) else None


def _as_lookup(node: Any) -> tuple[Node, Node] | None:
    """The table and the sources, if `node` is `table[sources]`."""
    if is_call(node, _aten.index.Tensor) and (sources := _only_index(node.args[1], node)):
        return node.args[0], sources
    return None


def _only_index(indices: list[Node | None], table: Node) -> Node | None:
    index = value(indices[0]) if len(indices) == 1 else None
    if index is None or index.ndim != 1 or index.device != value(table).device:
        return None
    return indices[0] if index.dtype in (torch.int32, torch.int64) else None


def _checked(sources: Tensor, ids: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """As in torch's indexing, a negative source wraps, and a bad one raises even if dropped."""
    sources = sources.long()
    is_bad = (sources < -rows) | (sources >= rows)
    wrapped = torch.where((sources < 0) & ~is_bad, sources + rows, sources)
    return wrapped, ids.masked_fill(is_bad & (ids < 0), 0)


def _as_table(table: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    return table.reshape(table.shape[0], *like.shape[1:]).to(dtype)


def _as_heads(weights: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if weights is None:
        return None
    heads = math.prod(weights.shape[1:])
    return weights.reshape(weights.shape[0], heads).to(dtypes.accumulator(dtype))


def _divided(sums: Tensor, ids: Tensor, reduction: str) -> Tensor:
    if reduction == "sum":
        return sums
    sums = dtypes.widened(sums)
    sizes = Add.op(torch.ones_like(ids), ids, sums.shape[0], "sum").clamp(min=1).to(sums.dtype)
    return sums / per_row(sizes if reduction == "mean" else sizes.sqrt(), sums)

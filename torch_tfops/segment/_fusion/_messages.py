"""Reads the rows that edges carry, as sums of terms that the gather kernels can compute."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_tfops._core import dtypes
from torch_tfops._torch.rewriting import are_equal, is_call, value
from torch_tfops._torch.tracing import is_known
from torch_tfops.segment._along._primitives import PlaceAlong
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._fusion._spellings import (
    CAST,
    DEPTH,
    VIEWS,
    Index,
    Lookup,
    Outside,
    as_lookup,
    but,
    is_one,
)
from torch_tfops.segment._rows._primitives import ReduceVjp

_aten = torch.ops.aten
_NARROW = 8  # rows of fewer elements cost less to build than to look up piece by piece


class Placed(NamedTuple):
    """The gradient of `scatter_max`: each element of `table` goes to its edge in `winners`."""

    table: Any
    winners: Any
    op: str


class Term(NamedTuple):
    """The product of whichever of these factors it has. The edges lie along `dim` of `rank`."""

    dim: int
    rank: int
    lookup: Lookup | None = None
    weights: tuple[Any, ...] = ()  # numbers, or with the first dimensions of a row and then ones
    partner: Lookup | None = None  # whole rows of a second table
    mask: "Mask | None" = None
    placed: Placed | None = None  # in place of `lookup`

    @property
    def op(self) -> str:
        """Our public name for what it came from, if that is ours."""
        factors = self.lookup, self.partner, self.placed
        return next((factor.op for factor in factors if factor and factor.op), "")


class Mask(NamedTuple):
    """The winners of a min or max: the elements of `point` that equal their segment's `best`."""

    point: Term
    best: Lookup
    # Our gradient selects the winners, and divides by their number. Torch's multiplies by the mask.
    shares: bool
    is_reversed: bool = False  # whether the sum goes into the table of `point`


def has_shape(node: Any, shape: Sequence[int]) -> bool:
    return isinstance(value(node), Tensor) and are_equal(value(node).shape, shape)


def unwrapped(node: Any, dim: int, narrowest: torch.dtype | None = None) -> Any:
    """Looks through views within each row, and casts to wider floats or to at least `narrowest`."""
    while is_call(node, CAST, _aten.expand.default, *VIEWS):
        before, after = value(node.args[0]), value(node)
        end = None if is_call(node, _aten.expand.default) else dim + 1  # which must add nothing
        is_within_rows = are_equal(before.shape[:end], after.shape[:end])
        if not (before.dtype in dtypes.FLOATS and is_within_rows):
            break
        needed = before.dtype, narrowest or before.dtype
        if all(torch.promote_types(each, after.dtype) != after.dtype for each in needed):
            break
        node = node.args[0]
    return node


def as_terms(messages: Node, dim: int, depth: int = DEPTH) -> list[Term]:
    """Empty unless every term can be read."""
    node = unwrapped(messages, dim)
    if term := _product(node, dim):
        return [term]
    if depth and is_call(node, _aten.add.Tensor) and not node.kwargs:  # as in a second derivative
        parts = [as_terms(x, dim, depth - 1) if _is_full(x, node) else [] for x in node.args]
        return parts[0] + parts[1] if all(parts) else []
    return []


def as_exact_term(messages: Node, dim: int) -> Term | None:
    """One whose kernels give the very bits of `messages`, as a min or max and its mask need."""
    node = unwrapped(messages, dim)
    term, dtype = _product(node, dim, pairs=False), value(messages).dtype
    if term is None or term.lookup is None or term.mask or value(node).dtype != dtype:
        return None
    lookup = term.lookup
    if not isinstance(lookup.table, Node) or lookup.positions.may_drop or lookup.reduction != "sum":
        return None
    if not term.weights:
        return term
    # With a weight for each element, these kernels would walk the edges once for each column.
    is_by_element = has_shape(term.weights[0], value(node).shape) and not _is_narrow(node, dim)
    is_exact = len(term.weights) == 1 and dtype in dtypes.FULL_FLOATS
    return term if is_exact and not is_by_element else None


def _product(node: Any, dim: int, pairs: bool = True, depth: int = DEPTH) -> Term | None:
    if depth and is_call(node, _aten.mul.Tensor) and value(node).dtype in dtypes.FLOATS:
        for rows, factor in node.args, node.args[::-1]:
            if not has_shape(rows, value(node).shape):
                continue
            is_product = is_call(rows, _aten.mul.Tensor)
            term = _product(rows, dim, pairs, depth - 1) if is_product else as_factor(rows, dim)
            if term and (term := _times(term, factor, node, pairs)):
                return term
    return as_factor(node, dim)


def as_factor(rows: Any, dim: int) -> Term | None:
    """A term without weights."""
    term, node = Term(dim, value(rows).ndim), unwrapped(rows, dim)
    if lookup := as_lookup(node, dim):
        return term._replace(lookup=lookup)
    if is_call(node, ReduceVjp.overload) and dim == 0 and node.args[4] != "prod":
        grad, data, result, ids, reduction = node.args
        index = Index(ids, 0, Outside.NEGATIVE_IS_DROPPED)
        lookup = Lookup(grad, value(grad).shape[0], index, 0, op=op_name(reduction))
        if point := as_exact_term(data, 0):
            mask = Mask(point, lookup._replace(table=result), shares=True)
            return term._replace(lookup=lookup, mask=mask)
    if is_call(node, PlaceAlong.overload) and value(node).is_cpu:
        table, winners, along, _, is_mean, may_drop, op = node.args
        is_gradient = may_drop and not is_mean and has_shape(winners, value(table).shape)
        if is_gradient and along % value(node).ndim == dim:
            return term._replace(placed=Placed(table, winners, op))
    node = node.args[0] if is_call(node, CAST) else node
    if is_call(node, _aten.eq.Tensor) and all(_is_full(x, node) for x in node.args):
        point, best = as_exact_term(node.args[0], dim), as_lookup(node.args[1], dim)
        is_alike = value(node.args[0]).dtype == value(node.args[1]).dtype and value(node).is_cpu
        if point and best and is_alike and best.reduction == "sum" and not best.positions.may_drop:
            return term._replace(mask=Mask(point, best, shares=False))
    return None


def _times(term: Term, factor: Any, product: Node, pairs: bool) -> Term | None:
    like, dim = value(product), term.dim
    if has_shape(factor, like.shape) and (lookup := as_lookup(unwrapped(factor, dim), dim)):
        if term.mask and not term.lookup:
            return term._replace(lookup=lookup)
        if term.lookup and not (term.partner or term.mask or _is_narrow(product, dim)):
            first, second = sorted([term.lookup, lookup], key=lambda x: not x.positions.may_drop)
            if pairs and like.is_cpu and not second.positions.may_drop:
                return term._replace(lookup=first, partner=second)
    is_number = not isinstance(value(factor), Tensor) or value(factor).ndim == 0
    if is_number and term.weights and not term.mask:
        return term._replace(weights=(*term.weights, factor))
    unexpanded = factor.args[:1] if is_call(factor, _aten.expand.default) else ()
    for weights in *unexpanded, factor:
        if (term.lookup or term.placed) and _are_heads(value(weights), like, dim):
            return term._replace(weights=(*term.weights, weights))
    return None


def _are_heads(weights: Any, like: Tensor, dim: int) -> bool:
    if not isinstance(weights, Tensor):
        return False
    shape = [*[1] * (like.ndim - weights.ndim), *weights.shape]
    own, row = but(dim, shape), but(dim, like.shape)
    return (
        weights.ndim >= like.ndim - dim
        and are_equal([shape[dim]], [like.shape[dim]])
        and any(
            are_equal(own[:heads], row[:heads]) and all(map(is_one, own[heads:]))
            for heads in range(like.ndim)
        )
    )


def directed(term: Term, ids: Index, count: Any, like: Tensor, *heads: Any) -> Term | None:
    """The term in a sum into `ids`, if it has no mask or a gate can stand for that.

    A gate's weights have the heads of the call: those of the term's weights, or those given.
    """
    if term.mask is None:
        return term
    point, best = term.mask[:2]
    assert point.lookup is not None
    other = term.lookup or point.lookup
    source, target, own = ((x.positions, str(x.length)) for x in (point.lookup, best, other))
    if (own, (ids, str(count))) not in [(source, target), (target, source)]:
        return None
    # A gate multiplies and compares in the dtype of the sum, which must be that of `point`.
    tables = [value(x.table) for x in (point.lookup, best, other) if isinstance(x.table, Node)]
    if len(tables) < 3 or len({dtypes.accumulator(x.dtype) for x in (like, *tables)}) > 1:
        return None
    heads += tuple(_count_heads(x, weights) for x in (term, point) for weights in x.weights)
    if not all(are_equal([each], heads[:1]) for each in heads):
        return None
    return term._replace(mask=term.mask._replace(is_reversed=own != source))


def _count_heads(term: Term, weights: Node) -> Any:
    shape = value(weights).shape
    return math.prod(but(term.dim - term.rank + len(shape), shape))


def _is_full(operand: Any, node: Node) -> bool:
    return has_shape(operand, value(node).shape) and value(operand).dtype in dtypes.FLOATS


def _is_narrow(rows: Node, dim: int) -> bool:
    return is_known(math.prod(but(dim, value(rows).shape)) < _NARROW)

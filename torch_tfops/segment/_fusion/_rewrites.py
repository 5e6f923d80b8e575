"""Decides what to fuse.

In any graph with our ops, a scatter is fused if it or one of its lookups is ours. The backend
"tfops" also applies `ASKED`, for code that is all torch's.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_tfops._core import dtypes, native
from torch_tfops._torch.rewriting import (
    Replacement,
    Rules,
    is_call,
    is_likely_larger,
    rewrites,
    value,
)
from torch_tfops._torch.tracing import is_known
from torch_tfops.segment._along._primitives import ExtremumAlong
from torch_tfops.segment._fusion import _computing, _sharing  # noqa: F401
from torch_tfops.segment._fusion._messages import (
    Term,
    as_exact_term,
    as_factor,
    as_terms,
    directed,
    has_shape,
    unwrapped,
)
from torch_tfops.segment._fusion._rounding import store_halves
from torch_tfops.segment._fusion._spellings import (
    OUR_SCATTERS,
    TORCHS_SCATTERS,
    Lookup,
    Outside,
    Scatter,
    as_scatter,
    but,
    is_one,
)
from torch_tfops.segment._rows._primitives import LINEAR

_aten = torch.ops.aten
_OP = "tfops backend"  # one name in all errors, so that the ops on a graph share one check
_FEW_ELEMENTS = 4096  # Inductor's loop adds these in less time than a call takes


@rewrites(*OUR_SCATTERS, *TORCHS_SCATTERS)
def _scatter(node: Any, is_asked: bool = False) -> Replacement | str | None:
    is_ours = is_call(node, *OUR_SCATTERS)
    if isinstance(scatter := as_scatter(node), str):
        return scatter if is_ours or is_asked else None
    rows, dim, start = value(scatter.rows), scatter.dim, scatter.start
    terms = _terms(scatter)
    op = scatter.op or next((term.op for term in terms if term.op), "")
    if not (op or is_asked):
        return None
    if not op and rows.device.type not in native.DEVICES:
        return f"there are no kernels for {rows.device.type}"
    if not is_ours and isinstance(start, Node) and _is_mostly_untouched(node, scatter):
        return "it changes only a few rows of its tensor"
    scatter = scatter._replace(op=op or _OP)
    if is_call(node, ExtremumAlong.overload):
        if not (terms and rows.is_cpu and rows.dtype in dtypes.FULL_FLOATS):
            return "its rows are not a weighted lookup of float32 or float64 on the CPU"
        function = functools.partial(_computing.first_extremum, value(node)[0])
        return Replacement(function, (scatter._replace(rows=None), terms[0]))
    function = functools.partial(_computing.reduce, value(node))
    if terms:
        return Replacement(function, (scatter._replace(rows=None), terms), unsaved=[start])

    made_by = getattr(unwrapped(scatter.rows, dim), "target", None)
    reason = f"its rows come from {made_by}, and are not a weighted lookup"
    if is_ours or _is_better_left(scatter, made_by):
        return reason
    are_ones = is_call(scatter.rows, _aten.full.default) and scatter.rows.args[1] == 1
    if are_ones and scatter.reduction in LINEAR:
        return Replacement(function, (scatter._replace(rows=None), []), "counted", [start])
    return Replacement(function, (scatter, []), f"reduced by our kernel, but {reason}", [start])


def _is_better_left(scatter: Scatter, made_by: Any) -> bool:
    """Whether Inductor's scatter beats ours, which needs the rows to be built."""
    rows = value(scatter.rows)
    if not rows.is_cpu:  # where it computes each row as it scatters it
        return True
    if scatter.reduction not in LINEAR:
        return scatter.dim > 0
    if is_known(rows.numel() < _FEW_ELEMENTS):
        return scatter.ids.outside is not Outside.RAISES  # unless it would miss a negative index
    # On one thread it does as on a GPU, and needs no atomic additions, which are what is slow.
    is_pointwise = torch.Tag.pointwise in getattr(made_by, "tags", ())
    return is_pointwise and torch.get_num_threads() == 1


def _is_mostly_untouched(node: Node, scatter: Scatter) -> bool:
    """Inductor may then add in place, where we would fill a second table."""
    return is_likely_larger(value(node).shape[scatter.dim], value(scatter.rows).shape[scatter.dim])


def _terms(scatter: Scatter) -> list[Term]:
    if scatter.reduction in ("min", "max"):
        return [term] if (term := as_exact_term(scatter.rows, scatter.dim)) else []
    # The gradient of a table that was promoted is rounded once, and not for each edge. Rows that
    # are widened again were rounded on purpose, unless an embedding's gradient widens them.
    is_embedding = scatter.ids.is_kept is not None
    rounded = unwrapped(scatter.rows, scatter.dim) if is_embedding else scatter.rows
    messages = unwrapped(rounded, scatter.dim, None if scatter.op else value(rounded).dtype)
    count = scatter.segments
    count = value(scatter.start).shape[scatter.dim] if count is None else value(count)
    like = value(scatter.rows)
    terms: Any = [directed(x, scatter.ids, count, like) for x in as_terms(messages, scatter.dim)]
    return terms if all(terms) else []


@rewrites(_aten.sum.dim_IntList)
def _dot(node: Any, is_asked: bool = False) -> Replacement | None:
    product, dims = node.args[:2]
    like, rows = value(node), value(product)
    if not (is_call(product, _aten.mul.Tensor) and dims and like.is_floating_point()):
        return None
    if rows.dtype not in dtypes.FLOATS or not all(has_shape(x, rows.shape) for x in product.args):
        return None
    summed = {dim % max(rows.ndim, 1) for dim in dims}
    for dim in sorted({*range(rows.ndim)} - summed):
        others = [each for each in but(dim, range(rows.ndim)) if not is_one(rows.shape[each])]
        kept = [each for each in others if each not in summed]
        heads = math.prod(rows.shape[each] for each in kept)
        if kept != others[: len(kept)] or not (found := _dot_operands(product, dim, heads)):
            continue
        op = found[1].op or found[0].op
        if op or (is_asked and kept != others and rows.device.type in native.DEVICES):
            return _as_dot(node, dim, summed, kept, *found, op or _OP)
    return None


def _dot_operands(product: Any, dim: int, heads: Any) -> tuple[Lookup, Term] | None:
    """The second is the one whose positions serve as ids."""
    terms: Any = [as_factor(x, dim) for x in product.args]
    if not all(terms):
        return None
    first, second = sorted(terms, key=lambda term: (bool(term.mask or term.placed), bool(term.op)))
    if first.lookup is None or first.mask or (second.mask and not second.mask.shares):
        return None
    second = directed(second, first.lookup.positions, first.lookup.length, value(product), heads)
    return second and (first.lookup, second)


def _as_dot(node: Any, dim: int, summed: set[int], kept: list[int], *args: Any) -> Replacement:
    like, rows = value(node), value(node.args[0])
    place = dim if like.ndim == rows.ndim else dim - sum(each < dim for each in summed)

    def fused(*args: Any) -> Tensor:
        heads = math.prod(rows.shape[each] for each in kept)
        dots = _computing.dot(torch.promote_types(rows.dtype, like.dtype), heads, *args)
        return _computing.shaped(dots, like, place).to(like.dtype)

    return Replacement(fused, args)


ASKED: Rules = [
    (_aten.scatter_reduce.two, functools.partial(store_halves, is_asked=True)),
    *((op, functools.partial(_scatter, is_asked=True)) for op in TORCHS_SCATTERS),
    (_aten.sum.dim_IntList, functools.partial(_dot, is_asked=True)),
]

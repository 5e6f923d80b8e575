"""Reads the lookups and scatters of torch and of this package."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_tfops._core import dtypes
from torch_tfops._torch.rewriting import (
    MASKED_PUTS,
    are_equal,
    is_call,
    is_likely_larger,
    value,
    written_as,
)
from torch_tfops.segment._along._primitives import AddAlong, ExtremumAlong, TakeAlong
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._rows._primitives import Add, Reduce, Spread

_aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
VIEWS = _aten.view.default, _aten.unsqueeze.default, _aten.squeeze.dim, _aten.squeeze.dims
_REPEATS = _aten.expand.default, _aten.repeat.default, _aten.clone.default
OUR_SCATTERS = Add.overload, Reduce.overload, AddAlong.overload, ExtremumAlong.overload
TORCHS_SCATTERS = (
    _aten.scatter_add.default,
    _aten.scatter_reduce.two,
    _aten.index_add.default,
    _aten.index_put.default,
    *MASKED_PUTS,
)
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amin": "min", "amax": "max"}
DEPTH = 6  # of the expressions that are read, which bounds the time that a long chain of ops takes


class Outside(enum.Enum):
    """What becomes of a position outside the table. Any that is not named raises."""

    RAISES = enum.auto()
    NEGATIVE_WRAPS = enum.auto()
    NEGATIVE_IS_DROPPED = enum.auto()
    IS_DROPPED = enum.auto()


class Index(NamedTuple):
    """A position for each edge, which `source` repeats in every dimension but `dim`."""

    source: Any
    dim: int
    outside: Outside
    is_kept: Any = None  # a mask, outside which edges are dropped

    @property
    def may_drop(self) -> bool:
        return self.outside in (Outside.NEGATIVE_IS_DROPPED, Outside.IS_DROPPED)


class Computed(NamedTuple):
    """A table that is a pointwise op of others, since `f(x[index])` is `f(x)[index]`."""

    op: Any
    args: tuple[Any, ...]


class Lookup(NamedTuple):
    table: Any  # or a `Computed`
    length: Any  # of the table
    positions: Index
    dim: int
    reduction: str = "sum"  # the gradient of an average divides by the size of each segment
    op: str = ""  # our public name for it, if it is ours


class Scatter(NamedTuple):
    rows: Any
    ids: Index
    dim: int
    segments: Any
    reduction: str
    op: str = ""  # as above
    start: Any = None  # a tensor or a number, which an empty segment keeps
    includes_start: bool = False  # whether the other segments reduce it with their rows


def is_one(size: Any) -> bool:
    return are_equal([size], [1])


def but(dim: int, sizes: Sequence[Any]) -> list[Any]:
    return [*sizes[:dim], *sizes[dim + 1 :]]


def as_lookup(node: Any, dim: int, depth: int = DEPTH) -> Lookup | None:
    """If `node` has a table's row for each position along `dim`."""
    found = _lookup(node) or _computed(node, dim, depth)
    if found is None or found.dim != dim:
        return None
    # A copy of a large table costs more than its few rows.
    table = value(found.table)
    is_ready = isinstance(table, Tensor) and dim == 0 and table.dtype in dtypes.FULL_FLOATS
    is_ready = is_ready and (table.ndim == 1 or is_one(table.stride(-1)))
    is_large = is_likely_larger(found.length, 4 * value(node).shape[dim])
    return found if is_ready or not is_large else None


def _lookup(node: Any) -> Lookup | None:
    options: tuple[Any, ...] = ()
    if is_call(node, _aten.index.Tensor):
        table, indices = node.args
        dim, index = _only_index(node, indices)
    elif is_call(node, _aten.embedding.default):
        (table, source), dim = node.args[:2], 0
        index = _vector(source, Outside.RAISES)
    elif is_call(node, _aten.gather.default):
        table, dim, source = node.args[:3]
        dim %= max(value(table).ndim, 1)
        index = _expanded(source, dim, Outside.RAISES)
    elif is_call(node, Spread.overload):
        (table, source, reduction), dim = node.args, 0
        index = _vector(source, Outside.NEGATIVE_IS_DROPPED)
        options = reduction, op_name(reduction)
    elif is_call(node, TakeAlong.overload):
        table, source, dim, _, is_mean, may_drop, op = node.args
        dim %= value(table).ndim
        index, options = _along(source, dim, may_drop), ("mean" if is_mean else "sum", op)
    else:
        return None
    if index is None or not _fit(index, value(node), value(table), dim):
        return None
    return Lookup(table, value(table).shape[dim], index, dim, *options)


def _computed(node: Any, dim: int, depth: int) -> Lookup | None:
    tags = getattr(getattr(node, "target", None), "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    if not (is_pointwise or is_call(node, CAST)) or node.kwargs or depth == 0:
        return None
    like, lookups, args = value(node), [], []
    if not isinstance(like, Tensor) or like.dtype not in dtypes.FLOATS:
        return None
    for arg in node.args:
        own = dim - like.ndim + value(arg).ndim if isinstance(value(arg), Tensor) else -1
        if own >= 0 and not is_one(value(arg).shape[own]):
            lookup = as_lookup(arg, dim, depth - 1) if own == dim else None
            if lookup is None or lookup.positions.may_drop or lookup.reduction != "sum":
                return None
            lookups.append(lookup)
            arg = lookup.table
        args.append(arg)
    if not lookups or not all(
        x.positions == lookups[0].positions and are_equal([x.length], [lookups[0].length])
        for x in lookups
    ):
        return None
    return lookups[0]._replace(table=Computed(node.target, tuple(args)))


def as_scatter(node: Any) -> Scatter | str:
    """Or why it is not a reduction of whole rows."""
    scatter = _ours(node) if is_call(node, *OUR_SCATTERS) else _torchs(node)
    if isinstance(scatter, str):
        return scatter
    like = value(node)[0] if is_call(node, ExtremumAlong.overload) else value(node)
    if like.dtype not in dtypes.FLOATS or value(scatter.rows).dtype != like.dtype:
        return "its rows are not real floats of the result's dtype"
    if scatter.reduction == "prod":
        return "it is a product"
    if not _fit(scatter.ids, value(scatter.rows), like, scatter.dim):
        return "its index does not place one whole row for each position"
    return scatter


_VARIES = "its index is not known to be one vector, repeated in the other dimensions"


def _ours(node: Any) -> Scatter | str:
    if is_call(node, Add.overload, Reduce.overload):
        rows, source, count, reduction, *fill = node.args
        ids = Index(source, 0, Outside.NEGATIVE_IS_DROPPED)
        return Scatter(rows, ids, 0, count, reduction, op_name(reduction), *fill)
    rows, source, dim, count, flag, may_drop, op = node.args
    dim %= value(rows).ndim
    reduction = (("sum", "mean") if is_call(node, AddAlong.overload) else ("min", "max"))[flag]
    index = _along(source, dim, may_drop)
    return Scatter(rows, index, dim, count, reduction, op) if index else _VARIES


def _torchs(node: Any) -> Scatter | str:
    start, reduction = node.args[0], "sum"
    is_embedding = written_as(node) == "aten.embedding_dense_backward.default"
    if is_call(node, _aten.index_put.default):
        _, indices, rows, *accumulates = node.args
        if accumulates != [True]:
            return ""
        dim, index = _only_index(node, indices)
        if index and is_embedding and is_call(rows, _aten.where.self):  # as torch 2.11 has it
            is_padding, _, rows = rows.args
            is_kept = Computed(_aten.logical_not.default, (is_padding,))
            index = index._replace(outside=Outside.NEGATIVE_IS_DROPPED, is_kept=is_kept)
    elif is_call(node, *MASKED_PUTS):
        if not is_embedding:
            return ""
        (_, is_kept, (source,), rows), dim = node.args, 0
        index = _vector(source, Outside.NEGATIVE_IS_DROPPED)
        index = index and index._replace(is_kept=is_kept)
    else:
        _, dim, source, rows, *name = node.args
        dim %= max(value(start).ndim, 1)
        reduction = _REDUCTIONS.get(name[0], name[0]) if name else "sum"
        if node.kwargs.get("alpha", 1) != 1:
            return "it has an alpha"
        if is_call(node, _aten.index_add.default):
            index = _vector(source, Outside.RAISES)
        elif are_equal(value(source).shape, value(rows).shape):
            index = _expanded(source, dim, Outside.RAISES)
        else:
            return "its index and its rows differ in shape"
    if index is None or value(start).ndim == 0:
        return _VARIES
    includes_start = node.kwargs.get("include_self", True)
    if is_call(start, _aten.full.default) and not isinstance(start.args[1], Node):
        count, start = start.args[0][dim], start.args[1]
    else:
        count = None  # that of `start`
    return Scatter(rows, index, dim, count, reduction, "", start, includes_start)


def _fit(index: Index, rows: Tensor, table: Tensor, dim: int) -> bool:
    """Whether `rows` has a row of `table` for each position. Empty rows check no position."""
    source, row = value(index.source), but(dim, table.shape)
    return (
        rows.ndim == table.ndim > 0
        and source.device == table.device == rows.device
        and are_equal(rows.shape, [*row[:dim], source.shape[index.dim], *row[dim:]])
        and all(is_likely_larger(size, 0) for size in row)
    )


def _only_index(node: Node, indices: list[Node | None]) -> tuple[int, Index | None]:
    """Inductor spells `index_select` and `index_add` as indexing, but they do not wrap."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    is_strict = written_as(node) in ("aten.index_select.default", "aten.index_add.default")
    outside = Outside.RAISES if is_strict else Outside.NEGATIVE_WRAPS
    return (dims[0], _vector(indices[dims[0]], outside)) if len(dims) == 1 else (0, None)


def _along(source: Node, dim: int, may_drop: bool) -> Index | None:
    outside = Outside.IS_DROPPED if may_drop else Outside.RAISES
    return _expanded(source, 0 if value(source).ndim == 1 else dim, outside)


def _vector(source: Any, outside: Outside) -> Index | None:
    return _expanded(source, 0, outside) if value(source).ndim == 1 else None


def _expanded(source: Any, dim: int, outside: Outside) -> Index | None:
    """Goes back to the vector, so that every use of it gives the same `Index`."""
    like = value(source)
    if like.dtype not in (torch.int32, torch.int64) or dim >= like.ndim:
        return None
    if is_call(source, *_REPEATS, *VIEWS):
        inner = value(source.args[0])
        if is_call(source, *_REPEATS):
            dims = [dim - like.ndim + inner.ndim]
        else:
            dims = [*range(inner.ndim)] if all(map(is_one, but(dim, like.shape))) else []
        for own in dims:
            is_same = own >= 0 and are_equal([inner.shape[own]], [like.shape[dim]])
            if is_same and (found := _expanded(source.args[0], own, outside)):
                return found
    others = but(dim, list(zip(like.shape, like.stride(), strict=True)))
    is_repeated = all(is_one(size) or are_equal([stride], [0]) for size, stride in others)
    return Index(source, dim, outside) if is_repeated else None

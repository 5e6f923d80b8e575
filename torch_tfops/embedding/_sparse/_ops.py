"""The op behind both of TensorFlow's lookups. It takes the parts of their sparse tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_beside, check_tensor
from torch_tfops._core.composite import composite
from torch_tfops._core.traceable import size_from
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.embedding._lookup import as_factors, integers, look_up
from torch_tfops.embedding._primitives import Bags
from torch_tfops.segment._internal import (
    Add,
    CheckedIndices,
    Distinct,
    Edges,
    Gather,
    check_length,
    integer_vector,
    per_row,
    weighted_form,
    zero_void,
)


class Names(NamedTuple):
    op: str
    params: str
    ids: str
    weights: str


BASIC = Names("embedding_lookup_sparse", "params", "sp_ids", "sp_weights")
SAFE = Names("safe_embedding_lookup_sparse", "embedding_weights", "sparse_ids", "sparse_weights")
_REDUCTIONS = {"sum": "sum", "mean": "mean", "sqrtn": "sqrt_n"}


def _lookup_entries(
    shards: list[Tensor],
    ids: Tensor,
    weights: Tensor | None,
    places: Tensor,
    shape: list[int],
    combiner: str,
    max_norm: float | None,
    is_safe: bool,
    default_id: int | None,
    sparse_gradient: bool,
) -> Tensor:
    names = SAFE if is_safe else BASIC
    op = names.op
    if (reduction := _REDUCTIONS.get(combiner.lower())) is None:
        raise ValueError(f"{op}: combiner must be sum, mean or sqrtn, got {combiner!r}")
    only_adds = reduction == "sum" and weights is None and max_norm is None
    rows = _count_rows(names, shards, dtypes.REALS if only_adds else dtypes.FLOATS)
    table = shards[0]
    ids = integer_vector(op, names.ids, integers(op, names.ids, ids, names.params, table), table)
    if weights is not None:
        weights = as_factors(op, names.weights, weights, names.params, table)
        check_length(op, names.weights, weights, ids, names.ids)

    bag_shape = shape[:-1] if is_safe else shape[:1]
    bags = _bags_of(names, ids, places, shape, len(bag_shape))
    if not is_safe:  # as TensorFlow does, leave out the empty bags at the end
        count = size_from(torch.cat([bags + 1, bags.new_zeros(1)]).max())
    else:
        count = math.prod(bag_shape)
        is_pruned = ids < 0
        if weights is not None and reduction != "sum":
            is_pruned = is_pruned | ~(weights[:, 0] > 0)
        ids, bags = ids.masked_fill(is_pruned, 0), bags.masked_fill(is_pruned, -1)
    ids = CheckedIndices.op(ids, None, rows, op, names.ids, names.params)
    if default_id is not None:
        if not 0 <= default_id < rows:
            raise IndexError(
                f"{op}: default_id is {default_id}, but {names.params} has {rows} rows"
            )
        ids, bags, weights = _with_defaults(ids, bags, weights, count, default_id)

    gather = Gather(op, Edges(ids, bags), count)
    out = _combine(gather, shards, weights, reduction, max_norm, sparse_gradient)
    return out.view([*bag_shape, *table.shape[1:]]) if len(bag_shape) != 1 else out


def _count_rows(names: Names, shards: list[Tensor], allowed: frozenset[torch.dtype]) -> int:
    op, name = names[:2]
    if not shards:
        raise ValueError(f"{op}: {name} must have a shard, got an empty list")
    first = shards[0]
    for shard in shards:
        check_tensor(op, name, shard, allowed)
        check_beside(op, f"each shard of {name}", shard, "the first", first)
        if shard.ndim == 0:
            raise ValueError(f"{op}: {name} must have rows, got a scalar")
        if shard.dtype != first.dtype or shard.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"{op}: the shards of {name} must have like rows, got {first.dtype} of shape "
                f"{list(first.shape)} and {shard.dtype} of shape {list(shard.shape)}"
            )
    sizes = [shard.shape[0] for shard in shards]
    # TensorFlow finds an id's shard as if they were, and otherwise reads the wrong row.
    if sizes != sorted(sizes, reverse=True) or sizes[0] - sizes[-1] > 1:
        raise ValueError(
            f"{op}: the shards of {name} must be cut evenly, with any longer ones first, "
            f"as tensor_split cuts; got {sizes} rows"
        )
    return sum(sizes)


def _bags_of(names: Names, ids: Tensor, places: Tensor, shape: list[int], rank: int) -> Tensor:
    """Each entry's position in the first `rank` dimensions, flattened."""
    op, name = names.op, f"the indices of {names.ids}"
    places = integers(op, name, places, names.ids, ids)
    if places.ndim == 1:
        rows = Bags.op(ids, places, True, None, op)[0].long()
        return rows // math.prod(shape[rank:-1]) if rank < len(shape) - 1 else rows
    bags = ids.new_zeros(ids.shape, dtype=torch.int64) if rank == 0 else None
    for dim in range(rank):
        found = CheckedIndices.op(
            places[dim], None, shape[dim], op, f"row {dim} of {name}", names.ids
        )
        bags = found if bags is None else bags * shape[dim] + found
    assert bags is not None
    return bags


def _with_defaults(
    ids: Tensor, bags: Tensor, weights: Tensor | None, count: int, default_id: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gives each bag one more entry, which is dropped unless the bag is empty."""
    sizes = Add.op(torch.ones_like(bags), bags, count, "sum")
    empty = torch.arange(count, device=bags.device).masked_fill(sizes > 0, -1)
    if weights is not None:
        weights = dtypes.join(torch.cat, [weights, weights.new_ones(count, 1)])
    return torch.cat([ids, torch.full_like(empty, default_id)]), torch.cat([bags, empty]), weights


def _combine(
    gather: Gather,
    shards: list[Tensor],
    weights: Tensor | None,
    reduction: str,
    max_norm: float | None,
    sparse_gradient: bool,
) -> Tensor:
    ids, bags = gather.edges[:2]
    assert ids is not None
    dtype, is_cut = shards[0].dtype, len(shards) > 1
    if is_cut and weights is None and reduction != "sum":  # no shard sees a whole bag
        weights = ids.new_ones((ids.shape[0], 1), dtype=dtypes.accumulator(dtype))
    is_void = None
    if weights is not None:
        gather, weights, reduction, is_void = weighted_form(gather, weights, reduction)
    # Rows are copied to be clipped, or so that the shards' sums are rounded only once.
    copies = max_norm is not None or (is_cut and dtype in dtypes.FLOATS - dtypes.FULL_FLOATS)
    out, start = None, 0
    for shard in shards:
        own = gather
        if is_cut:
            is_elsewhere = (ids < start) | (ids >= start + shard.shape[0])
            own = gather._replace(edges=Edges(ids - start, bags.masked_fill(is_elsewhere, -1)))
        if copies:
            part = _through_used_rows(own, shard, weights, reduction, max_norm, sparse_gradient)
        else:
            part = look_up(own, shard, weights, reduction, sparse_gradient)
        out, start = part if out is None else out + part, start + shard.shape[0]
    assert out is not None
    return dtypes.cast(zero_void(out, is_void), dtype)


def _through_used_rows(
    gather: Gather,
    table: Tensor,
    weights: Tensor | None,
    reduction: str,
    max_norm: float | None,
    sparse_gradient: bool,
) -> Tensor:
    op, ids, bags = gather.op, gather.edges.indices, gather.edges.ids
    assert ids is not None
    if is_ordinary(ids) and ids.is_cpu:
        (used,), _, places, bags, order = Distinct.op(ids, bags, table.shape[0], op)
        weights = None if weights is None else weights.index_select(0, order)
        own = torch.arange(len(used), device=used.device)
    else:  # a tracer cannot know how many are distinct, and a GPU would wait: each gets a copy
        used, places = ids, torch.arange(ids.shape[0], device=ids.device)
        own = places.masked_fill(bags < 0, -1)
    copying = Gather(op, Edges(used, own), used.shape[0])
    rows = dtypes.widened(look_up(copying, table, None, "sum", sparse_gradient))
    if max_norm is not None and not max_norm > torch.finfo(rows.dtype).max:
        rows = _clipped(rows, max(max_norm, 0.0))
    return gather._replace(edges=Edges(places, bags)).reduce(rows, weights, reduction)


def _clipped(rows: Tensor, max_norm: float) -> Tensor:
    squares = (rows * rows).unsqueeze(-1).flatten(1).sum(1)
    is_zero = squares == 0  # where a root has no derivative
    norms = squares.masked_fill(is_zero, 1).sqrt()
    is_short = is_zero | (norms < max_norm)
    return rows * per_row(torch.where(is_short, 1, max_norm / norms.masked_fill(is_short, 1)), rows)


LOOKUP_ENTRIES = composite(
    "embedding_lookup_entries(Tensor[] shards, Tensor ids, Tensor? weights, Tensor places, "
    "SymInt[] shape, str combiner, float? max_norm, bool is_safe, SymInt? default_id, "
    "bool sparse_gradient) -> Tensor",
    _lookup_entries,
)

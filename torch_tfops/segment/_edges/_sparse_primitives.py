"""The lookup whose table gets a sparse gradient. Torch has few rules for sparse tensors, so these
primitives refuse everything but first-order, unbatched reverse mode.
"""

from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tfops._core.primitive import Grads, Needs, NoDerivative, Primitive
from torch_tfops._dtensor.rules import replicated
from torch_tfops.segment._edges._primitives import Gather, averaging_weights
from torch_tfops.segment._edges._terms import Edges
from torch_tfops.segment._ids._portable import checked_indices
from torch_tfops.segment._ids._primitives import SortedEnds
from torch_tfops.segment._rows._primitives import Reduce


def _refuse(op: str, what: str) -> NoReturn:
    raise NotImplementedError(
        f"{op}: sparse_gradient=True serves first-order, unbatched reverse mode only, not {what}"
    )


class _FirstOrderOnly(Primitive, is_base=True):
    has_native_kernels = False
    caller: str

    def jvp(self, *_: Any) -> NoReturn:
        _refuse(self.caller, "forward mode")

    @staticmethod
    def vmap(*args: Any) -> NoReturn:
        _refuse(args[-1], "vmap")

    @staticmethod
    def sharding(*args: Any) -> NoReturn:
        raise NotImplementedError(f"{args[-1]}: sparse_gradient=True does not take DTensors")


class SparseLookup(_FirstOrderOnly):
    """A `GatherReduce` that is linear."""

    schema = (
        "_segment_sparse_lookup(Tensor data, Tensor? weights, SymInt num_segments, Tensor indices, "
        "Tensor segment_ids, Tensor? order, Tensor? ends, str reduction, str caller) -> Tensor"
    )
    has_native_kernels = True
    data: Tensor
    data_rows: int
    weights: Any
    indices: Tensor
    segment_ids: Tensor
    reduction: str

    @staticmethod
    def portable(table: Tensor, weights: Tensor | None, count: int, *rest: Any) -> Tensor:
        *edges, reduction, op = rest
        return Gather(op, Edges(*edges), count).reduce(table, weights, reduction)

    @staticmethod
    def fake(table: Tensor, weights: Tensor | None, count: int, *rest: Any) -> Tensor:
        return Reduce.fake(table, rest[1], count, "sum", None)

    @staticmethod
    def unused(table: Tensor, weights: Tensor | None, *_: Any) -> Collection[str]:
        return ("data",) if weights is None else ()

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        weights, indices, ids, op = self.weights, self.indices, self.segment_ids, self.caller
        if self.reduction != "sum":
            weights = averaging_weights(grad, ids, self.reduction)
        rows = self.data_rows
        by_table = SparseGradient.op(grad, weights, indices, ids, rows, op) if needs[0] else None
        if not needs[1]:
            return (by_table,)
        gather = Gather(op, Edges(indices, ids), grad.shape[0])
        return by_table, gather.dot(self.data, grad, weights.shape[1])


class SortedLookup(_FirstOrderOnly):
    """`SortedEnds` and a lookup without weights in one call, for `attempt` alone. The dispatcher
    is most of a small call's time.
    """

    schema = (
        "_segment_sorted_lookup(Tensor data, Tensor indices, Tensor segment_ids, "
        "SymInt? num_segments, str reduction, bool sparse_gradient, str caller) -> Tensor"
    )
    has_native_kernels = reads_on_host = True
    data_rows: int
    indices: Tensor
    segment_ids: Tensor
    reduction: str
    sparse_gradient: bool

    @staticmethod
    def portable(table: Tensor, indices: Tensor, ids: Tensor, *rest: Any) -> Tensor:
        count, reduction, _, op = rest
        ends = SortedEnds.op(ids, count, op)
        gather = Gather(op, Edges(indices, ids, None, ends), ends.shape[0])
        return gather.reduce(table, None, reduction)

    @staticmethod
    def fake(table: Tensor, indices: Tensor, ids: Tensor, count: int | None, *rest: Any) -> Tensor:
        return Reduce.fake(table, ids, SortedEnds.fake(ids, count, rest[-1]).shape[0], "sum", None)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        indices, ids, rows, op = self.indices, self.segment_ids, self.data_rows, self.caller
        weights = None if self.reduction == "sum" else averaging_weights(grad, ids, self.reduction)
        if self.sparse_gradient:
            return (SparseGradient.op(grad, weights, indices, ids, rows, op),)
        return (Gather(op, Edges(ids, indices), rows).reduce(grad, weights),)


class SparseGradient(_FirstOrderOnly):
    schema = (
        "_segment_sparse_gradient(Tensor grad, Tensor? weights, Tensor indices, "
        "Tensor segment_ids, SymInt rows, str caller) -> Tensor"
    )

    @staticmethod
    def portable(
        grad: Tensor, weights: Tensor | None, indices: Tensor, ids: Tensor, rows: int, op: str
    ) -> Tensor:
        used, ends, places, sources, order = Distinct.op(indices, ids, rows, op)
        if weights is not None:  # torch selects from a vector several times as fast
            weights = weights.squeeze(1).index_select(0, order).view(len(order), weights.shape[1])
        values = Gather(op, Edges(sources, places, None, ends), len(ends)).reduce(grad, weights)
        return _sparse_rows(used, values, rows)

    @staticmethod
    def fake(
        grad: Tensor, weights: Tensor | None, indices: Tensor, ids: Tensor, rows: int, op: str
    ) -> Tensor:
        return no_rows(grad, rows)

    def vjp(self, *_: Any) -> NoReturn:
        _refuse(self.caller, "a second derivative")


class Distinct(NoDerivative):
    """Sorts the edges that are not dropped by their indices.

    Returns the distinct indices in one rising row, and where the edges of each end. For each edge,
    it then returns the place of its index in that row, its id, and its position before the sort.
    """

    schema = (
        "_segment_distinct(Tensor indices, Tensor segment_ids, SymInt rows, str caller) "
        "-> (Tensor used, Tensor ends, Tensor places, Tensor sources, Tensor order)"
    )
    sharding = staticmethod(replicated)
    reads_on_host = True

    @staticmethod
    def portable(indices: Tensor, ids: Tensor, rows: int, op: str) -> tuple[Tensor, ...]:
        kept = (ids >= 0).nonzero()[:, 0]
        ordered, order = checked_indices(indices, ids, rows, op)[kept].sort(stable=True)
        used, places, counts = ordered.unique_consecutive(return_inverse=True, return_counts=True)
        order = kept[order]
        return used[None], counts.cumsum(0), places, ids.long()[order], order

    @staticmethod
    def fake(indices: Tensor, *_: Any) -> tuple[Tensor, ...]:
        used, kept = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
        shapes = (1, used), (used,), (kept,), (kept,), (kept,)
        return tuple(indices.new_empty(shape, dtype=torch.int64) for shape in shapes)

    @staticmethod
    def vmap(*args: Any) -> NoReturn:
        raise NotImplementedError(f"{args[-1]}: the distinct indices cannot be batched by vmap")


def no_rows(like: Tensor, rows: int) -> Tensor:
    """For fake kernels. A graph knows a sparse tensor by its shape, and not by the rows used."""
    used = torch.empty((1, 0), dtype=torch.int64, device=like.device)
    values = torch.empty((0, *like.shape[1:]), dtype=like.dtype, device=like.device)
    return _sparse_rows(used, values, rows)


def _sparse_rows(used: Tensor, values: Tensor, rows: int) -> Tensor:
    shape = (rows, *values.shape[1:])
    return torch.sparse_coo_tensor(used, values, shape, is_coalesced=True, check_invariants=False)

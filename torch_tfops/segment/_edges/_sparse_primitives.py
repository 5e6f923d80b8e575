"""The lookups whose table gets a sparse gradient.

Torch has few rules for sparse tensors, so these serve only first-order, unbatched reverse mode.
"""

from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.primitive import Grads, Needs, NoDerivative, Primitive
from torch_tfops._dtensor.rules import replicated
from torch_tfops.segment._edges._primitives import Gather, averaging_weights
from torch_tfops.segment._edges._terms import Edges
from torch_tfops.segment._ids._portable import checked_indices
from torch_tfops.segment._ids._primitives import SortedEnds
from torch_tfops.segment._rows._primitives import new_rows


def _refuse(op: str, what: str) -> NoReturn:
    raise NotImplementedError(
        f"{op}: sparse_gradient=True serves first-order, unbatched reverse mode only, not {what}"
    )


class _FirstOrderOnly(Primitive, is_base=True):
    attempt_dtypes = dtypes.FLOATS
    gather: Gather

    def jvp(self) -> NoReturn:
        _refuse(self.gather.op, "forward mode")

    @staticmethod
    def vmap(info: Any, dims: Any, *, op: str) -> NoReturn:
        _refuse(op, "vmap")

    @staticmethod
    def sharding(*, op: str) -> NoReturn:
        raise NotImplementedError(f"{op}: sparse_gradient=True does not take DTensors")


class SparseLookup(_FirstOrderOnly):
    """A sum, mean or sqrt_n, as `GatherReduce` computes it."""

    schema = (
        "_segment_sparse_lookup(Tensor data, Tensor? weights, SymInt num_segments, Tensor indices, "
        "Tensor ids, Tensor? order, Tensor? ends, str reduction, str op) -> Tensor"
    )
    data: Tensor
    data_rows: int
    weights: Any
    reduction: str

    @staticmethod
    def portable(table: Tensor, weights: Any, *, gather: Gather, reduction: str) -> Tensor:
        return gather.reduce(table, weights, reduction)

    @staticmethod
    def fake(table: Tensor, *, ids: Tensor, num_segments: int) -> Tensor:
        return new_rows(table, num_segments, ids)

    @staticmethod
    def unused(table: Tensor, weights: Tensor | None) -> Collection[str]:
        return ("data",) if weights is None else ()

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        gather, weights, rows = self.gather, self.weights, self.data_rows
        (indices, ids, _, _), op = gather.edges, gather.op
        if self.reduction != "sum":
            weights = averaging_weights(grad, ids, self.reduction)
        by_table = SparseGradient.op(grad, weights, indices, ids, rows, op) if needs.data else None
        return by_table, gather.dot(self.data, grad, weights.shape[1]) if needs.weights else None


class SortedLookup(_FirstOrderOnly):
    """`SortedEnds` and a lookup without weights, for `attempt` alone.

    They are one op since each trip through the dispatcher is a large part of a small call.
    """

    schema = (
        "_segment_sorted_lookup(Tensor data, Tensor indices, Tensor ids, "
        "SymInt? num_segments, str reduction, bool sparse_gradient, str op) -> Tensor"
    )
    reads_on_host = True
    data_rows: int
    reduction: str
    sparse_gradient: bool

    @staticmethod
    def portable(table: Tensor, *, gather: Gather, reduction: str) -> Tensor:
        ends = SortedEnds.op(gather.edges.ids, gather.num_segments, gather.op)
        return gather._replace(num_segments=ends.shape[0]).reduce(table, None, reduction)

    @staticmethod
    def fake(table: Tensor, *, ids: Tensor, num_segments: int | None, op: str) -> Tensor:
        return new_rows(table, SortedEnds.fake(ids, num_segments, op).shape[0], ids)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        gather, rows = self.gather, self.data_rows
        (indices, ids, _, _), op = gather.edges, gather.op
        weights = None if self.reduction == "sum" else averaging_weights(grad, ids, self.reduction)
        if self.sparse_gradient:
            return (SparseGradient.op(grad, weights, indices, ids, rows, op),)
        return (Gather(op, Edges(ids, indices), rows).reduce(grad, weights),)  # type: ignore[arg-type]


class SparseGradient(_FirstOrderOnly):
    """The table's gradient as a coalesced COO tensor, with a row for each distinct index."""

    schema = (
        "_segment_sparse_gradient(Tensor grad, Tensor? weights, Tensor indices, Tensor ids, "
        "SymInt rows, str op) -> Tensor"
    )
    has_native_kernels = False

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
    def fake(grad: Tensor, *, rows: int) -> Tensor:
        return no_rows(grad, rows)

    def vjp(self, *_: Any) -> NoReturn:
        _refuse(self.gather.op, "a second derivative")


class Distinct(NoDerivative):
    """Sorts the edges that are not dropped by their indices.

    Returns the distinct indices in one rising row, and where the edges of each end. For each edge,
    it then returns the place of its index in that row, its id, and its position before the sort.
    """

    schema = (
        "_segment_distinct(Tensor indices, Tensor ids, SymInt rows, str op) "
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
    def fake(indices: Tensor) -> tuple[Tensor, ...]:
        used, kept = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
        shapes = (1, used), (used,), (kept,), (kept,), (kept,)
        return tuple(indices.new_empty(shape, dtype=torch.int64) for shape in shapes)

    @staticmethod
    def vmap(info: Any, dims: Any, *, op: str) -> NoReturn:
        raise NotImplementedError(f"{op}: the distinct indices cannot be batched by vmap")


def no_rows(like: Tensor, rows: int) -> Tensor:
    """For fake kernels. A graph knows a sparse tensor by its shape, and not by the rows used."""
    used = torch.empty((1, 0), dtype=torch.int64, device=like.device)
    values = torch.empty((0, *like.shape[1:]), dtype=like.dtype, device=like.device)
    return _sparse_rows(used, values, rows)


def _sparse_rows(used: Tensor, values: Tensor, rows: int) -> Tensor:
    shape = (rows, *values.shape[1:])
    return torch.sparse_coo_tensor(used, values, shape, is_coalesced=True, check_invariants=False)

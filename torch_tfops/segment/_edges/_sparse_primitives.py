"""The lookup whose table gets a sparse gradient. Torch has few rules for sparse tensors, so these
primitives refuse everything but first-order, unbatched reverse mode.
"""

from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tfops._core.primitive import Grads, Needs, NoDerivative, Primitive
from torch_tfops.segment._edges._primitives import Gather, averaging_weights
from torch_tfops.segment._edges._terms import Edges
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
    schema = (
        "_segment_sparse_lookup(Tensor data, Tensor? weights, Tensor indices, Tensor segment_ids, "
        "Tensor ends, str reduction, str caller) -> Tensor"
    )
    data: Tensor
    data_rows: int
    weights: Any
    indices: Tensor
    segment_ids: Tensor
    ends: Tensor
    reduction: str

    @staticmethod
    def portable(table: Tensor, weights: Tensor | None, *args: Any) -> Tensor:
        indices, ids, ends, reduction, op = args
        gather = Gather(op, Edges(indices, ids, None, ends), ends.shape[0])
        return gather.reduce(table, weights, reduction)

    @staticmethod
    def fake(
        table: Tensor, weights: Tensor | None, indices: Tensor, ids: Tensor, ends: Tensor, *_: str
    ) -> Tensor:
        return Reduce.fake(table, ids, ends.shape[0], "sum", None)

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
        gather = Gather(op, Edges(indices, ids, None, self.ends), grad.shape[0])
        return by_table, gather.dot(self.data, grad, weights.shape[1])


class SparseGradient(_FirstOrderOnly):
    schema = (
        "_segment_sparse_gradient(Tensor grad, Tensor? weights, Tensor indices, "
        "Tensor segment_ids, SymInt rows, str caller) -> Tensor"
    )

    @staticmethod
    def portable(
        grad: Tensor, weights: Tensor | None, indices: Tensor, ids: Tensor, rows: int, op: str
    ) -> Tensor:
        used, *grouped = Distinct.op(indices, rows, op)
        values = Gather(op, Edges(ids, *grouped), used.shape[1]).reduce(grad, weights)
        shape = (rows, *grad.shape[1:])
        return torch.sparse_coo_tensor(
            used, values, shape, is_coalesced=True, check_invariants=False
        )

    @staticmethod
    def fake(*args: Any) -> NoReturn:
        _refuse(args[-1], "a traced backward pass")

    def vjp(self, *_: Any) -> NoReturn:
        _refuse(self.caller, "a second derivative")


class Distinct(NoDerivative):
    """Returns the distinct indices in one rising row, the place of each index in that row, and the
    grouping by those places.
    """

    schema = (
        "_segment_distinct(Tensor indices, SymInt rows, str caller) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )
    reads_on_host = True
    vmap = _FirstOrderOnly.vmap
    sharding = _FirstOrderOnly.sharding
    fake = SparseGradient.fake

    @staticmethod
    def portable(indices: Tensor, rows: int, op: str) -> tuple[Tensor, ...]:
        ordered, order = indices.long().sort(stable=True)
        used, places, counts = ordered.unique_consecutive(return_inverse=True, return_counts=True)
        places = torch.empty_like(order).scatter_(0, order, places)
        return used[None], places, order, counts.cumsum(0)

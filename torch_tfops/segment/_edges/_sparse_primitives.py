"""The lookup whose table gets a sparse gradient. Torch has few rules for sparse tensors, so these
primitives refuse everything but first-order, unbatched reverse mode.
"""

from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tfops._core.primitive import Grads, Needs, Primitive
from torch_tfops.segment._edges._primitives import Gather, averaging_weights
from torch_tfops.segment._edges._terms import Edges
from torch_tfops.segment._ids._portable import sizes_from
from torch_tfops.segment._ids._primitives import Group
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
        gather = Gather(op, Edges(indices, ids, None, self.ends), grad.shape[0])
        return (
            SparseGradient.op(grad, weights, indices, ids, self.data_rows, op)
            if needs[0]
            else None,
            gather.dot(self.data, grad, weights.shape[1]) if needs[1] else None,
        )


class SparseGradient(_FirstOrderOnly):
    schema = (
        "_segment_sparse_gradient(Tensor grad, Tensor? weights, Tensor indices, "
        "Tensor segment_ids, SymInt rows, str caller) -> Tensor"
    )

    @staticmethod
    def portable(
        grad: Tensor, weights: Tensor | None, indices: Tensor, ids: Tensor, rows: int, op: str
    ) -> Tensor:
        used, order, ends = _group_indices(indices, rows, op)
        # The kernels go by the grouping. The portable form goes by each edge's row among the used.
        slots = torch.empty_like(order).scatter_(
            0, order, torch.repeat_interleave(sizes_from(ends), output_size=len(order))
        )
        values = Gather(op, Edges(ids, slots, order, ends), len(used)).reduce(grad, weights)
        shape = (rows, *grad.shape[1:])
        return torch.sparse_coo_tensor(
            used.unsqueeze(0), values, shape, is_coalesced=True, check_invariants=False
        )

    @staticmethod
    def fake(*args: Any) -> NoReturn:
        _refuse(args[-1], "a traced backward pass")

    def vjp(self, *_: Any) -> NoReturn:
        _refuse(self.caller, "a second derivative")


def _group_indices(indices: Tensor, rows: int, op: str) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct indices in rising order, and the grouping by them."""
    if rows <= 4 * len(indices):  # a count for every row then costs less than a comparison sort
        order, ends = Group.op(indices, rows, op)
        used = sizes_from(ends).nonzero().squeeze(1)
        return used, order, ends[used]
    ordered, order = indices.sort(stable=True)
    used, counts = ordered.unique_consecutive(return_counts=True)
    return used.long(), order, counts.cumsum(0)

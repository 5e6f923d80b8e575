"""The lookup whose table gets a sparse gradient. Torch has few rules for sparse tensors, so these
primitives refuse everything but first-order, unbatched reverse mode.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import Grads
from torch_tfops.segment._edges import Edges
from torch_tfops.segment._gather_primitives import Gather, averaging_weights
from torch_tfops.segment._ids import Group, sizes_from
from torch_tfops.segment._primitives import Reduce


def _refuse(op: str, what: str) -> NoReturn:
    raise NotImplementedError(
        f"{op}: sparse_gradient=True serves first-order, unbatched reverse mode only, not {what}"
    )


def _refuse_forward_mode(saved: list[Any], *_: Any) -> NoReturn:
    _refuse(saved[-1], "forward mode")


def _refuse_vmap(*args: Any) -> NoReturn:
    _refuse(args[-1], "vmap")


class SparseLookup(Primitive):
    schema = (
        "_segment_sparse_lookup(Tensor data, Tensor? weights, Tensor indices, Tensor segment_ids, "
        "Tensor ends, str reduction, str op) -> Tensor"
    )
    has_native_kernels = False
    jvp = staticmethod(_refuse_forward_mode)
    vmap = staticmethod(_refuse_vmap)

    @staticmethod
    def portable(
        table: Tensor,
        weights: Tensor | None,
        indices: Tensor,
        ids: Tensor,
        ends: Tensor,
        reduction: str,
        op: str,
    ) -> Tensor:
        return Gather(op, Edges(indices, ids, None, ends), len(ends)).reduce(
            table, weights, reduction
        )

    @staticmethod
    def fake(
        table: Tensor, weights: Tensor | None, indices: Tensor, ids: Tensor, ends: Tensor, *_: str
    ) -> Tensor:
        return Reduce.fake(table, ids, ends.shape[0], "sum", None)

    @staticmethod
    def save(out: Tensor, table: Tensor, weights: Tensor | None, *rest: Any) -> tuple[Any, ...]:
        return table.shape[0], None if weights is None else table, weights, *rest

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        rows, table, weights, indices, ids, ends, reduction, op = saved
        if reduction != "sum":
            weights = averaging_weights(grad, ids, reduction)
        gather = Gather(op, Edges(indices, ids, None, ends), grad.shape[0])
        return (
            SparseGradient.op(grad, weights, indices, ids, rows, op) if needs_grad[0] else None,
            gather.dot(table, grad, weights.shape[1]) if needs_grad[1] else None,
        )


class SparseGradient(Primitive):
    schema = (
        "_segment_sparse_gradient(Tensor grad, Tensor? weights, Tensor indices, "
        "Tensor segment_ids, SymInt rows, str op) -> Tensor"
    )
    has_native_kernels = False
    jvp = staticmethod(_refuse_forward_mode)
    vmap = staticmethod(_refuse_vmap)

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

    @staticmethod
    def save(out: Tensor, *args: Any) -> tuple[Any, ...]:
        return args[-1:]

    @staticmethod
    def vjp(saved: list[Any], *_: Any) -> NoReturn:
        _refuse(saved[-1], "a second derivative")


def _group_indices(indices: Tensor, rows: int, op: str) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct indices in rising order, and the grouping by them."""
    if rows <= 4 * len(indices):  # a count for every row then costs less than a comparison sort
        order, ends = Group.op(indices, rows, op)
        used = sizes_from(ends).nonzero().squeeze(1)
        return used, order, ends[used]
    ordered, order = indices.sort(stable=True)
    used, counts = ordered.unique_consecutive(return_counts=True)
    return used.long(), order, counts.cumsum(0)

"""The segment primitives, in two pairs whose members are each other's transposes.

`Reduce` and `Spread` cover sum, mean and sqrt_n, which are linear. `ReduceJvp` and `ReduceVjp`
multiply by the Jacobian of prod, min or max at `data`, whose reduction is `result`.

All take 1-D ids, and tensors of any rank whose first dimension is the row or the segment.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import Grads
from torch_tfops.segment import _portable
from torch_tfops.segment._batching import Batch, member_size
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._products import product_hessian_times

LINEAR = ("sum", "mean", "sqrt_n")


class Reduce(Primitive):
    schema = (
        "_segment_reduce(Tensor data, Tensor segment_ids, SymInt num_segments, str reduction, "
        "Tensor? empty_value) -> Tensor"
    )
    portable = staticmethod(_portable.reduce)

    @staticmethod
    def fake(data: Tensor, ids: Tensor, count: int, reduction: str, fill: Tensor | None) -> Tensor:
        dtype = dtypes.quotient(data.dtype) if reduction in ("mean", "sqrt_n") else data.dtype
        return new_rows(data, count, ids, dtype)

    @staticmethod
    def save(
        result: Tensor, data: Tensor, ids: Tensor, count: int, reduction: str, fill: Tensor | None
    ) -> tuple[Any, ...]:
        if reduction in LINEAR:
            return None, None, ids, count, reduction
        return data, result, ids, count, reduction

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        data, result, ids, _, reduction = saved
        if reduction in LINEAR:
            return (Spread.op(grad, ids, reduction),)
        _refuse_fill_derivative(needs_grad[4])
        return (ReduceVjp.op(grad, *_point(data, result, reduction), ids, reduction),)

    @staticmethod
    def jvp(saved: list[Any], tangent: Tensor, *others: Tensor | None) -> Tensor:
        data, result, ids, count, reduction = saved
        if reduction in LINEAR:
            return Reduce.op(tangent, ids, count, reduction, None)
        _refuse_fill_derivative(others[3] is not None)
        return ReduceJvp.op(tangent, *_point(data, result, reduction), ids, reduction)

    @staticmethod
    def vmap(
        info: Any,
        in_dims: tuple[Any, ...],
        data: Tensor,
        ids: Tensor,
        count: int,
        reduction: str,
        fill: Tensor | None,
    ) -> tuple[Tensor, int]:
        if in_dims[4] is not None:
            raise ValueError(f"{op_name(reduction)}: empty_value cannot be batched")
        batch = Batch(info.batch_size, ids, in_dims[1], count, op_name(reduction))
        data = batch.fold(data, in_dims[0])
        out = Reduce.op(data, batch.ids, batch.num_segments, reduction, fill)
        return batch.unfold(out, count)


class Spread(Primitive):
    """Gives each row its segment's value, divided as `reduction` divides. Dropped rows get 0."""

    schema = "_segment_spread(Tensor values, Tensor segment_ids, str reduction) -> Tensor"
    portable = staticmethod(_portable.spread)

    @staticmethod
    def fake(values: Tensor, ids: Tensor, reduction: str) -> Tensor:
        return new_rows(values, ids.shape[0], ids)

    @staticmethod
    def save(out: Tensor, values: Tensor, ids: Tensor, reduction: str) -> tuple[Any, ...]:
        return ids, values.shape[0], reduction

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        return (Reduce.op(grad, *saved, None),)

    @staticmethod
    def jvp(saved: list[Any], tangent: Tensor, *_: None) -> Tensor:
        ids, _count, reduction = saved
        return Spread.op(tangent, ids, reduction)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], values: Tensor, ids: Tensor, reduction: str
    ) -> tuple[Tensor, int]:
        batch = Batch(
            info.batch_size, ids, in_dims[1], member_size(values, in_dims[0]), op_name(reduction)
        )
        out = Spread.op(batch.fold(values, in_dims[0]), batch.ids, reduction)
        return batch.unfold(out, member_size(ids, in_dims[1]))


def _save_arguments(out: Tensor, *args: Any) -> tuple[Any, ...]:
    return args


class ReduceJvp(Primitive):
    schema = (
        "_segment_reduce_jvp(Tensor tangent, Tensor data, Tensor result, Tensor segment_ids, "
        "str reduction) -> Tensor"
    )
    portable = staticmethod(_portable.reduce_jvp)
    save = staticmethod(_save_arguments)

    @staticmethod
    def fake(tangent: Tensor, data: Tensor, result: Tensor, ids: Tensor, reduction: str) -> Tensor:
        return new_rows(data, result.shape[0], ids)

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        tangent, data, _, ids, reduction = saved
        by_tangent = ReduceVjp.op(grad, *saved[1:]) if needs_grad[0] else None
        if reduction != "prod" or not needs_grad[1]:
            return (by_tangent,)
        return by_tangent, _product_curvature(grad, data, tangent, ids)

    @staticmethod
    def jvp(saved: list[Any], d_tangent: Tensor | None, d_data: Tensor | None, *_: Any) -> Tensor:
        tangent, data, result, ids, reduction = saved
        out = torch.zeros_like(result) if d_tangent is None else ReduceJvp.op(d_tangent, *saved[1:])
        if reduction != "prod" or d_data is None:
            return out
        terms = tangent * product_hessian_times(data, d_data, ids)
        return out + Reduce.op(terms, ids, result.shape[0], "sum", None).to(out.dtype)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        batch, folded = _fold_derivative(info, in_dims, *args)
        return batch.unfold(ReduceJvp.op(*folded), member_size(args[2], in_dims[2]))


class ReduceVjp(Primitive):
    schema = (
        "_segment_reduce_vjp(Tensor grad, Tensor data, Tensor result, Tensor segment_ids, "
        "str reduction) -> Tensor"
    )
    portable = staticmethod(_portable.reduce_vjp)
    save = staticmethod(_save_arguments)

    @staticmethod
    def fake(grad: Tensor, data: Tensor, result: Tensor, ids: Tensor, reduction: str) -> Tensor:
        return new_rows(data, data.shape[0], ids)

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], direction: Tensor) -> Grads:
        grad, data, _, ids, reduction = saved
        by_grad = ReduceJvp.op(direction, *saved[1:]) if needs_grad[0] else None
        if reduction != "prod" or not needs_grad[1]:
            return (by_grad,)
        return by_grad, _product_curvature(grad, data, direction, ids)

    @staticmethod
    def jvp(saved: list[Any], d_grad: Tensor | None, d_data: Tensor | None, *_: Any) -> Tensor:
        grad, data, _result, ids, reduction = saved
        out = torch.zeros_like(data) if d_grad is None else ReduceVjp.op(d_grad, *saved[1:])
        if reduction != "prod" or d_data is None:
            return out
        return out + _product_curvature(grad, data, d_data, ids)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        batch, folded = _fold_derivative(info, in_dims, *args)
        return batch.unfold(ReduceVjp.op(*folded), member_size(args[1], in_dims[1]))


def new_rows(like: Tensor, rows: int, ids: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if ids.device != like.device:  # a meta tensor beside a real one comes here too
        raise ValueError(f"segment_ids must be on {like.device}, got {ids.device}")
    return like.new_empty((rows, *like.shape[1:]), dtype=dtype)


def _point(data: Tensor, result: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    # `result` only spares the kernels a pass, and the Jacobian of min or max is locally constant.
    return (data if reduction == "prod" else data.detach()), result.detach()


def _product_curvature(weights: Tensor, data: Tensor, direction: Tensor, ids: Tensor) -> Tensor:
    """The derivative along `direction` of the product's vjp of `weights`."""
    curvature = product_hessian_times(data, direction, ids).conj()
    return (Spread.op(weights, ids, "sum") * curvature).to(data.dtype)


def _refuse_fill_derivative(wanted: bool) -> None:
    if wanted:
        raise NotImplementedError("empty_value is a constant, and has no derivative")


def _fold_derivative(
    info: Any, in_dims: tuple[Any, ...], *args: Any
) -> tuple[Batch, tuple[Any, ...]]:
    *tensors, ids, reduction = args
    batch = Batch(
        info.batch_size, ids, in_dims[3], member_size(tensors[2], in_dims[2]), op_name(reduction)
    )
    return batch, (*map(batch.fold, tensors, in_dims), batch.ids, reduction)

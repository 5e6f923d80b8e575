"""The reductions of rows, in two pairs whose members are each other's transposes.

`Add` and `Spread` cover sum, mean and sqrt_n, which are linear. `ReduceJvp` and `ReduceVjp`
multiply by the Jacobian of prod, min or max at `data`, whose reduction is `result`.

All take 1-D ids, and tensors of any rank whose first dimension is the row or the segment.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_one_device
from torch_tfops._core.dtypes import widened
from torch_tfops._core.primitive import Grads, Linear, Needs, NoDerivative, Primitive, Transpose
from torch_tfops._dtensor.rules import Shards
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._rows import _portable
from torch_tfops.segment._rows._batching import Batch, member_size
from torch_tfops.segment._rows._products import per_row, product_hessian_times
from torch_tfops.segment._rows._sharding import by_letters, extremum, first_across, ordered_keys

LINEAR = ("sum", "mean", "sqrt_n")

_ROWS = "Tensor data, Tensor segment_ids, SymInt num_segments"
_POINT = "Tensor data, Tensor result, Tensor segment_ids, str reduction"


class _Reduction(Primitive, is_base=True):
    sharding = staticmethod(by_letters("ri", "s"))
    portable = staticmethod(_portable.reduce)
    attempt_dtypes = dtypes.NUMBERS

    @staticmethod
    def fake(data: Tensor, ids: Tensor, count: int, reduction: str) -> Tensor:
        dtype = dtypes.quotient(data.dtype) if reduction in ("mean", "sqrt_n") else data.dtype
        return new_rows(data, count, ids, dtype)

    @classmethod
    def vmap(cls, info: Any, dims: Any, data: Tensor, ids: Tensor, *args: Any) -> Any:
        count, reduction, *fill = args
        if getattr(dims, "empty_value", None) is not None:
            raise ValueError(f"{op_name(reduction)}: empty_value cannot be batched")
        batch = Batch(info.batch_size, ids, dims.segment_ids, count, op_name(reduction))
        out = cls.op(batch.fold(data, dims.data), batch.ids, batch.num_segments, reduction, *fill)
        return batch.unfold(out, count)

    @staticmethod
    def combine(shards: Shards, data: Tensor, ids: Tensor, count: int, *options: Any) -> Tensor:
        def reduce_own(rows: Tensor, how: str) -> Tensor:
            args = rows, ids, count, how
            return Add.op(*args) if how in LINEAR else Reduce.op(*args, None)

        return reduce_across(shards, reduce_own, data, ids, count, *options)


class Add(_Reduction, Linear):
    """Sums each segment's rows, and divides as `reduction` does."""

    schema = f"_segment_add({_ROWS}, str reduction) -> Tensor"
    transpose = Transpose("_segment_spread", (..., "segment_ids", "reduction"))


class Spread(Linear):
    """Gives each row its segment's value, divided as `reduction` divides. Dropped rows get 0."""

    schema = "_segment_spread(Tensor values, Tensor segment_ids, str reduction) -> Tensor"
    transpose = Transpose("_segment_add", (..., "segment_ids", "values_rows", "reduction"))
    portable = staticmethod(_portable.spread)
    sharding = staticmethod(by_letters("si", "r", leader=1))

    @staticmethod
    def fake(values: Tensor, ids: Tensor) -> Tensor:
        return new_rows(values, ids.shape[0], ids)

    @staticmethod
    def vmap(info: Any, dims: Any, values: Tensor, ids: Tensor, reduction: str) -> Any:
        count = member_size(values, dims.values)
        batch = Batch(info.batch_size, ids, dims.segment_ids, count, op_name(reduction))
        out = Spread.op(batch.fold(values, dims.values), batch.ids, reduction)
        return batch.unfold(out, batch.rows)

    @staticmethod
    def combine(shards: Shards, values: Tensor, ids: Tensor, reduction: str) -> Tensor:
        if reduction != "sum":
            sizes = total_across(shards, torch.ones_like(ids), ids, values.shape[0])
            values = _portable.divided(widened(values), sizes, reduction).to(values.dtype)
        return Spread.op(values, ids, "sum")


class _AtAPoint(Primitive, is_base=True):
    """Saves the point at which the Jacobian of a product, min or max is taken."""

    data: Tensor
    result: Tensor
    segment_ids: Tensor
    reduction: str

    def point(self) -> tuple[Any, ...]:
        return point(self.data, self.result, self.segment_ids, self.reduction)


class Reduce(_Reduction, _AtAPoint):
    """The product, min or max of each segment's rows."""

    schema = f"_segment_reduce({_ROWS}, str reduction, Tensor? empty_value) -> Tensor result"

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        _refuse_fill_derivative(needs.empty_value)
        return (ReduceVjp.op(grad, *self.point()),)

    def jvp(self, tangent: Tensor, *, empty_value: Tensor | None) -> Tensor:
        _refuse_fill_derivative(empty_value is not None)
        return ReduceJvp.op(tangent, *self.point())


class _Derivative(_AtAPoint, is_base=True):
    """Takes a tangent or a gradient, and then the point."""

    @classmethod
    def vmap(cls, info: Any, dims: Any, *args: Any, result: Tensor) -> Any:
        *tensors, ids, reduction = args
        count = member_size(result, dims.result)
        batch = Batch(info.batch_size, ids, dims.segment_ids, count, op_name(reduction))
        out = cls.op(*map(batch.fold, tensors, dims), batch.ids, reduction)
        return batch.unfold(out, count if cls is ReduceJvp else batch.rows)

    def curvature(self, weights: Tensor, direction: Tensor) -> Tensor:
        """The derivative along `direction` of the product's vjp of `weights`."""
        curvature = product_hessian_times(self.data, direction, self.segment_ids).conj()
        return (Spread.op(weights, self.segment_ids, "sum") * curvature).to(self.data.dtype)


class ReduceJvp(_Derivative):
    schema = f"_segment_reduce_jvp(Tensor tangent, {_POINT}) -> Tensor"
    portable = staticmethod(_portable.reduce_jvp)
    sharding = staticmethod(by_letters("rrsi", "s", leader=1))
    tangent: Tensor

    @staticmethod
    def fake(*, data: Tensor, result: Tensor, segment_ids: Tensor) -> Tensor:
        return new_rows(data, result.shape[0], segment_ids)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        by_tangent = ReduceVjp.op(grad, *self.point()) if needs.tangent else None
        is_curved = self.reduction == "prod" and needs.data
        return by_tangent, self.curvature(grad, self.tangent) if is_curved else None

    def jvp(self, d_tangent: Tensor | None, d_data: Tensor | None) -> Tensor:
        result, ids, point = self.result, self.segment_ids, self.point()
        out = torch.zeros_like(result) if d_tangent is None else ReduceJvp.op(d_tangent, *point)
        if self.reduction != "prod" or d_data is None:
            return out
        terms = self.tangent * product_hessian_times(self.data, d_data, ids)
        return out + Add.op(terms, ids, result.shape[0], "sum").to(out.dtype)

    @staticmethod
    def combine(shards: Shards, tangent: Tensor, data: Tensor, result: Tensor, ids: Tensor) -> Any:
        wins, ties = _ties(shards, data, result, ids)
        totals = total_across(shards, torch.where(wins, tangent, 0), ids, result.shape[0])
        return (totals / ties).to(data.dtype)


class ReduceVjp(_Derivative):
    schema = f"_segment_reduce_vjp(Tensor grad, {_POINT}) -> Tensor"
    portable = staticmethod(_portable.reduce_vjp)
    sharding = staticmethod(by_letters("srsi", "r", leader=1))
    grad: Tensor

    @staticmethod
    def fake(*, data: Tensor, segment_ids: Tensor) -> Tensor:
        return new_rows(data, data.shape[0], segment_ids)

    def vjp(self, needs: Needs, direction: Tensor) -> Grads:
        by_grad = ReduceJvp.op(direction, *self.point()) if needs.grad else None
        is_curved = self.reduction == "prod" and needs.data
        return by_grad, self.curvature(self.grad, direction) if is_curved else None

    def jvp(self, d_grad: Tensor | None, d_data: Tensor | None) -> Tensor:
        out = torch.zeros_like(self.data) if d_grad is None else ReduceVjp.op(d_grad, *self.point())
        if self.reduction != "prod" or d_data is None:
            return out
        return out + self.curvature(self.grad, d_data)

    @staticmethod
    def combine(shards: Shards, grad: Tensor, data: Tensor, result: Tensor, ids: Tensor) -> Any:
        wins, ties = _ties(shards, data, result, ids)
        shares = Spread.op((widened(grad) / ties).to(data.dtype), ids, "sum")
        return shares.masked_fill(~wins, 0).contiguous()


class Winners(NoDerivative):
    """The first row that holds each segment's min or max, or -1."""

    schema = f"_segment_winners({_ROWS}, bool largest) -> Tensor"
    portable = staticmethod(_portable.winners)
    sharding = staticmethod(by_letters("ri", "s"))
    attempt_dtypes = dtypes.REALS

    @staticmethod
    def fake(data: Tensor, ids: Tensor, count: int) -> Tensor:
        return new_rows(data, count, ids, torch.int64)

    @staticmethod
    def vmap(info: Any, dims: Any, data: Tensor, ids: Tensor, count: int, largest: bool) -> Any:
        op = op_name("argmax" if largest else "argmin")
        batch = Batch(info.batch_size, ids, dims.segment_ids, count, op)
        rows = Winners.op(batch.fold(data, dims.data), batch.ids, batch.num_segments, largest)
        return batch.unfold(batch.within_members(rows), count)

    @staticmethod
    def combine(shards: Shards, data: Tensor, ids: Tensor, count: int, largest: bool) -> Tensor:
        reduction = "max" if largest else "min"
        rows = Winners.op(data, ids, count, largest)
        if data.is_floating_point() and data.shape[0] > 0:  # Reduce would turn -inf into a number
            values = data.gather(0, rows.clamp(min=0))
            values = values.masked_fill(values == 0, 0)  # so that -0.0 ties with 0.0
        else:
            values = Reduce.op(data, ids, count, reduction, None)
        keys = ordered_keys(values, reduction)
        limits = torch.iinfo(keys.dtype)
        keys = keys.masked_fill(rows < 0, limits.min if largest else limits.max)
        wins = (keys == shards.all_reduce(keys, reduction)) & (rows >= 0)
        return first_across(shards, rows.masked_fill(~wins, -1))


def point(data: Tensor, result: Tensor, ids: Tensor, reduction: str) -> tuple[Any, ...]:
    """The last arguments of `ReduceJvp` and `ReduceVjp`, detached where they have no derivative.

    `result` only spares the kernels a pass, and the Jacobian of a min or max is locally constant.
    """
    return data if reduction == "prod" else data.detach(), result.detach(), ids, reduction


def new_rows(like: Tensor, rows: int, ids: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    check_one_device(like, ids)
    return like.new_empty((rows, *like.shape[1:]), dtype=dtype)


def total_across(shards: Shards, rows: Tensor, ids: Tensor, count: int) -> Tensor:
    return shards.all_reduce(Add.op(widened(rows), ids, count, "sum"), "sum")


def reduce_across(
    shards: Shards,
    reduce_own: Callable[[Tensor, str], Tensor],
    data: Tensor,
    ids: Tensor,
    count: int,
    reduction: str,
    fill: Tensor | None = None,
) -> Tensor:
    """Reduces rows that are cut among ranks.

    `reduce_own(data, reduction)` leaves an empty segment at the reduction's identity.
    """
    dtype = data.dtype
    if reduction in ("min", "max"):
        out = extremum(shards, reduce_own(data, reduction), reduction)
    else:
        out = shards.all_reduce(reduce_own(widened(data), "sum"), "sum")
    is_average = reduction in ("mean", "sqrt_n")
    if not is_average and fill is None:
        return out.to(dtype)
    rows = total_across(shards, torch.ones_like(ids), ids, count)
    if is_average:
        if dtype in dtypes.INTEGERS:
            out = (out if dtype.is_signed else out.to(torch.uint64)).to(dtypes.quotient(dtype))
        out, dtype = _portable.divided(out, rows, reduction), dtypes.quotient(dtype)
    if fill is not None:
        out = torch.where(per_row(rows == 0, out), fill.to(out.dtype), out)
    return out.to(dtype)


def _ties(shards: Shards, data: Tensor, result: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Which elements equal their segment's min or max, and how many do on all ranks, or 1."""
    wins = data == Spread.op(result, ids, "sum")
    ties = shards.all_reduce(Add.op(wins.int(), ids, result.shape[0], "sum"), "sum")
    return wins, ties.clamp(min=1)


def _refuse_fill_derivative(wanted: bool) -> None:
    if wanted:
        raise NotImplementedError("empty_value is a constant, and has no derivative")

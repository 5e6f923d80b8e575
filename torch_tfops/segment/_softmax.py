"""Softmax and logsumexp over segments: the functions, their ops, and their primitives."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import Size, TensorLike
from torch_tfops._core.registry import Primitive, composite
from torch_tfops._core.rules import Grads
from torch_tfops.segment import _checks, _portable
from torch_tfops.segment._arguments import with_ids
from torch_tfops.segment._batching import Batch, member_size
from torch_tfops.segment._primitives import Reduce, Spread, new_rows
from torch_tfops.segment._products import per_row

_SOFTMAX, _LOGSUMEXP = "unsorted_segment_softmax", "unsorted_segment_logsumexp"


def unsorted_segment_softmax(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> Tensor:
    """Takes the softmax of each column over the rows that share an id.

    The result has the shape of `data`, which must be floats. See `unsorted_segment_sum` for the
    other arguments. A dropped row is 0, and so is a segment of only -inf; neither gets a gradient.
    Rows of +inf share their segment equally. A NaN makes its segment NaN.

    Example:
        >>> scores = torch.tensor([1000.0, 1000.0, -torch.inf, 5.0])
        >>> tfops.unsorted_segment_softmax(scores, [0, 0, 1, -1], 2)
        tensor([0.5000, 0.5000, 0.0000, 0.0000])
    """
    return _SOFTMAX_OP(*with_ids(_SOFTMAX, data, segment_ids, num_segments))


def unsorted_segment_logsumexp(
    data: TensorLike, segment_ids: TensorLike, num_segments: Size
) -> Tensor:
    """Takes `log(sum(exp(data)))` over the rows that share an id, without overflow.

    `data` must be floats. See `unsorted_segment_sum` for the other arguments. A segment that is
    empty or holds only -inf gives -inf. The gradient is `unsorted_segment_softmax`.

    Example:
        >>> tfops.unsorted_segment_logsumexp(torch.tensor([1000.0, 1000.0]), [0, 0], 2)
        tensor([1000.6932,      -inf])
    """
    return _LOGSUMEXP_OP(*with_ids(_LOGSUMEXP, data, segment_ids, num_segments))


class Softmax(Primitive):
    """Like the two primitives below, this takes float32 or float64."""

    schema = "_segment_softmax(Tensor data, Tensor segment_ids, SymInt num_segments) -> Tensor"
    portable = staticmethod(_portable.softmax)

    @staticmethod
    def fake(data: Tensor, ids: Tensor, count: int) -> Tensor:
        return new_rows(data, data.shape[0], ids)

    @staticmethod
    def save(softmax: Tensor, data: Tensor, ids: Tensor, count: int) -> tuple[Any, ...]:
        return softmax, ids, count

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        return (SoftmaxVjp.op(grad, *saved),)

    @staticmethod
    def jvp(saved: list[Any], tangent: Tensor, *_: None) -> Tensor:
        return SoftmaxVjp.op(tangent, *saved)  # the Jacobian is symmetric

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        batch, out = _run_folded(Softmax.op, _SOFTMAX, info, in_dims, *args)
        return batch.unfold(out, member_size(args[0], in_dims[0]))


class SoftmaxVjp(Primitive):
    """`softmax * (grad - total(grad * softmax))`, where `total` is over a row's segment."""

    schema = (
        "_segment_softmax_vjp(Tensor grad, Tensor softmax, Tensor segment_ids, "
        "SymInt num_segments) -> Tensor"
    )
    portable = staticmethod(_portable.softmax_vjp)

    @staticmethod
    def fake(grad: Tensor, softmax: Tensor, ids: Tensor, count: int) -> Tensor:
        return new_rows(softmax, softmax.shape[0], ids)

    @staticmethod
    def save(out: Tensor, *args: Any) -> tuple[Any, ...]:
        return args

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], direction: Tensor) -> Grads:
        grad, softmax, ids, count = saved
        by_grad = SoftmaxVjp.op(direction, *saved[1:]) if needs_grad[0] else None
        if not needs_grad[1]:
            return (by_grad,)
        grad, direction = _kept(grad, ids), _kept(direction, ids)
        centred = grad - _total(grad * softmax, ids, count)
        return by_grad, direction * centred - grad * _total(direction * softmax, ids, count)

    @staticmethod
    def jvp(saved: list[Any], d_grad: Tensor | None, d_softmax: Tensor | None, *_: None) -> Tensor:
        grad, softmax, ids, count = saved
        out = torch.zeros_like(softmax) if d_grad is None else SoftmaxVjp.op(d_grad, *saved[1:])
        if d_softmax is None:
            return out
        grad = _kept(grad, ids)
        centred = grad - _total(grad * softmax, ids, count)
        return out + d_softmax * centred - softmax * _total(grad * d_softmax, ids, count)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        batch, out = _run_folded(SoftmaxVjp.op, _SOFTMAX, info, in_dims, *args)
        return batch.unfold(out, member_size(args[0], in_dims[0]))


class LogSumExp(Primitive):
    schema = "_segment_logsumexp(Tensor data, Tensor segment_ids, SymInt num_segments) -> Tensor"
    portable = staticmethod(_portable.logsumexp)

    @staticmethod
    def fake(data: Tensor, ids: Tensor, count: int) -> Tensor:
        return new_rows(data, count, ids)

    @staticmethod
    def save(out: Tensor, *args: Any) -> tuple[Any, ...]:
        return args

    @staticmethod
    def vjp(saved: list[Any], needs_grad: tuple[bool, ...], grad: Tensor) -> Grads:
        return (_weighted_by_softmax(Spread.op(grad, saved[1], "sum"), *saved),)

    @staticmethod
    def jvp(saved: list[Any], tangent: Tensor, *_: None) -> Tensor:
        return Reduce.op(_weighted_by_softmax(tangent, *saved), *saved[1:], "sum", None)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        batch, out = _run_folded(LogSumExp.op, _LOGSUMEXP, info, in_dims, *args)
        return batch.unfold(out, args[-1])


def _weighted_by_softmax(values: Tensor, data: Tensor, ids: Tensor, count: int) -> Tensor:
    # Whatever follows a result of -inf often sends back NaN, which must not reach masked rows.
    return Softmax.op(data, ids, count) * values.masked_fill(data.isneginf(), 0)


def _kept(rows: Tensor, ids: Tensor) -> Tensor:
    return torch.where(per_row(ids < 0, rows), 0, rows)


def _total(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    return Spread.op(Reduce.op(rows, ids, count, "sum", None), ids, "sum")


def _run_folded(
    op: Callable[..., Tensor], name: str, info: Any, in_dims: tuple[Any, ...], *args: Any
) -> tuple[Batch, Tensor]:
    *tensors, ids, count = args
    batch = Batch(info.batch_size, ids, in_dims[-2], count, name)
    return batch, op(*map(batch.fold, tensors, in_dims), batch.ids, batch.num_segments)


def _apply(reduction: str, data: Tensor, segment_ids: Tensor, num_segments: int) -> Tensor:
    rows, ids = _checks.unsorted_rows(reduction, data, segment_ids, num_segments)
    rows = rows.to(dtypes.accumulator(data.dtype))
    if reduction == "logsumexp":
        return LogSumExp.op(rows, ids, num_segments).to(data.dtype)
    out = Softmax.op(rows, ids, num_segments).to(data.dtype)
    return out if segment_ids.ndim == 1 else out.view(data.shape)


_ARGUMENTS = "(Tensor data, Tensor segment_ids, SymInt num_segments) -> Tensor"
_SOFTMAX_OP = composite(_SOFTMAX + _ARGUMENTS, functools.partial(_apply, "softmax"))
_LOGSUMEXP_OP = composite(_LOGSUMEXP + _ARGUMENTS, functools.partial(_apply, "logsumexp"))

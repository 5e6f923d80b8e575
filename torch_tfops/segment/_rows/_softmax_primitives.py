"""Softmax and logsumexp over segments. These primitives take float32 or float64."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.primitive import Grads, Needs, Primitive, Transpose, Transposed
from torch_tfops._dtensor.rules import Shards
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._hints import Hinted, with_grouping
from torch_tfops.segment._rows import _portable
from torch_tfops.segment._rows._batching import Batch, member_size
from torch_tfops.segment._rows._primitives import Add, Reduce, Spread, new_rows, total_across
from torch_tfops.segment._rows._products import per_row
from torch_tfops.segment._rows._sharding import by_letters

_IDS = "Tensor segment_ids, SymInt num_segments"


class _Exponential(Primitive, is_base=True):
    segment_ids: Tensor
    num_segments: int

    @property
    def segments(self) -> tuple[Tensor, int]:
        return self.segment_ids, self.num_segments

    @staticmethod
    def fake(*args: Any) -> Tensor:
        *_, rows, ids, _count = args
        return new_rows(rows, rows.shape[0], ids)

    @classmethod
    def vmap(cls, info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
        *tensors, ids, count = args
        reduces = cls is LogSumExp
        op = op_name("logsumexp" if reduces else "softmax")
        batch = Batch(info.batch_size, ids, in_dims[-2], count, op)
        out = cls.op(*map(batch.fold, tensors, in_dims), batch.ids, batch.num_segments)
        return batch.unfold(out, count if reduces else member_size(args[0], in_dims[0]))


class Softmax(_Exponential, Transposed):
    schema = f"_segment_softmax(Tensor data, {_IDS}) -> Tensor softmax"
    transpose = Transpose("_segment_softmax_vjp", (..., "softmax", "segment_ids", "num_segments"))
    portable = staticmethod(_portable.softmax)
    sharding = staticmethod(by_letters("ri", "r"))
    softmax: Tensor

    def jvp(self, tangent: Tensor, *_: None) -> Tensor:
        return SoftmaxVjp.op(tangent, self.softmax, *self.segments)  # the Jacobian is symmetric

    @staticmethod
    def combine(shards: Shards, data: Tensor, ids: Tensor, count: int) -> Tensor:
        _, terms, totals = _exponentials_across(shards, data, ids, count)
        divisors = Spread.op(totals.masked_fill(totals == 0, 1), ids, "sum")
        return _portable.zero_dropped(terms / divisors, ids)


class SoftmaxVjp(_Exponential):
    """`softmax * (grad - total(grad * softmax))`, where `total` is over a row's segment."""

    schema = f"_segment_softmax_vjp(Tensor grad, Tensor softmax, {_IDS}) -> Tensor"
    portable = staticmethod(_portable.softmax_vjp)
    sharding = staticmethod(by_letters("rri", "r", leader=1))
    grad: Tensor
    softmax: Tensor

    def vjp(self, needs: Needs, direction: Tensor) -> Grads:
        by_grad = SoftmaxVjp.op(direction, self.softmax, *self.segments) if needs[0] else None
        if not needs[1]:
            return (by_grad,)
        grad, direction = self._kept(self.grad), self._kept(direction)
        centred = grad - self._total(grad * self.softmax)
        return by_grad, direction * centred - grad * self._total(direction * self.softmax)

    def jvp(self, d_grad: Tensor | None, d_softmax: Tensor | None, *_: None) -> Tensor:
        softmax, ids = self.softmax, self.segments
        out = torch.zeros_like(softmax) if d_grad is None else SoftmaxVjp.op(d_grad, softmax, *ids)
        if d_softmax is None:
            return out
        grad = self._kept(self.grad)
        centred = grad - self._total(grad * softmax)
        return out + d_softmax * centred - softmax * self._total(grad * d_softmax)

    @staticmethod
    def combine(shards: Shards, grad: Tensor, softmax: Tensor, ids: Tensor, count: int) -> Tensor:
        totals = total_across(shards, grad * softmax, ids, count)
        return _portable.zero_dropped(softmax * (grad - Spread.op(totals, ids, "sum")), ids)

    def _kept(self, rows: Tensor) -> Tensor:
        return torch.where(per_row(self.segment_ids < 0, rows), 0, rows)

    def _total(self, rows: Tensor) -> Tensor:
        return Spread.op(Add.op(rows, *self.segments, "sum"), self.segment_ids, "sum")


class GroupedSoftmax(Hinted, Softmax):
    schema = with_grouping(Softmax.schema, "_segment_grouped_softmax")
    transpose = Transpose(
        "_segment_grouped_softmax_vjp", (*Softmax.transpose.arguments, "order", "ends")
    )
    plain = Softmax
    order: Tensor | None
    ends: Tensor | None


class GroupedSoftmaxVjp(Hinted, SoftmaxVjp):
    schema = with_grouping(SoftmaxVjp.schema, "_segment_grouped_softmax_vjp")
    plain = SoftmaxVjp


class LogSumExp(_Exponential):
    schema = f"_segment_logsumexp(Tensor data, {_IDS}) -> Tensor"
    portable = staticmethod(_portable.logsumexp)
    sharding = staticmethod(by_letters("ri", "s"))
    data: Tensor

    @staticmethod
    def fake(data: Tensor, ids: Tensor, count: int) -> Tensor:
        return new_rows(data, count, ids)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        return (self._weighted(Spread.op(grad, self.segment_ids, "sum")),)

    def jvp(self, tangent: Tensor, *_: None) -> Tensor:
        return Add.op(self._weighted(tangent), *self.segments, "sum")

    @staticmethod
    def combine(shards: Shards, *args: Any) -> Tensor:
        largest, _, totals = _exponentials_across(shards, *args)
        return largest + totals.log()

    def _weighted(self, values: Tensor) -> Tensor:
        # Whatever follows a result of -inf often sends back NaN, which must not reach masked rows.
        return Softmax.op(self.data, *self.segments) * values.masked_fill(self.data.isneginf(), 0)


def _exponentials_across(
    shards: Shards, data: Tensor, ids: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    largest = Reduce.combine(shards, data, ids, count, "max", None)  # finite, even for only -inf
    shift = Spread.op(largest, ids, "sum")
    terms = torch.where(data == shift, 0, data - shift).exp()
    return largest, terms, total_across(shards, terms, ids, count)

"""Softmax and logsumexp over segments. These primitives take float32 or float64."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.primitive import Grads, Needs, Primitive, Transpose, Transposed
from torch_tfops._dtensor.rules import Shards
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._rows import _portable
from torch_tfops.segment._rows._batching import Batch
from torch_tfops.segment._rows._primitives import Add, Reduce, Spread, new_rows, total_across
from torch_tfops.segment._rows._products import per_row
from torch_tfops.segment._rows._sharding import by_letters

_IDS = "Tensor segment_ids, SymInt num_segments"
_GROUPING = "Tensor? order, Tensor? ends"  # which spares the kernels a sort


class _Exponential(Primitive, is_base=True):
    attempt_dtypes = dtypes.FULL_FLOATS
    segment_ids: Tensor
    num_segments: int

    @classmethod
    def fake(cls, rows: Tensor, *, segment_ids: Tensor, num_segments: int) -> Tensor:
        return new_rows(rows, num_segments if cls is LogSumExp else rows.shape[0], segment_ids)

    @classmethod
    def vmap(cls, info: Any, dims: Any, *args: Any, segment_ids: Tensor, num_segments: int) -> Any:
        """A grouping would not fit the folded ids, so it is left out."""
        reduces, tensors = cls is LogSumExp, args[: dims._fields.index("segment_ids")]
        op = op_name("logsumexp" if reduces else "softmax")
        batch = Batch(info.batch_size, segment_ids, dims.segment_ids, num_segments, op)
        folded = *map(batch.fold, tensors, dims), batch.ids, batch.num_segments
        out = cls.op(*folded) if reduces else cls.op(*folded, None, None)
        return batch.unfold(out, num_segments if reduces else batch.rows)


class _Softmax(_Exponential, is_base=True):
    softmax: Tensor
    order: Tensor | None
    ends: Tensor | None

    def times_jacobian(self, rows: Tensor) -> Tensor:
        """The Jacobian is symmetric, so this serves both modes."""
        segments = self.segment_ids, self.num_segments, self.order, self.ends
        return SoftmaxVjp.op(rows, self.softmax, *segments)


class Softmax(_Softmax, Transposed):
    schema = f"_segment_softmax(Tensor data, {_IDS}, {_GROUPING}) -> Tensor softmax"
    transpose = Transpose(
        "_segment_softmax_vjp", (..., "softmax", "segment_ids", "num_segments", "order", "ends")
    )
    portable = staticmethod(_portable.softmax)
    sharding = staticmethod(by_letters("ri", "r"))
    jvp = _Softmax.times_jacobian

    @staticmethod
    def combine(shards: Shards, data: Tensor, ids: Tensor, count: int) -> Tensor:
        _, terms, totals = _exponentials_across(shards, data, ids, count)
        divisors = Spread.op(totals.masked_fill(totals == 0, 1), ids, "sum")
        return _portable.zero_dropped(terms / divisors, ids)


class SoftmaxVjp(_Softmax):
    """`softmax * (grad - total(grad * softmax))`, where `total` is over a row's segment."""

    schema = f"_segment_softmax_vjp(Tensor grad, Tensor softmax, {_IDS}, {_GROUPING}) -> Tensor"
    portable = staticmethod(_portable.softmax_vjp)
    sharding = staticmethod(by_letters("rri", "r", leader=1))
    grad: Tensor

    def vjp(self, needs: Needs, direction: Tensor) -> Grads:
        by_grad = self.times_jacobian(direction) if needs.grad else None
        if not needs.softmax:
            return (by_grad,)
        grad, direction = self._kept(self.grad), self._kept(direction)
        centred = grad - self._total(grad * self.softmax)
        return by_grad, direction * centred - grad * self._total(direction * self.softmax)

    def jvp(self, d_grad: Tensor | None, d_softmax: Tensor | None) -> Tensor:
        softmax = self.softmax
        out = torch.zeros_like(softmax) if d_grad is None else self.times_jacobian(d_grad)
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
        ids = self.segment_ids
        return Spread.op(Add.op(rows, ids, self.num_segments, "sum"), ids, "sum")


class LogSumExp(_Exponential):
    schema = f"_segment_logsumexp(Tensor data, {_IDS}) -> Tensor"
    portable = staticmethod(_portable.logsumexp)
    sharding = staticmethod(by_letters("ri", "s"))
    data: Tensor

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        return (self._weighted(Spread.op(grad, self.segment_ids, "sum")),)

    def jvp(self, tangent: Tensor) -> Tensor:
        return Add.op(self._weighted(tangent), self.segment_ids, self.num_segments, "sum")

    @staticmethod
    def combine(shards: Shards, *args: Any) -> Tensor:
        largest, _, totals = _exponentials_across(shards, *args)
        return largest + totals.log()

    def _weighted(self, values: Tensor) -> Tensor:
        # Whatever follows a result of -inf often sends back NaN, which must not reach masked rows.
        softmax = Softmax.op(self.data, self.segment_ids, self.num_segments, None, None)
        return softmax * values.masked_fill(self.data.isneginf(), 0)


def _exponentials_across(
    shards: Shards, data: Tensor, ids: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    largest = Reduce.combine(shards, data, ids, count, "max", None)  # finite, even for only -inf
    shift = Spread.op(largest, ids, "sum")
    terms = torch.where(data == shift, 0, data - shift).exp()
    return largest, terms, total_across(shards, terms, ids, count)

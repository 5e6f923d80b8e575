"""Aggregations that reduce with the segment ops."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric.nn import aggr

from torch_tfops import segment
from torch_tfops._torch import patches
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.torchscript import refuse_tracing

# These need no grouping of the ids. The unsorted min and max would turn infinities into limits.
_UNSORTED = {
    "sum": segment.unsorted_segment_sum,
    "mean": segment.unsorted_segment_mean,
    "prod": segment.unsorted_segment_prod,
}


def without_negatives(op: str, name: str, index: Tensor, count: int) -> Tensor:
    """PyG refuses a negative index, whose row the segment ops would drop.

    Where the values cannot be read here, one becomes `count`, which those ops refuse too.
    """
    if not (is_ordinary(index) and index.is_cpu):
        return (index if index.itemsize >= 4 else index.long()).masked_fill(index < 0, count)
    if index.numel() > 0 and (lowest := int(index.min())) < 0:
        raise IndexError(
            f"{op}: {name} must not be negative, got {lowest} at position {int(index.argmin())}"
        )
    return index


def reduce_by_index(rows: Tensor, index: Tensor, count: int, reduction: str) -> Tensor:
    if reduction in _UNSORTED:
        return _UNSORTED[reduction](rows, index, count)
    return segment.segment_reduce(rows, segment.Segments(index, count), reduction)


class _Aggregation(aggr.Aggregation):
    """Replaces the helper through which PyG's aggregations do all of their reducing."""

    _name: ClassVar[str]

    def reduce(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: Any = None,
        dim: int = -2,
        reduce: str = "sum",
    ) -> Tensor:
        if torch.jit.is_tracing():
            refuse_tracing(type(self).__name__, "dim_size")
        rows, reduction = x.movedim(dim, 0), "prod" if reduce == "mul" else reduce
        if index is not None and index.ndim != 1:
            raise ValueError(f"{self!r}: index must be 1-D, got shape {list(index.shape)}")
        if index is None:
            out = segment.segment_reduce(rows, _from_ptr(ptr), reduction)
        else:
            index = without_negatives(type(self).__name__, "index", index, dim_size)
            out = reduce_by_index(rows, index, dim_size, reduction)
        if out.dtype != x.dtype:  # a mean of integers
            out = out.to(torch.get_default_dtype())
        return out.movedim(0, dim).contiguous()

    def __str__(self) -> str:
        # A layer keeps this as its `aggr`, and some branch on it. So they must see PyG's name.
        return self._name


class SumAggregation(_Aggregation, aggr.SumAggregation):
    """Replaces `aggr="sum"` and `aggr="add"`.

    Example:
        >>> x = torch.tensor([[1.0], [2.0], [4.0]])
        >>> pyg.SumAggregation()(x, torch.tensor([1, 0, 1]), dim_size=3).flatten()
        tensor([2., 5., 0.])
    """

    _name = "sum"


class MeanAggregation(_Aggregation, aggr.MeanAggregation):
    """Replaces `aggr="mean"`. An empty set gives 0."""

    _name = "mean"


class MinAggregation(_Aggregation, aggr.MinAggregation):
    """Replaces `aggr="min"`. An empty set gives 0, and ties share the gradient equally."""

    _name = "min"


class MaxAggregation(_Aggregation, aggr.MaxAggregation):
    """Replaces `aggr="max"`. An empty set gives 0, and ties share the gradient equally."""

    _name = "max"


class MulAggregation(_Aggregation, aggr.MulAggregation):
    """Replaces `aggr="mul"`. An empty set gives 1. Unlike PyG's, this also takes `ptr` alone."""

    _name = "mul"

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        return self.reduce(x, index, ptr, dim_size, dim, "mul")


class VarAggregation(_Aggregation, aggr.VarAggregation):
    """Replaces `aggr="var"`, and keeps its formula: the mean square less the squared mean."""

    _name = "var"


class StdAggregation(_Aggregation, aggr.StdAggregation):
    """Replaces `aggr="std"`, and like it gives 0 for a variance of 1e-5 or less."""

    _name = "std"

    def __init__(self, semi_grad: bool = False) -> None:
        super().__init__(semi_grad)
        self.var_aggr = VarAggregation(semi_grad)


class PowerMeanAggregation(_Aggregation, aggr.PowerMeanAggregation):
    """Replaces `aggr="powermean"`."""

    _name = "powermean"


class SoftmaxAggregation(_Aggregation, aggr.SoftmaxAggregation):
    """Replaces `aggr="softmax"`: the sum of `x * softmax(t * x)`. An empty set gives 0."""

    _name = "softmax"

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: Any = None,
        dim: int = -2,
    ) -> Tensor:
        if self.channels != 1:
            self.assert_two_dimensional_input(x, dim)
        ids = _from_ptr(ptr).segment_ids if index is None else index
        scores = x.detach() if self.semi_grad else x
        if self.learn or self.t != 1:
            scores = scores * self.t
        shares = segment.unsorted_segment_softmax(scores.movedim(dim, 0), ids, dim_size)
        return self.reduce(x * shares.movedim(0, dim), index, ptr, dim_size, dim, "sum")


def _from_ptr(ptr: Tensor | None) -> segment.Segments:
    if ptr is None:
        raise ValueError("an aggregation needs index or ptr, got neither")
    return segment.Segments.from_offsets(ptr)


def _as_pygs(module: Any) -> Any:
    if type(module) is VarAggregation:
        return aggr.VarAggregation(module.semi_grad)
    is_ours = isinstance(module, _Aggregation) and type(module).__module__ == "torch_tfops.pyg"
    return str(module) if is_ours else module


@patches.wraps("FusedAggregation")
def admit_to_fused_aggregation(build: Any, self: Any, aggrs: Any) -> None:
    """PyG's `FusedAggregation` takes only its own exact classes, and computes them by itself.

    Listing ours among those would make every `MultiAggregation` of ours bypass the segment ops.
    """
    build(self, list(map(_as_pygs, aggrs)) if isinstance(aggrs, (list, tuple)) else aggrs)

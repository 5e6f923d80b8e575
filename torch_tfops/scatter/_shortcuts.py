"""Two calls that a GPU makes as one primitive, which spares it a sort or many launches.

Only CUDA has their kernels, and only eager calls on rows take them. Every other call runs the
primitives that their portable forms name.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.primitive import Grads, Needs, Primitive
from torch_tfops._dtensor.rules import replicated
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.scatter._checks import fitted
from torch_tfops.segment._internal import (
    AddAlong,
    ExtremumAlong,
    RunIds,
    SoftmaxVjp,
    TakeAlong,
    along,
)


class _Shortcut(Primitive, is_base=True):
    sharding = staticmethod(replicated)

    @classmethod
    def vmap(cls, info: Any, dims: Any, src: Tensor, *rest: Any, caller: str) -> tuple[Tensor, int]:
        """The members are more columns. A call with batched ids never takes a shortcut."""
        if dims[1] is not None:
            raise NotImplementedError(f"{caller}: this primitive's ids cannot be batched")
        return cls.op(src.movedim(dims.src, -1), *rest), src.ndim - 1


class AddRuns(_Shortcut):
    """The sum or mean of the rows between each offset and the next."""

    schema = "_scatter_add_runs(Tensor src, Tensor indptr, bool is_mean, str caller) -> Tensor"
    src_rows: int
    indptr: Tensor
    is_mean: bool
    caller: str

    @staticmethod
    def portable(src: Tensor, indptr: Tensor, is_mean: bool, op: str) -> Tensor:
        ids = RunIds.op(indptr, src.shape[0], op)
        return AddAlong.op(src, ids, 0, indptr.shape[0] - 1, is_mean, True, op)

    @staticmethod
    def fake(src: Tensor, indptr: Tensor) -> Tensor:
        return src.new_empty(indptr.shape[0] - 1, *src.shape[1:])

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        ids = RunIds.op(self.indptr, self.src_rows, self.caller)
        return (TakeAlong.op(grad, ids, 0, grad.shape[0], self.is_mean, True, self.caller),)

    def jvp(self, tangent: Tensor) -> Tensor:
        return AddRuns.op(tangent, self.indptr, self.is_mean, self.caller)


class IndexSoftmax(_Shortcut):
    """`Softmax`, with torch_scatter's NaNs, and with no dropped rows."""

    schema = (
        "_scatter_softmax(Tensor src, Tensor segment_ids, SymInt num_segments, str caller) "
        "-> Tensor softmax"
    )
    softmax: Tensor
    segment_ids: Tensor
    num_segments: int

    @staticmethod
    def portable(src: Tensor, ids: Tensor, count: int, op: str) -> Tensor:
        where = ids, 0, count
        largest, _ = ExtremumAlong.op(src.detach(), *where, True, False, op)
        terms = (src - TakeAlong.op(largest, *where, False, False, op)).exp()
        totals = AddAlong.op(terms, *where, False, False, op)
        return terms / TakeAlong.op(totals, *where, False, False, op)

    @staticmethod
    def fake(src: Tensor) -> Tensor:
        return src.new_empty(src.shape)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        return (self.jvp(grad),)

    def jvp(self, tangent: Tensor) -> Tensor:
        return SoftmaxVjp.op(tangent, self.softmax, self.segment_ids, self.num_segments, None, None)


def add_runs(op: str, src: Tensor, indptr: Tensor, is_mean: bool) -> Tensor | None:
    if not (_are_plain(src, indptr) and indptr.ndim == 1 and len(indptr) > 0):
        return None
    return AddRuns.op(src, indptr, is_mean, op)


def softmax(op: str, src: Tensor, index: Tensor, dim: int, size: int | None) -> Tensor | None:
    if not (_are_plain(src, index) and type(dim) is int and dim in (0, -src.ndim)):
        return None
    ids = fitted(op, src, index, dim)
    if ids.shape[1:].numel() != 1 or not (size is None or (type(size) is int and size >= 0)):
        return None
    size = along.extent(ids) if size is None else size
    return dtypes.cast(IndexSoftmax.op(dtypes.widened(src), ids.flatten(), size, op), src.dtype)


def _are_plain(src: Tensor, ids: Tensor) -> bool:
    if not (is_ordinary(src) and src.is_cuda and is_ordinary(ids) and ids.device == src.device):
        return False
    return src.dtype in dtypes.FLOATS and src.ndim > 0 and ids.dtype in (torch.int64, torch.int32)

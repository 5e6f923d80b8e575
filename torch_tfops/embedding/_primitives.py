"""What lookups need beside the segment primitives, which do all their arithmetic."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.primitive import Grads, Needs, Primitive
from torch_tfops._core.rules import all_batch_first
from torch_tfops._core.traceable import change_of, with_gradient_of
from torch_tfops._dtensor.rules import Layout
from torch_tfops.embedding import _portable
from torch_tfops.segment._internal import OfIds


class Bags(OfIds):
    """Checks offsets, and returns the bag of each index, or -1 for padding, and their grouping.

    Without `padding` the bags are sorted, and `order` is empty.
    """

    schema = (
        "_embedding_bags(Tensor input, Tensor offsets, bool has_last, SymInt? padding, str op) "
        "-> (Tensor segment_ids, Tensor order, Tensor ends)"
    )
    portable = staticmethod(_portable.bags)

    @staticmethod
    def fake(input: Tensor, offsets: Tensor, has_last: bool, padding: int | None) -> Any:
        *batch, length = input.shape
        return (
            input.new_empty(input.shape, dtype=torch.int32),
            input.new_empty((*batch, 0 if padding is None else length), dtype=torch.int64),
            input.new_empty((*batch, offsets.shape[-1] - int(has_last)), dtype=torch.int64),
        )


class DivideDerivative(Primitive):
    """Copies rows, and divides the derivative of each by its count."""

    schema = "_embedding_divide_derivative(Tensor rows, Tensor counts) -> Tensor"
    has_native_kernels = False
    reads_on_host = False
    counts: Tensor

    @staticmethod
    def portable(rows: Tensor) -> Tensor:
        return rows.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def lowered(rows: Tensor, counts: Tensor) -> Tensor:
        return with_gradient_of(DivideDerivative(counts=counts).jvp(change_of(rows)), rows)

    @staticmethod
    def fake(rows: Tensor) -> Tensor:
        return rows.new_empty(rows.shape)

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        return (self.jvp(grad),)

    def jvp(self, tangent: Tensor) -> Tensor:
        wide = torch.promote_types(tangent.dtype, torch.float32)  # a count may not fit in a half
        return (tangent / self.counts.unsqueeze(-1).to(wide)).to(tangent.dtype)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Tensor) -> tuple[Tensor, int]:
        return DivideDerivative.op(*all_batch_first(args, dims, info.batch_size)), 0

    @staticmethod
    def sharding(rows: Tensor, counts: Tensor) -> Layout:
        return Layout([range(rows.ndim), range(counts.ndim)], [range(rows.ndim)])

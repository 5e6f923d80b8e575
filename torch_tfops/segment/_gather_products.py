"""The rows of a gather, for the few cases that need them, and the derivatives of their product."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.rules import Grads
from torch_tfops._core.tracing import may_be_differentiated
from torch_tfops.segment._gather_portable import by_head, scaled
from torch_tfops.segment._ids import CheckedIndices
from torch_tfops.segment._primitives import Reduce, ReduceVjp, Spread
from torch_tfops.segment._products import per_row

if TYPE_CHECKING:
    from torch_tfops.segment._gather_primitives import Gather


def messages(gather: "Gather", table: Tensor, weights: Tensor | None) -> Tensor:
    """The row that each edge carries. Those of dropped edges mean nothing, and pass no gradient."""
    indices, ids = gather.edges[:2]
    is_dropped = ids < 0
    if indices is not None:
        indices = CheckedIndices.op(indices, ids, table.shape[0], gather.op)
        if table.dtype in dtypes.INTEGERS:  # which Spread does not take
            return torch.cat([table, table.new_zeros(1, *table.shape[1:])])[indices]
        table = Spread.op(table, torch.where(is_dropped, -1, indices), "sum")
    if weights is None:
        return table
    rows = torch.where(per_row(is_dropped, table), 0, table)
    return scaled(rows, torch.where(is_dropped.unsqueeze(1), 0, weights))


def product_vjp(
    gather: "Gather", table: Tensor, weights: Tensor | None, result: Tensor, grad: Tensor
) -> Grads:
    if not may_be_differentiated(table, weights):
        return _product_vjp_by_tables(gather, table, weights, grad)
    ids, sources = gather.edges.ids, gather.edges.transposed().ids
    by_message = ReduceVjp.op(grad, messages(gather, table, weights), result.detach(), ids, "prod")
    by_table = Reduce.op(scaled(by_message, weights), sources, table.shape[0], "sum", None)
    if weights is None:
        return (by_table,)
    return by_table, by_head(by_message * messages(gather, table, None), weights.shape[1]).sum(2)


def _product_vjp_by_tables(
    gather: "Gather", table: Tensor, weights: Tensor | None, grad: Tensor
) -> Grads:
    """Builds no row per edge, but its own derivative would be wrong at a zero.

    Elements and weights are all factors. The product of the others is the whole product over this
    one, or, if this is the segment's only zero, the product of the nonzero factors.
    """
    back, ids = gather.transposed(table.shape[0]), gather.edges.ids
    table = table.to(dtypes.accumulator(table.dtype))
    is_zero = table == 0
    zeros = gather.reduce(is_zero.to(table.dtype.to_real()))
    factors = None
    if weights is not None:
        zero_weights = Reduce.op(
            (weights == 0).to(weights.dtype), ids, gather.num_segments, "sum", None
        )
        zeros = zeros + scaled(torch.ones_like(zeros), zero_weights)
        factors = weights.masked_fill(weights == 0, 1)
    nonzero = grad * gather.reduce(table.masked_fill(is_zero, 1), factors, "prod").conj()
    whole, at_zero = (torch.where(zeros == count, nonzero, 0) for count in (0, 1))
    by_table = torch.where(is_zero, back.reduce(at_zero), _over(back.reduce(whole), table.conj()))
    if weights is None:
        return (by_table.to(grad.dtype),)
    whole, at_zero = (
        Spread.op(by_head(x, weights.shape[1]).sum(2), ids, "sum") for x in (whole, at_zero)
    )
    return by_table, torch.where(weights == 0, at_zero, _over(whole, weights))


def _over(products: Tensor, factors: Tensor) -> Tensor:
    # A NaN that no segment uses must get a gradient of 0.
    return torch.where(products == 0, 0, products / factors)

"""The gradient of a gathered product from tables alone, with no row for each edge.

The table's elements and the weights are all *factors*. The gradient in one factor is the product of
the others in its segment. That is the segment's whole product divided by this factor or, if this is
the segment's only zero, the product of the nonzero factors. Numbers are split into mantissas and
exponents, so that a whole product may lie outside the dtype's range. Segments are then sorted into
three *bands* by the size of their product, and each band is summed at a scale of its own.

Differentiating this gradient again gives a wrong result at a zero.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.primitive import Grads
from torch_tfops.segment._edges._portable import by_head, scaled
from torch_tfops.segment._rows._primitives import Add, Spread
from torch_tfops.segment._rows._products import split_exponents, times_power_of_two

Reduction = Callable[..., Tensor]


class _Factors(NamedTuple):
    is_zero: Tensor
    mantissas: Tensor  # 1 at a zero
    exponents: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "_Factors":
        is_zero = values == 0
        return cls(is_zero, *split_exponents(values.masked_fill(is_zero, 1)))


def vjp_by_tables(
    reduce: Reduction, back: Reduction, ids: Tensor, table: Tensor, weights: Any, grad: Tensor
) -> Grads:
    """`reduce` reduces the table into segments, and `back` the segments into the table."""
    elements = _Factors.of(table.to(dtypes.accumulator(table.dtype)))
    scales = None if weights is None else _Factors.of(weights)
    zeros, mantissas, exponents = _products(reduce, ids, elements, scales)
    whole, at_zero = (torch.where(zeros == count, grad * mantissas.conj(), 0) for count in (0, 1))
    at_zero = times_power_of_two(at_zero, exponents)
    # A product that matters is within twice the dtype's range, which three bands of sizes cover.
    band = -1.5 * math.log2(torch.finfo(whole.dtype).tiny)
    shifts = (exponents / band).round().clamp(-1, 1) * band
    whole = times_power_of_two(whole, exponents - shifts)

    def gradient(factors: _Factors, add_up: Callable[[Tensor], Tensor]) -> Tensor:
        def of_band(shift: float) -> Tensor:
            totals = add_up(torch.where(shifts == shift, whole, 0))
            # A NaN that no segment uses must get a gradient of 0.
            quotients = torch.where(totals == 0, 0, totals / factors.mantissas.conj())
            return times_power_of_two(quotients, shift - factors.exponents)

        return torch.where(
            factors.is_zero, add_up(at_zero), of_band(-band) + of_band(0) + of_band(band)
        )

    by_table = gradient(elements, back).to(grad.dtype)
    if scales is None:
        return (by_table,)
    heads = scales.is_zero.shape[1]
    return by_table, gradient(scales, lambda x: Spread.op(by_head(x, heads).sum(2), ids, "sum"))


def _products(
    reduce: Reduction, ids: Tensor, elements: _Factors, scales: _Factors | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each segment's number of zeros, and its other factors' product as mantissa and exponent."""

    def total(term: Callable[[_Factors], Tensor]) -> Tensor:
        totals = reduce(term(elements))
        if scales is None:
            return totals
        of_heads = Add.op(term(scales), ids, totals.shape[0], "sum")
        return totals + scaled(torch.ones_like(totals), of_heads)

    def product(term: Callable[[_Factors], Tensor]) -> Tensor:
        return reduce(term(elements), None if scales is None else term(scales), "prod")

    # Even mantissas leave the range in a long segment. Their logarithms do not, but round more.
    exact = product(lambda x: x.mantissas)
    logs = total(lambda x: x.mantissas.abs().log2())
    carries = logs.round().nan_to_num(0, 0, 0)
    mantissas = torch.where(
        exact.abs().log2().abs() < 100,
        times_power_of_two(exact, -carries),
        product(lambda x: x.mantissas.sgn()) * (logs - carries).exp2(),
    )
    zeros = total(lambda x: x.is_zero.to(logs.dtype))
    return zeros, mantissas, total(lambda x: x.exponents) + carries

"""Products for a lowered program, which must trace at any number of rows.

The scan of `_products.py` cannot, since its depth of recursion depends on that number. *Slots* are
defined in `_portable.py`.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_tfops._torch.lowering import keeps_gradients
from torch_tfops.segment._rows._products import per_row, split_exponents, times_power_of_two

Total = Callable[[Tensor], Tensor]  # of each slot's rows


def product(rows: Tensor, slots: Tensor, count: int, total: Total) -> Tensor:
    """Torch's gradient divides the whole product, so it serves only where that is well in range.

    Elsewhere the gradient comes from a linear term. Torch then sees a product of zeros, for which
    it refuses a second derivative.
    """
    point = rows.detach()
    whole = _multiplied(point, slots, count)
    if not (keeps_gradients() and (rows.is_floating_point() or rows.is_complex())):
        return whole
    rows = rows.masked_fill(per_row(slots == count, rows), 1)
    point, limits = rows.detach(), torch.finfo(rows.dtype)
    size = _multiplied(point.abs().masked_fill(point == 0, 1), slots, count)
    is_usual = (size > limits.tiny / limits.eps) & (size < limits.max * limits.eps)
    if rows.is_complex():  # for which torch has no gradient
        is_usual = torch.zeros_like(is_usual)
    usual = _multiplied(torch.where(is_usual[slots], rows.real, 0), slots, count)
    # With an infinite factor, each term is the whole product, and 0 would make it NaN.
    is_finite = total((~point.isfinite()).long()) == 0
    changes = torch.where(is_usual[slots], 0, rows - torch.where(is_finite[slots], point, 0))
    mantissas, exponents = _of_the_others(point, slots, count, total)
    linear = total(times_power_of_two(changes, exponents) * mantissas)
    return torch.where(is_usual, usual.to(rows.dtype), whole + linear)


def product_of_others(data: Tensor, slots: Tensor, count: int, total: Total) -> Tensor:
    others = times_power_of_two(*_of_the_others(data.detach(), slots, count, total))
    # These are zeros, from an op that raises if its derivative is asked for.
    return others + torch.floor_divide(data.abs().nan_to_num(0, 0).clamp(max=1), 2)


def _multiplied(rows: Tensor, slots: Tensor, count: int) -> Tensor:
    ones = rows.new_ones(count + 1, *rows.shape[1:])
    return ones.scatter_reduce(0, per_row(slots, rows).expand_as(rows), rows, "prod")


def _of_the_others(data: Tensor, slots: Tensor, count: int, total: Total) -> tuple[Tensor, Tensor]:
    """For each row, the product of the others in its slot, as a mantissa and an exponent.

    It comes from the slot's sum of logarithms, less the row's own.
    """
    mantissas, exponents = split_exponents(data)
    sizes = mantissas.abs()
    kinds = [sizes == 0, sizes == math.inf, sizes.isnan()]
    terms = [sizes.log2().nan_to_num(0, 0, 0), exponents, *(kind.to(sizes.dtype) for kind in kinds)]
    logs, exponents, zeros, infinities, nans = (total(term)[slots] - term for term in terms)
    signs = mantissas.sgn() if data.is_complex() else mantissas.sign()
    signs = signs.masked_fill(kinds[0] | kinds[2], 1)
    carries = logs.round()
    sizes = (logs - carries).exp2().masked_fill(infinities > 0, math.inf).masked_fill(zeros > 0, 0)
    sizes = sizes.masked_fill((nans > 0) | kinds[2], math.nan)
    exponents = (exponents + carries).masked_fill(zeros + infinities + nans > 0, 0)
    return sizes * (_multiplied(signs, slots, count)[slots] / signs), exponents

"""The segment primitives in plain torch ops, for devices that have no native kernel.

Dropped rows go to a spare segment at the end, so no shape depends on the ids' values.
"""

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._ids._portable import checked_ids
from torch_tfops.segment._rows._products import per_row, product_of_others, running_products

_SIGN_BIT = -(2**63)


def reduce(
    data: Tensor,
    ids: Tensor,
    count: int,
    reduction: str,
    fill: Tensor | None = None,
    *,
    clamps: bool = True,
) -> Tensor:
    slots = _slots(ids, count, reduction)
    rows = data.to(dtypes.accumulator(data.dtype))
    dtype = data.dtype
    if reduction == "prod":
        totals = _product(rows, slots, count)
    elif reduction in ("min", "max"):
        totals = _extremum(rows, slots, count, reduction, dtype, clamps)
    else:
        totals = _sum(rows, slots, count)
    if reduction in ("mean", "sqrt_n"):
        dtype = dtypes.quotient(dtype)
        if data.dtype in dtypes.INTEGERS:
            totals = (totals if data.dtype.is_signed else totals.to(torch.uint64)).to(dtype)
        totals = divided(totals, _sizes(slots, count), reduction)
    if fill is not None:
        totals = torch.where(
            per_row(_sizes(slots, count) == 0, totals), fill.to(rows.dtype), totals
        )
    return totals[:count].to(dtype).clone(memory_format=torch.contiguous_format)


def spread(values: Tensor, ids: Tensor, reduction: str) -> Tensor:
    slots = _slots(ids, values.shape[0], reduction)
    table = _table(values)
    if reduction != "sum":
        table = divided(table, _sizes(slots, values.shape[0]), reduction)
    return table.to(values.dtype)[slots].contiguous()


def reduce_jvp(
    tangent: Tensor, data: Tensor, result: Tensor, ids: Tensor, reduction: str
) -> Tensor:
    count = result.shape[0]
    slots = _slots(ids, count, reduction)
    terms = _times_jacobian(tangent, data, result, slots, reduction, conjugate=False)
    return _sum(terms, slots, count)[:count].to(data.dtype, copy=True)


def reduce_vjp(grad: Tensor, data: Tensor, result: Tensor, ids: Tensor, reduction: str) -> Tensor:
    slots = _slots(ids, result.shape[0], reduction)
    terms = _times_jacobian(_table(grad)[slots], data, result, slots, reduction, conjugate=True)
    return zero_dropped(terms, ids).to(data.dtype)


def winners(data: Tensor, ids: Tensor, count: int, largest: bool) -> Tensor:
    reduction = "max" if largest else "min"
    slots = _slots(ids, count, f"arg{reduction}")
    rows = data.to(dtypes.accumulator(data.dtype))
    wins = (
        rows == _extremum(rows, slots, count, reduction, data.dtype, False)[slots]
    ) | rows.isnan()
    positions = per_row(torch.arange(len(ids), device=ids.device), rows)
    firsts = _extremum(
        torch.where(wins, positions, len(ids)), slots, count, "min", torch.int64, True
    )
    return firsts[:count].masked_fill(firsts[:count] >= len(ids), -1)


def logsumexp(data: Tensor, ids: Tensor, count: int) -> Tensor:
    largest, _, totals = _exponentials(data, _slots(ids, count, "logsumexp"), count)
    return (largest + totals.log())[:count].clone()


def softmax(data: Tensor, ids: Tensor, count: int) -> Tensor:
    slots = _slots(ids, count, "softmax")
    _, terms, totals = _exponentials(data, slots, count)
    return zero_dropped(terms / totals.masked_fill(totals == 0, 1)[slots], ids)


def softmax_vjp(grad: Tensor, softmax: Tensor, ids: Tensor, count: int) -> Tensor:
    slots = _slots(ids, count, "softmax")
    return zero_dropped(softmax * (grad - _sum(grad * softmax, slots, count)[slots]), ids)


def _exponentials(data: Tensor, slots: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    # The largest of only -inf is finite here, so a fully masked segment has terms of 0.
    largest = _extremum(data, slots, count, "max", data.dtype, True)
    terms = torch.where(data == largest[slots], 0, data - largest[slots]).exp()
    return largest, terms, _sum(terms, slots, count)


def zero_dropped(rows: Tensor, ids: Tensor) -> Tensor:
    return rows.masked_fill(per_row(ids < 0, rows), 0).contiguous()


def _times_jacobian(
    values: Tensor, data: Tensor, result: Tensor, slots: Tensor, reduction: str, *, conjugate: bool
) -> Tensor:
    count = result.shape[0]
    data = data.to(dtypes.accumulator(data.dtype))
    if reduction != "prod":
        wins = data == _table(result)[slots]
        return torch.where(wins, values.to(data.dtype) / _sum(wins.long(), slots, count)[slots], 0)
    others = product_of_others(data, slots)
    return values * (others.conj_physical() if conjugate else others)


def _slots(ids: Tensor, count: int, reduction: str) -> Tensor:
    ids = checked_ids(ids, count, op_name(reduction))
    return ids.masked_fill(ids < 0, count)


def _table(values: Tensor) -> Tensor:
    values = values.to(dtypes.accumulator(values.dtype))
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])


def _sizes(slots: Tensor, count: int) -> Tensor:
    return _sum(torch.ones_like(slots), slots, count)


def divided(totals: Tensor, sizes: Tensor, reduction: str) -> Tensor:
    sizes = sizes.clamp(min=1).to(totals.dtype.to_real())
    return totals / per_row(sizes.sqrt() if reduction == "sqrt_n" else sizes, totals)


def _sum(rows: Tensor, slots: Tensor, count: int) -> Tensor:
    totals = rows.new_zeros(count + 1, *rows.shape[1:])
    block = min(max(64 * count, 2**14), 2**22)  # a long running sum of floats would stall
    for some_rows, some_slots in zip(rows.split(block), slots.split(block), strict=True):
        totals += torch.zeros_like(totals).index_add_(0, some_slots, some_rows)
    return totals


def _product(rows: Tensor, slots: Tensor, count: int) -> Tensor:
    # scatter_reduce cannot multiply complex numbers on every device.
    slots, order = slots.sort(stable=True)
    running = running_products(rows[order], slots, rows.new_ones(()), torch.mul)
    sizes = _sizes(slots, count)
    last = torch.where(sizes > 0, sizes.cumsum(0), 0)
    return torch.cat([rows.new_ones(1, *rows.shape[1:]), running])[last]


def _extremum(
    rows: Tensor, slots: Tensor, count: int, reduction: str, dtype: torch.dtype, clamps: bool
) -> Tensor:
    if dtype == torch.uint64:  # flipping the top bit gives int64s in the same order
        return _extremum(rows ^ _SIGN_BIT, slots, count, reduction, torch.int64, True) ^ _SIGN_BIT
    is_limited = clamps or not dtype.is_floating_point
    lowest, highest = dtypes.LIMITS[dtype] if is_limited else (-torch.inf, torch.inf)
    start = lowest if reduction == "max" else highest
    totals = rows.new_full((count + 1, *rows.shape[1:]), start)
    totals.scatter_reduce_(0, per_row(slots, rows).expand_as(rows), rows, f"a{reduction}")
    if not dtype.is_floating_point:
        return totals
    # Not every device's scatter_reduce passes NaN on.
    return totals.masked_fill(_sum(rows.isnan().long(), slots, count) > 0, torch.nan)

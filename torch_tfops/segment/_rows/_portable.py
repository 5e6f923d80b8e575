"""The segment primitives in torch's own ops, for devices that have no native kernel.

Dropped rows go to a spare segment at the end, so no shape depends on the ids' values. A row's
*slot* is its id, or that spare segment. With `clamps`, a min or max starts from the dtype's finite
limit, as TensorFlow's unsorted ops do, and not from infinity.
"""

import functools

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.traceable import add_at, change_of, with_gradient_of, zeros_with_gradient_of
from torch_tfops._torch.lowering import is_lowering, keeps_gradients
from torch_tfops.segment._checks import op_name
from torch_tfops.segment._ids._portable import checked_ids
from torch_tfops.segment._rows import _lowered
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
        totals = _extremum(rows.detach(), slots, count, reduction, dtype, clamps)
        if keeps_gradients() and rows.is_floating_point():  # torch's gradient ties with the start
            changes = _among_ties(change_of(rows), rows == totals[slots], slots, count)
            totals = with_gradient_of(_sum(changes, slots, count), totals)
    else:
        totals = _sum(rows, slots, count)
    if reduction in ("mean", "sqrt_n"):
        dtype = dtypes.quotient(dtype)
        if data.dtype in dtypes.INTEGERS:
            totals = (totals if data.dtype.is_signed else totals.to(torch.uint64)).to(dtype)
        totals = divided(totals, _sizes(slots, count), reduction)
    if fill is not None:
        totals = torch.where(
            per_row(_sizes(slots, count) == 0, totals), fill.detach().to(rows.dtype), totals
        )
    return totals[:count].to(dtype).clone(memory_format=torch.contiguous_format)


def spread(values: Tensor, ids: Tensor, reduction: str) -> Tensor:
    slots = _slots(ids, values.shape[0], reduction)
    table = _table(values)
    if reduction != "sum":
        table = divided(table, _sizes(slots, values.shape[0]), reduction)
    return table.index_select(0, slots).to(values.dtype).contiguous()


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
    wins = rows == _extremum(rows, slots, count, reduction, data.dtype, False)[slots]
    wins = wins | rows.isnan() if rows.is_floating_point() else wins
    length = ids.shape[0]
    positions = torch.where(wins, per_row(torch.arange(length, device=ids.device), rows), length)
    firsts = _extremum(positions, slots, count, "min", torch.int64, True)[:count]
    return firsts.masked_fill(firsts >= length, -1)


def logsumexp(data: Tensor, ids: Tensor, count: int) -> Tensor:
    slots = _slots(ids, count, "logsumexp")
    largest, _, totals = _exponentials(data, slots, count)
    return (largest + totals.log())[:count].clone()


def softmax(data: Tensor, ids: Tensor, count: int) -> Tensor:
    slots = _slots(ids, count, "softmax")
    _, terms, totals = _exponentials(data, slots, count)
    divisors = totals.masked_fill(totals == 0, 1)[slots]
    return zero_dropped(terms / divisors, ids)


def softmax_vjp(grad: Tensor, softmax: Tensor, ids: Tensor, count: int) -> Tensor:
    slots = _slots(ids, count, "softmax")
    if keeps_gradients():
        grad, softmax = zero_dropped(grad, ids), zero_dropped(softmax, ids)
    return zero_dropped(softmax * (grad - _sum(grad * softmax, slots, count)[slots]), ids)


def _exponentials(data: Tensor, slots: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    # The largest of only -inf is finite here, so a fully masked segment has terms of 0.
    largest = _extremum(data.detach(), slots, count, "max", data.dtype, True)
    if keeps_gradients():  # dropped and masked rows must get no gradient, not even NaN
        data = data.masked_fill(data.isneginf() | per_row(slots == count, data), -torch.inf)
    shift = largest[slots]
    is_top = (data == shift) & (shift == torch.inf)
    at_top = zeros_with_gradient_of(data.where(is_top, 0)) if keeps_gradients() else 0
    terms = torch.where(is_top, at_top, data - shift).exp()
    return largest, terms, _sum(terms, slots, count)


def zero_dropped(rows: Tensor, ids: Tensor) -> Tensor:
    return rows.masked_fill(per_row(ids < 0, rows), 0).contiguous()


def _times_jacobian(
    values: Tensor, data: Tensor, result: Tensor, slots: Tensor, reduction: str, *, conjugate: bool
) -> Tensor:
    count = result.shape[0]
    data = data.to(dtypes.accumulator(data.dtype))
    if reduction != "prod":
        return _among_ties(values.to(data.dtype), data == _table(result)[slots], slots, count)
    if is_lowering():
        total = functools.partial(_sum, slots=slots, count=count)
        others = _lowered.product_of_others(data, slots, count, total)
    else:
        others = product_of_others(data, slots)
    return values * (others.conj_physical() if conjugate and others.is_complex() else others)


def _among_ties(values: Tensor, wins: Tensor, slots: Tensor, count: int) -> Tensor:
    return torch.where(wins, values / _sum(wins.long(), slots, count).clamp(min=1)[slots], 0)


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
    length, row_shape = rows.shape[0], rows.shape[1:]
    # A long float32 sum stops growing once its terms round away, so rows are added in blocks.
    block = torch.sym_min(torch.sym_max(64 * count, 2**14), 2**22)
    if rows.dtype.to_real() != torch.float32 or (length <= block) is True:
        return add_at(rows.new_zeros(count + 1, *row_shape), 0, slots, rows)
    if is_lowering():  # which cannot loop over the blocks, so each gets a table of its own
        blocks = length // block + 1
        tables = torch.arange(length, device=slots.device) // block
        totals = rows.new_zeros(blocks * (count + 1), *row_shape)
        totals = add_at(totals, 0, tables * (count + 1) + slots, rows)
        return totals.view(blocks, count + 1, *row_shape).sum(0)
    totals = rows.new_zeros(count + 1, *row_shape)
    for some_rows, some_slots in zip(rows.split(block), slots.split(block), strict=True):
        totals += torch.zeros_like(totals).index_add_(0, some_slots, some_rows)
    return totals


def _product(rows: Tensor, slots: Tensor, count: int) -> Tensor:
    if is_lowering():
        return _lowered.product(rows, slots, count, lambda terms: _sum(terms, slots, count))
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
    # ONNX export would round the value of a `full` to float32.
    first = torch.scalar_tensor(start, dtype=rows.dtype, device=rows.device)
    totals = first.expand(count + 1, *rows.shape[1:]).clone()
    totals.scatter_reduce_(0, per_row(slots, rows).expand_as(rows), rows, f"a{reduction}")
    if not dtype.is_floating_point:
        return totals
    # Not every device's scatter_reduce passes NaN on.
    return totals.masked_fill(_sum(rows.isnan().long(), slots, count) > 0, torch.nan)

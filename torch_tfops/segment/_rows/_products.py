"""Segment products by a scan, in torch's own ops.

A scan never divides, so it and all its derivatives are right with any number of zeros.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._dtensor import detection
from torch_tfops._dtensor.detection import is_dtensor

Multiply = Callable[[Tensor, Tensor], Tensor]


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Shapes one value per row to broadcast against `like`."""
    return values[(..., *[None] * (like.ndim - 1))]


def product_hessian_times(data: Tensor, direction: Tensor, ids: Tensor) -> Tensor:
    """For each element, the derivative along `direction` of the product of the others in its
    segment. Half types give float32, and dropped rows give 0.
    """
    if is_dtensor(data):  # which would take minutes to plan the scan's many small ops
        return detection.dispatch().on_whole_tensors(product_hessian_times, data, direction, ids)
    dtype = dtypes.accumulator(data.dtype)
    # Dual numbers: a value and its derivative.
    duals = torch.stack([data.to(dtype), direction.to(dtype)], dim=-1)
    return _of_the_others(duals, ids, _multiply_duals)[..., 1]


def product_of_others(data: Tensor, ids: Tensor) -> Tensor:
    """For each element, the product of the others in its segment.

    Mantissas and exponents are kept apart, so no partial product is out of range.
    """
    mantissas, exponents = _of_the_others(_scaled(data, 0), ids, _multiply_scaled).unbind(-1)
    return times_power_of_two(mantissas, exponents.real)


def split_exponents(values: Tensor) -> tuple[Tensor, Tensor]:
    """Mantissas near 1, and whole exponents. Zeros, infinities and NaNs are their own mantissas."""
    exponents = values.abs().log2().round().nan_to_num(0, 0, 0)
    return times_power_of_two(values, -exponents), exponents


def times_power_of_two(values: Tensor, exponents: Tensor) -> Tensor:
    limit = -2 * math.log2(torch.finfo(values.dtype).tiny)  # each half stays a normal number
    exponents = exponents.clamp(-limit, limit)
    half = (exponents / 2).floor()
    return values * half.exp2() * (exponents - half).exp2()


def running_products(rows: Tensor, ids: Tensor, one: Tensor, multiply: Multiply) -> Tensor:
    """The product of each row with the earlier rows of its segment, for sorted ids.

    Pairs of rows are multiplied and scanned at half the length, so the work is linear.
    """
    count = rows.shape[0]
    if count <= 1:
        return rows
    even, even_ids, odd, odd_ids = rows[::2], ids[::2], rows[1::2], ids[1::2]
    pairs = multiply(_carried(even[: count // 2], even_ids[: count // 2], odd_ids, one), odd)
    odd = running_products(pairs, odd_ids, one, multiply)
    later = (count - 1) // 2
    even = multiply(_carried(odd[:later], odd_ids[:later], even_ids[1:], one), even[1:])
    middle = torch.stack([odd[:later], even], dim=1).reshape(2 * later, *rows.shape[1:])
    return torch.cat([rows[:1], middle, odd[later:]])


def _of_the_others(pairs: Tensor, ids: Tensor, multiply: Multiply) -> Tensor:
    """For numbers that are pairs in the last dimension, of which (1, 0) is the identity."""
    ids, order = ids.sort(stable=True)
    one = (torch.arange(2, device=pairs.device) == 0).to(pairs.dtype)
    pairs = torch.where(per_row(ids < 0, pairs), one, pairs.index_select(0, order))
    before = _products_before(pairs, ids, one, multiply)
    after = _products_before(pairs.flip(0), ids.flip(0), one, multiply).flip(0)
    return multiply(before, after).index_select(0, order.argsort())


def _products_before(pairs: Tensor, ids: Tensor, one: Tensor, multiply: Multiply) -> Tensor:
    running = running_products(pairs, ids, one, multiply)
    first = one.expand_as(pairs[:1])
    return torch.cat([first, _carried(running[:-1], ids[:-1], ids[1:], one)])


def _carried(rows: Tensor, ids: Tensor, next_ids: Tensor, one: Tensor) -> Tensor:
    return torch.where(per_row(ids == next_ids, rows), rows, one)


def _multiply_duals(left: Tensor, right: Tensor) -> Tensor:
    (a, da), (b, db) = left.unbind(-1), right.unbind(-1)
    return torch.stack([a * b, a * db + da * b], dim=-1)


def _multiply_scaled(left: Tensor, right: Tensor) -> Tensor:
    return _scaled(left[..., 0] * right[..., 0], left[..., 1] + right[..., 1])


def _scaled(values: Tensor, exponents: Tensor | int) -> Tensor:
    """`values * 2**exponents`, as a pair."""
    mantissas, more = split_exponents(values)
    return torch.stack([mantissas, (exponents + more).to(values.dtype)], dim=-1)

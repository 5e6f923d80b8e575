"""Segment products by a scan, in plain torch ops.

A scan never divides, so it and all its derivatives are right with any number of zeros.
"""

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
    ids, order = ids.sort(stable=True)
    # Dual numbers: a value and its derivative, side by side in the last dimension.
    duals = torch.stack([data.to(dtype), direction.to(dtype)], dim=-1).index_select(0, order)
    one = (torch.arange(2, device=data.device) == 0).to(dtype)
    duals = torch.where(per_row(ids < 0, duals), one, duals)
    before = _products_before(duals, ids, one)
    after = _products_before(duals.flip(0), ids.flip(0), one).flip(0)
    return _multiply_duals(before, after)[..., 1].index_select(0, order.argsort())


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


def _products_before(duals: Tensor, ids: Tensor, one: Tensor) -> Tensor:
    running = running_products(duals, ids, one, _multiply_duals)
    first = one.expand_as(duals[:1])
    return torch.cat([first, _carried(running[:-1], ids[:-1], ids[1:], one)])


def _carried(rows: Tensor, ids: Tensor, next_ids: Tensor, one: Tensor) -> Tensor:
    return torch.where(per_row(ids == next_ids, rows), rows, one)


def _multiply_duals(left: Tensor, right: Tensor) -> Tensor:
    (a, da), (b, db) = left.unbind(-1), right.unbind(-1)
    return torch.stack([a * b, a * db + da * b], dim=-1)

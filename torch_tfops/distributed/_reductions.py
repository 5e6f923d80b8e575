"""Segment reductions over the rows of all ranks. Each reduces its own, and the results meet."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.dtypes import widened
from torch_tfops.distributed._shards import Shards
from torch_tfops.segment._primitives import Reduce
from torch_tfops.segment._products import per_row

ROW = "row"


def by_row(data: Tensor) -> list[str | int]:
    """The names of a tensor with a row for each id. Columns are named by their dimension."""
    return [ROW, *range(1, data.ndim)]


def by_segment(data: Tensor) -> list[int | None]:
    return [None, *range(1, data.ndim)]


def total(shards: Shards, rows: Tensor, ids: Tensor, count: int) -> Tensor:
    return shards.all_reduce(Reduce.op(widened(rows), ids, count, "sum", None), "sum")


def sizes(shards: Shards, ids: Tensor, count: int) -> Tensor:
    return total(shards, torch.ones_like(ids), ids, count)


def divided(totals: Tensor, sizes: Tensor, reduction: str) -> Tensor:
    sizes = sizes.clamp(min=1).to(totals.dtype.to_real())
    return totals / per_row(sizes.sqrt() if reduction == "sqrt_n" else sizes, totals)


def reduce_across(
    shards: Shards,
    reduce_own: Callable[[Tensor, str], Tensor],
    data: Tensor,
    ids: Tensor,
    count: int,
    reduction: str,
    fill: Tensor | None,
) -> Tensor:
    """`reduce_own(data, reduction)` leaves an empty segment at the reduction's identity."""
    dtype = data.dtype
    if reduction in ("min", "max"):
        out = extremum(shards, reduce_own(data, reduction), reduction)
    else:
        out = shards.all_reduce(reduce_own(widened(data), "sum"), "sum")
    is_average = reduction in ("mean", "sqrt_n")
    if not is_average and fill is None:
        return out.to(dtype)
    rows = sizes(shards, ids, count)
    if is_average:
        if dtype in dtypes.INTEGERS:
            out = (out if dtype.is_signed else out.to(torch.uint64)).to(dtypes.quotient(dtype))
        out, dtype = divided(out, rows, reduction), dtypes.quotient(dtype)
    if fill is not None:
        out = torch.where(per_row(rows == 0, out), fill.to(out.dtype), out)
    return out.to(dtype)


def extremum(shards: Shards, own: Tensor, reduction: str) -> Tensor:
    """The result is widened. A back end's own min and max of floats may drop a NaN."""
    keys = shards.all_reduce(ordered_keys(own, reduction), reduction)
    return _flipped(keys, own.dtype).view(dtypes.accumulator(own.dtype))


def ordered_keys(values: Tensor, reduction: str) -> Tensor:
    """Signed integers in the order of `values`. A NaN's key wins the reduction, and is a NaN's."""
    wide = widened(values)
    keys = _flipped(wide.view(torch.int32 if wide.itemsize == 4 else torch.int64), values.dtype)
    lowest, highest = dtypes.LIMITS[keys.dtype]
    return keys.masked_fill(wide.isnan(), highest if reduction == "max" else lowest)


def _flipped(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Between the bits of a `dtype` and its keys, either way."""
    lowest, highest = dtypes.LIMITS[bits.dtype]
    if dtype.is_floating_point:
        return torch.where(bits < 0, bits ^ highest, bits)
    return bits ^ lowest if dtype == torch.uint64 else bits

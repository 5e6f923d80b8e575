"""What the sharding rules of rows share. Each rank reduces its own rows, and the results meet.

Only the segments' results cross between ranks, and nothing if only columns are cut. A product's
rows are gathered.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import INT64_MAX
from torch_tfops._core.dtypes import widened
from torch_tfops._dtensor.rules import Layout, Names, Shards
from torch_tfops.segment._ids._primitives import ROW


def by_row(data: Tensor) -> list[str | int]:
    """The names of a tensor with a row for each id. Columns are named by their dimension."""
    return [ROW, *range(1, data.ndim)]


def by_letters(arguments: str, result: str, leader: int = 0) -> Callable[..., Layout]:
    """Each tensor has a letter: `r` if it has rows, `s` if it has segments, and `i` for the ids."""

    def sharding(first: Tensor, *, reduction: str = "") -> Layout:
        rows = by_row(first)
        names: dict[str, Names] = {"r": rows, "s": [None, *rows[1:]], "i": [ROW]}
        if reduction == "prod":
            names.update(r=names["s"], i=())
        return Layout([names[kind] for kind in arguments], [names[result]], [ROW], leader)

    return sharding


def extremum(shards: Shards, own: Tensor, reduction: str) -> Tensor:
    """The widened min or max over ranks. It compares integer keys: a backend's may drop a NaN."""
    keys = shards.all_reduce(ordered_keys(own, reduction), reduction)
    return _flipped(keys, own.dtype).view(dtypes.accumulator(own.dtype))


def first_across(shards: Shards, own: Tensor) -> Tensor:
    """The first of the rows that the ranks found, counted over all ranks. -1 stands for none."""
    first = shards.all_reduce(torch.where(own < 0, INT64_MAX, own + shards.start(ROW)), "min")
    return first.masked_fill(first == INT64_MAX, -1)


def ordered_keys(values: Tensor, reduction: str) -> Tensor:
    """Signed integers in the order of `values`. A NaN's key wins the reduction, and is a NaN's."""
    wide = widened(values)
    keys = _flipped(wide.view(torch.int32 if wide.itemsize == 4 else torch.int64), values.dtype)
    lowest, highest = dtypes.LIMITS[keys.dtype]
    return keys.masked_fill(wide.isnan(), highest if reduction == "max" else lowest)


def _flipped(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Maps the bits of a `dtype` to keys that sort as signed integers. It is its own inverse."""
    lowest, highest = dtypes.LIMITS[bits.dtype]
    if dtype.is_floating_point:
        return torch.where(bits < 0, bits ^ highest, bits)
    return bits ^ lowest if dtype == torch.uint64 else bits

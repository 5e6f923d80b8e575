"""What the sharding rules of rows share. Each rank reduces its own rows, and the results meet.

Only the segments' results cross between ranks, and nothing if only columns are cut. A product's
rows are gathered.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.dtypes import widened
from torch_tfops._dtensor.rules import Layout, Names, Shards
from torch_tfops.segment._ids._primitives import ROW


def by_row(data: Tensor) -> list[str | int]:
    """The names of a tensor with a row for each id. Columns are named by their dimension."""
    return [ROW, *range(1, data.ndim)]


def by_letters(arguments: str, result: str, leader: int = 0) -> Callable[..., Layout]:
    """Each tensor has a letter: `r` if it has rows, `s` if it has segments, and `i` for the ids."""

    def sharding(*args: Any) -> Layout:
        rows = by_row(args[0])
        names: dict[str, Names] = {"r": rows, "s": [None, *rows[1:]], "i": [ROW]}
        if any(arg == "prod" for arg in args if isinstance(arg, str)):
            names.update(r=names["s"], i=())
        return Layout([names[kind] for kind in arguments], [names[result]], [ROW], leader)

    return sharding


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

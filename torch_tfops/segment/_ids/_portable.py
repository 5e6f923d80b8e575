"""The primitives that check and group ids, in plain torch ops."""

import math

import torch
from torch import Tensor

from torch_tfops._torch.tracing import assert_on_device


def checked_ids(ids: Tensor, count: int, op: str) -> Tensor:
    ids = ids.long().contiguous()
    too_large = ids >= count
    _refuse(op, "segment_ids", ids, too_large, f"ids must be less than num_segments = {count}")
    return ids.masked_fill(too_large, -1)


def checked_indices(indices: Tensor, ids: Tensor, rows: int, op: str) -> Tensor:
    indices = indices.long().contiguous()
    is_outside, is_dropped = (indices < 0) | (indices >= rows), ids < 0
    _refuse(op, "indices", indices, is_outside & ~is_dropped, f"data has {rows} rows")
    return indices.masked_fill(is_outside | is_dropped, 0)


def sorted_ends(ids: Tensor, count: int | None, op: str) -> Tensor:
    _refuse(op, "segment_ids", ids, ids < 0, "ids must not be negative")
    _refuse(op, "segment_ids", ids, _falls(ids), "ids must not decrease", ValueError, True)
    if count is None:
        count = int(ids[-1]) + 1 if len(ids) else 0
    return _find_ends(checked_ids(ids, count, op), count)


def group(ids: Tensor, count: int, op: str) -> tuple[Tensor, Tensor]:
    ids = checked_ids(ids, count, op)
    ids, order = ids.masked_fill(ids < 0, count).sort(stable=True)
    return order, _find_ends(ids, count)


def ids_from_offsets(offsets: Tensor, op: str) -> Tensor:
    known = offsets.long().cpu()  # the output's length means a wait for the device in any case
    first, last = known[..., :1], known[..., -1].unique()
    _refuse(op, "offsets", first, first != 0, "offsets must start at 0", ValueError)
    _refuse(op, "offsets", known, _falls(known), "offsets must not decrease", ValueError, True)
    if len(last) > 1:
        raise ValueError(f"{op}: batched offsets must all end alike, got {last.tolist()}")
    rows, sizes = int(last.sum()), offsets.long().diff()
    segments = torch.arange(sizes.shape[-1], device=offsets.device).expand_as(sizes)
    total = rows * math.prod(sizes.shape[:-1])
    ids = segments.flatten().repeat_interleave(sizes.flatten(), output_size=total)
    return ids.view(*sizes.shape[:-1], rows)


def sizes_from(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))


def _refuse(
    op: str,
    name: str,
    values: Tensor,
    is_bad: Tensor,
    rule: str,
    error: type[Exception] = IndexError,
    follows: bool = False,
) -> None:
    """Raises for the first bad element, and with `follows` also names the one before it."""
    if values.is_cuda:  # without waiting for the device
        assert_on_device(~is_bad.any(), f"{op}: {name}: {rule}")
    elif is_bad.any():
        *member, position = is_bad.nonzero()[0].tolist()
        row = values[tuple(member)]
        place = f"position {position}" + (f" of batch member {member}" if member else "")
        place += f", after {row[position - 1]}" if follows else ""
        raise error(f"{op}: {name} has {row[position]} at {place}, but {rule}")


def _falls(values: Tensor) -> Tensor:
    return values < torch.cat([values[..., :1], values[..., :-1]], dim=-1)


def _find_ends(sorted_ids: Tensor, count: int) -> Tensor:
    segments = torch.arange(count, device=sorted_ids.device).expand(*sorted_ids.shape[:-1], count)
    return torch.searchsorted(sorted_ids, segments.contiguous(), right=True)

"""The primitives that check and group ids, in torch's own ops."""

import torch
from torch import Tensor

from torch_tfops._core.traceable import checked, size_from
from torch_tfops._torch.lowering import is_lowering
from torch_tfops._torch.tracing import assert_on_device


def checked_ids(ids: Tensor, count: int, op: str) -> Tensor:
    ids = ids.long().contiguous()
    too_large = ids >= count
    rule = "ids must be less than num_segments" + (f" = {count}" if type(count) is int else "")
    ids = checked_values(op, "segment_ids", ids, too_large, rule)
    return ids if is_lowering() else ids.masked_fill(too_large, -1)


def checked_indices(
    indices: Tensor,
    ids: Tensor | None,
    rows: int,
    op: str,
    name: str = "indices",
    table: str = "data",
) -> Tensor:
    indices = indices.long().contiguous()
    if indices.is_cpu and not is_lowering() and ids is None and indices.numel() > 0:  # in one pass
        lowest, highest = map(int, indices.aminmax())
        if lowest >= 0 and highest < rows:
            return indices.clone()
    indices = indices if ids is None else indices.masked_fill(ids < 0, 0)
    is_outside = (indices < 0) | (indices >= rows)
    is_bad = is_outside if ids is None else is_outside & (ids >= 0)
    rule = f"{table} has {rows} rows" if type(rows) is int else f"{name} must be rows of {table}"
    return checked_values(op, name, indices, is_bad, rule).masked_fill(is_outside, 0)


def sorted_ends(ids: Tensor, count: int | None, op: str) -> Tensor:
    ids = checked_values(op, "segment_ids", ids, ids < 0, "ids must not be negative")
    ids = checked_values(
        op, "segment_ids", ids, _falls(ids), "ids must not decrease", ValueError, True
    )
    if count is None:
        count = size_from((ids[-1:].long() + 1).sum())
    return find_ends(checked_ids(ids, count, op), count)


def group(ids: Tensor, count: int, op: str) -> tuple[Tensor, Tensor]:
    ids = checked_ids(ids, count, op)
    ids = ids.masked_fill(ids < 0, count)
    if is_lowering():  # ONNX has no stable sort, so the keys must differ
        keys = ids * ids.shape[-1] + torch.arange(ids.shape[-1], device=ids.device)
        return keys.sort().indices, find_ends(ids, count)
    ids, order = ids.sort(stable=True)
    return order, find_ends(ids, count)


def ids_from_offsets(offsets: Tensor, op: str) -> Tensor:
    # The output's length means a wait for the device in any case.
    known = offsets.long() if is_lowering() else offsets.long().cpu()
    last = checked_offsets(known, op)[..., -1:]
    rows, rule = last.flatten()[:1].sum(), "batched offsets must all end alike"
    if is_lowering():
        rows = checked(rows, last != rows, f"{op}: {rule}") if offsets.ndim > 1 else rows
    elif (last != rows).any():
        raise ValueError(f"{op}: {rule}, got {last.unique().tolist()}")
    return find_ends(offsets[..., 1:].long().contiguous(), size_from(rows))


def checked_offsets(offsets: Tensor, op: str) -> Tensor:
    is_first = torch.arange(offsets.shape[-1], device=offsets.device) == 0
    is_bad = is_first & (offsets != 0)
    offsets = checked_values(op, "offsets", offsets, is_bad, "offsets must start at 0", ValueError)
    rule = "offsets must not decrease"
    return checked_values(op, "offsets", offsets, _falls(offsets), rule, ValueError, True)


def sizes_from(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))


def checked_values(
    op: str,
    name: str,
    values: Tensor,
    is_bad: Tensor,
    rule: str,
    error: type[Exception] = IndexError,
    follows: bool = False,
) -> Tensor:
    """Raises for the first bad element, and with `follows` also names the one before it."""
    if is_lowering():
        return checked(values, is_bad, f"{op}: {name}: {rule}")
    if values.is_cuda:  # without waiting for the device
        assert_on_device(~is_bad.any(), f"{op}: {name}: {rule}")
    elif is_bad.any():
        *member, position = is_bad.nonzero()[0].tolist()
        row = values[tuple(member)]
        place = f"position {position}" + (f" of batch member {member}" if member else "")
        place += f", after {row[position - 1]}" if follows else ""
        raise error(f"{op}: {name} has {row[position]} at {place}, but {rule}")
    return values


def _falls(values: Tensor) -> Tensor:
    return values < torch.cat([values[..., :1], values[..., :-1]], dim=-1)


def find_ends(sorted_ids: Tensor, count: int) -> Tensor:
    """For each number below `count`, how many of the ids are at most that. No id exceeds `count`.

    This is its own inverse: given the ends of segments and the number of rows, it returns the ids.
    """
    if is_lowering():  # ONNX cannot search, and counting needs no order
        sizes = sorted_ids.new_zeros(*sorted_ids.shape[:-1], count + 1)
        sizes = sizes.scatter_add(-1, sorted_ids, torch.ones_like(sorted_ids))
        return sizes.narrow(-1, 0, count).cumsum(-1)
    segments = torch.arange(count, device=sorted_ids.device).expand(*sorted_ids.shape[:-1], count)
    return torch.searchsorted(sorted_ids, segments.contiguous(), right=True)

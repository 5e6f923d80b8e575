"""The embedding primitives in plain torch ops. Dimensions before the last are vmap's batch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_tfops.segment._ids._portable import _checked, _falls


def checked_range(ids: Tensor, limit: int, name: str, owner: str, op: str) -> Tensor:
    ids = ids.long().contiguous()
    is_outside = (ids < 0) | (ids >= limit)
    rule = f"{owner} has {limit} rows" if type(limit) is int else f"it must hold rows of {owner}"
    return _checked(op, name, ids, is_outside, rule).masked_fill(is_outside, 0)


def bags(
    input: Tensor, offsets: Tensor, has_last: bool, padding: int | None, op: str
) -> tuple[Tensor, Tensor, Tensor]:
    length = input.shape[-1]
    offsets = _checked_offsets(offsets.long().contiguous(), length, has_last, op)
    # A symbolic length as the value of the padding would be fixed at the example's.
    bounds = offsets if has_last else pad(offsets - length, (0, 1)) + length
    ends = bounds[..., 1:].clone(memory_format=torch.contiguous_format)
    marks = ends.new_zeros(*input.shape[:-1], length + 1)
    ids = marks.scatter_add(-1, ends, torch.ones_like(ends))[..., :-1].cumsum(-1).int()
    if padding is None:
        return ids, ends.new_empty(*input.shape[:-1], 0), ends
    is_kept = input.long().contiguous() != padding
    kept = pad(is_kept.long(), (1, 0)).cumsum(-1)  # before each position
    positions = torch.arange(length, device=input.device).expand_as(ids)
    places = torch.where(is_kept, kept[..., :-1], kept[..., -1:] + positions - kept[..., :-1])
    order = torch.zeros_like(places).scatter(-1, places, positions)
    return torch.where(is_kept, ids, -1), order, kept.gather(-1, ends)


def _checked_offsets(offsets: Tensor, length: int, has_last: bool, op: str) -> Tensor:
    count, size = offsets.shape[-1], f" {length}" if type(length) is int else ""
    if (count == 0) is True and (has_last or length > 0):
        raise ValueError(f"{op}: offsets must start at 0, but has no elements")
    positions = torch.arange(count, device=offsets.device)
    faults = [
        ((positions == 0) & (offsets != 0), "offsets must start at 0", False),
        (_falls(offsets), "offsets must not decrease", True),
        (offsets > length, f"input has length{size}" if size else "input is shorter", False),
    ]
    if has_last:
        is_short = (positions == count - 1) & (offsets != length)
        rule = "the last offset must be the length of input" + (size and f",{size}")
        faults.append((is_short, rule, False))
    for is_bad, rule, follows in faults:
        offsets = _checked(op, "offsets", offsets, is_bad, rule, ValueError, follows)
    return offsets.clamp(0, length)

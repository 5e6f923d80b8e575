"""The embedding primitives in torch's own ops. Dimensions before the last are vmap's batch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_tfops.segment._internal import checked_offsets, checked_values, find_ends


def bags(
    input: Tensor, offsets: Tensor, has_last: bool, padding: int | None, op: str
) -> tuple[Tensor, Tensor, Tensor]:
    length = input.shape[-1]
    offsets = _checked_offsets(offsets.long().contiguous(), length, has_last, op)
    # A symbolic length as the value of the padding would be fixed at the example's.
    bounds = offsets if has_last else pad(offsets - length, (0, 1)) + length
    ends = bounds[..., 1:].clone(memory_format=torch.contiguous_format)
    ids = find_ends(ends, length).int()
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
    offsets = checked_offsets(offsets, op)
    rule = f"input has length{size}" if size else "input is shorter"
    offsets = checked_values(op, "offsets", offsets, offsets > length, rule, ValueError)
    if has_last:
        is_short = (torch.arange(count, device=offsets.device) == count - 1) & (offsets != length)
        rule = "the last offset must be the length of input" + (size and f",{size}")
        offsets = checked_values(op, "offsets", offsets, is_short, rule, ValueError)
    return offsets.clamp(0, length)

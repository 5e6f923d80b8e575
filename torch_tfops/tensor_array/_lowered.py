"""The checks of `_primitives.py` for a lowered program, which cannot read values in Python."""

import torch
from torch import Tensor

from torch_tfops._core.traceable import checked, size_from


def checked_indices(
    indices: Tensor, sizes: Tensor | None, capacity: int, op: str, is_room: bool
) -> Tensor:
    indices = indices.long().contiguous()
    is_bad = (indices < 0) | (indices >= capacity)
    is_bad = is_bad if sizes is None else is_bad | (indices >= sizes)
    rule = "is past what a compiled loop set aside" if is_room else "is out of range for the array"
    return checked(indices, is_bad, f"{op}: an index {rule}")


def checked_lengths(lengths: Tensor, total: int | None, longest: int | None, op: str) -> Tensor:
    lengths = lengths.long().contiguous()
    is_bad = lengths < 0 if longest is None else (lengths < 0) | (lengths > longest)
    lengths = checked(lengths, is_bad, f"{op}: lengths must not be negative, and must fit")
    if total is None:
        return lengths
    message = f"{op}: lengths must add up to the rows of value"
    return checked(lengths, lengths.sum(-1) != total, message)


def count_up(counts: Tensor, limit: int | None, largest: bool, op: str) -> Tensor:
    counts = counts.long().flatten()
    count = torch.cat([counts, counts.new_zeros(1)]).amax(0)
    is_bad = counts < 0 if limit is None else (counts < 0) | (counts > limit)
    count = checked(count, is_bad, f"{op}: size must be from 0 to the array's")
    if not largest:
        count = checked(count, counts != count, f"{op}: the elements must have one size")
    return torch.arange(size_from(count), device=counts.device)

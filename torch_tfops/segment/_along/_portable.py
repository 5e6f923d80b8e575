"""The primitives along a dimension in torch's own ops, written so that TorchScript compiles them.

No branch depends on a size, so a `torch.jit.trace`, in which a size may be a 0-d tensor, holds at
other sizes. An element's *slot* is its id or, if it is dropped, a spare segment at the end. A bad
id is moved past the end, since some runtimes would wrap a negative one around. A lowered program
has `checked` for that.
"""

import torch
from torch import Tensor

from torch_tfops._core.traceable import checked
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.lowering import is_lowering


def add(
    src: Tensor, index: Tensor, dim: int, size: int | None, is_mean: bool, may_drop: bool, op: str
) -> Tensor:
    count = extent(index) if size is None else size
    slots = checked_slots(src, index, dim, count, may_drop, op)
    totals = _sum(widened(src), slots, dim, count + int(may_drop))
    if is_mean:
        totals = totals / _counts(slots, dim, count + int(may_drop))
    return _without_spare(totals.to(src.dtype), dim, count, may_drop)


def take(
    src: Tensor, index: Tensor, dim: int, size: int | None, is_mean: bool, may_drop: bool, op: str
) -> Tensor:
    slots = checked_slots(src, index, dim, src.size(dim), may_drop, op)
    table = torch.cat([src, _zeros(src, _resized(src, dim, 1))], dim) if may_drop else src
    if is_mean:
        table = (widened(table) / _counts(slots, dim, table.size(dim))).to(src.dtype)
    return table.gather(dim, slots.expand(_resized(src, dim, slots.size(dim)))).contiguous()


def extremum(
    src: Tensor, index: Tensor, dim: int, size: int | None, largest: bool, may_drop: bool, op: str
) -> tuple[Tensor, Tensor]:
    count, length = extent(index) if size is None else size, src.size(dim)
    slots = checked_slots(src, index, dim, count, may_drop, op).expand_as(src)
    shape = _resized(src, dim, count + int(may_drop))
    if src.is_floating_point():
        keys = widened(src.detach()) * (1 if largest else -1)
        best = keys.new_full(shape, -torch.inf).view(shape)
        best = _reduced(best, dim, slots, keys.masked_fill(keys != keys, -torch.inf), "amax")
    else:
        keys = src.long() if largest else ~src.long()
        best = keys.new_full(shape, -9223372036854775807 - 1).view(shape)
        best = _reduced(best, dim, slots, keys, "amax")
    positions = aligned(torch.arange(length, device=src.device), src.dim(), dim).expand_as(src)
    candidates = positions.masked_fill(keys != best.gather(dim, slots), length)
    winners = _reduced(_zeros(slots, shape) + length, dim, slots, candidates, "amin")
    winners = _without_spare(winners, dim, count, may_drop)
    return take(src, winners, dim, None, False, True, op), winners


def product(src: Tensor, index: Tensor, dim: int, size: int | None, op: str) -> Tensor:
    count = extent(index) if size is None else size
    slots = checked_slots(src, index, dim, count, False, op).expand_as(src)
    factors = widened(src)
    shape = _resized(src, dim, count)
    ones = factors.new_ones(shape).view(shape)
    return _reduced(ones, dim, slots, factors, "prod").to(src.dtype)


def run_ids(indptr: Tensor, length: int | None, op: str) -> Tensor:
    offsets = indptr.long()
    count = _largest(offsets, 0) if length is None else length
    before = torch.cat([torch.zeros_like(offsets[..., :1]), offsets[..., :-1]], -1)
    is_outside, falls = (offsets < 0) | (offsets > count), offsets < before
    if _can_read(offsets):
        if bool(is_outside.any()):
            found = _first(offsets, is_outside, -1)
            raise IndexError(f"{op}: indptr has {found}, but must be from 0 to {count}")
        if bool(falls.any()):
            found, earlier = _first(offsets, falls, -1), int(before[falls][0])
            raise ValueError(f"{op}: indptr has {found}, after {earlier}, but must not decrease")
    rule = f"{op}: indptr must not decrease, or leave src"
    slots = _refused(offsets, is_outside | falls, count + 1, rule)
    starts = _sum(torch.ones_like(offsets), slots, -1, count + 1)
    ids = starts.cumsum(-1).narrow(-1, 0, count) - 1
    return ids.masked_fill(ids >= offsets.size(-1) - 1, -1)


def aligned(index: Tensor, rank: int, dim: int) -> Tensor:
    """Adds dimensions of size 1: around a 1-D index, so that it lies along `dim`, or else last."""
    missing_before = dim % max(rank, 1) if index.dim() == 1 else 0
    for added in range(rank - index.dim()):
        index = index.unsqueeze(0 if added < missing_before else -1)
    return index


def checked_slots(
    src: Tensor, index: Tensor, dim: int, count: int, may_drop: bool, op: str
) -> Tensor:
    ids = aligned(index, src.dim(), dim).long()
    is_outside = (ids < 0) | (ids >= count)
    if may_drop:
        return ids.masked_fill(is_outside, count)
    if _can_read(ids) and bool(is_outside.any()):
        found = f"{_first(ids, is_outside, dim)} of dimension {dim % src.dim()}"
        raise IndexError(f"{op}: index has {found}, but must be at least 0 and less than {count}")
    return _refused(
        ids, is_outside, count, f"{op}: index must be at least 0 and less than dim_size"
    )


def extent(index: Tensor) -> int:
    """The fewest segments that hold these ids."""
    return _largest(index.long() + 1, 0)


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float16 or x.dtype == torch.bfloat16 else x


def _largest(values: Tensor, lowest: int) -> int:
    top = torch.cat([values.flatten(), values.new_full([1], lowest)]).max()
    if torch.jit.is_scripting():
        return int(top)
    return top if torch.jit.is_tracing() else top.item()  # type: ignore[return-value]


def _refused(ids: Tensor, is_bad: Tensor, past_the_end: int, rule: str) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole statement)
        if is_lowering():
            return checked(ids, is_bad, rule)
    return ids.masked_fill(is_bad, past_the_end)


def _can_read(values: Tensor) -> bool:
    """Whether the values are there, with no wait for a GPU."""
    is_there = not (values.is_cuda or values.is_meta)
    if torch.jit.is_scripting():
        return is_there
    return is_there and is_ordinary(values)


def _first(values: Tensor, is_bad: Tensor, dim: int) -> str:
    return f"{int(values[is_bad][0])} at position {int(is_bad.nonzero()[0, dim])}"


def _resized(like: Tensor, dim: int, size: int) -> list[int]:
    shape = list(like.shape)
    shape[dim] = size
    return shape


def _zeros(like: Tensor, shape: list[int]) -> Tensor:
    """Without the view, the TorchScript exporter to ONNX takes all such tables to be one size."""
    return like.new_zeros(shape).view(shape)


def _sum(values: Tensor, slots: Tensor, dim: int, count: int) -> Tensor:
    totals = _zeros(values, _resized(values, dim, count))
    return totals.scatter_add(dim, slots.expand_as(values), values)


def _reduced(table: Tensor, dim: int, slots: Tensor, values: Tensor, reduce: str) -> Tensor:
    """The TorchScript exporter to ONNX gives `scatter_reduce` a wrong shape, unless it is 1-D."""
    return table.scatter_reduce(dim, slots, values, reduce).view(table.shape)


def _counts(slots: Tensor, dim: int, count: int) -> Tensor:
    return _sum(torch.ones_like(slots), slots, dim, count).clamp(min=1)


def _without_spare(table: Tensor, dim: int, count: int, may_drop: bool) -> Tensor:
    if not may_drop:
        return table
    return table.narrow(dim, 0, count).clone(memory_format=torch.contiguous_format)

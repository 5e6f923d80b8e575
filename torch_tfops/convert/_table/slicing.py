"""Slices, which become Python's own."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import helper, tfops, torch
from torch_tfops.convert._table.checks import in_range, not_negative
from torch_tfops.convert._table.registry import op


@op("StridedSlice")
def strided_slice(
    input: Tensor,
    begin: list[int],
    end: list[int],
    strides: list[int],
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Tensor:
    items: list[Any] = []
    dim = 0
    for place, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        bit = 1 << place
        if ellipsis_mask & bit:
            items.append(...)  # later dimensions count from the end
            dim = -sum(not new_axis_mask >> later & 1 for later in range(place + 1, len(begin)))
            continue
        if new_axis_mask & bit:
            items.append(None)
            continue
        if not shrink_axis_mask & bit:
            ends = [None if begin_mask & bit else start, None if end_mask & bit else stop]
            if step < 0:  # which torch's slices lack
                input, ends = input.flip(dim), [None if x is None else -1 - x for x in ends]
            items.append(slice(ends[0], ends[1], None if abs(step) == 1 else abs(step)))
        elif (tensor := _read_from(start)) is not None:
            input = select_keeping_dim(input, dim, tensor)
            items.append(0)
        else:
            items.append(start)
        dim += 1
    return _index(input, items)


def _read_from(number: Any) -> Any:
    """The tensor whose item a number is. Indexing by that suits vmap and the compiler."""
    return None if isinstance(number, int) else number.node.meta.get("tensor")


def _index(input: Tensor, items: list[Any]) -> Tensor:
    def is_whole(item: Any) -> bool:
        return isinstance(item, slice) and item.start is item.stop is item.step is None

    while items and is_whole(items[-1]) and not any(item is ... for item in items):
        del items[-1]
    return input[tuple(items) if len(items) > 1 else items[0]] if items else input


@helper
def select_keeping_dim(x: Tensor, dim: int, index: Tensor) -> Tensor:
    index = torch.where(index < 0, index + x.shape[dim], index).long()
    return x.index_select(dim, in_range(index[None], x.shape[dim]))


@op("StridedSliceGrad")
def strided_slice_grad(
    shape: list[int], begin: list[int], end: list[int], strides: list[int], dy: Tensor, **masks: int
) -> Tensor:
    zeros = dy.new_zeros(shape)
    return strided_update(zeros, begin, end, strides, dy, **masks)


@op("TensorStridedSliceUpdate")
def strided_update(
    input: Tensor, begin: list[int], end: list[int], strides: list[int], value: Tensor, **masks: int
) -> Tensor:
    masks = {key: mask for key, mask in masks.items() if key.endswith("_mask")}
    places = torch.arange(input.numel(), device=input.device).view_as(input)
    chosen = strided_slice(places, begin, end, strides, **masks)
    values = value.expand_as(chosen).flatten()
    return input.flatten().index_put((chosen.flatten(),), values).view_as(input)


@op("XlaDynamicUpdateSlice")
@helper
def update_block(input: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """A block that would stick out is moved back in."""
    places = [
        starts[dim].long().clamp(0, input.shape[dim] - size)
        + torch.arange(size, device=input.device)
        for dim, size in enumerate(update.shape)
    ]
    return input.index_put(torch.meshgrid(places, indexing="ij"), update)


@op("Slice")
def slice_by_size(input: Tensor, begin: list[int], size: list[int]) -> Tensor:
    for start in begin if isinstance(begin, list) else ():
        input = not_negative(input, start, "the start of a slice")
    if not isinstance(begin, list) or not isinstance(size, list) or not _are_plain(size):
        return narrow_each(input, begin, size)
    for dim, (start, length) in enumerate(zip(begin, size, strict=True)):
        if length != -1:
            input = input.narrow(dim, start, length)
        elif not _are_plain([start]) or start != 0:
            input = input.narrow(dim, start, input.size(dim) - start)
    return input


def _are_plain(numbers: list[int]) -> bool:
    return all(isinstance(number, int) for number in numbers)


@helper
def narrow_each(x: Tensor, starts: list[int], lengths: list[int]) -> Tensor:
    """A length of -1 takes the rest."""
    for dim, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        x = x.narrow(dim, start, length + (x.shape[dim] - start + 1) * -min(length, 0))
    return x


@op("_FirstRows")
def first_rows(rows: Tensor, count: int) -> Tensor:
    return rows.narrow(0, 0, count)


@op("_LastRow")
@helper
def last_row(rows: Tensor) -> Tensor:
    """As a tensor of one row, which is zeros if there is none."""
    if tfops.export.is_dynamic(rows.shape[0]) or not rows.shape[0]:
        rows = torch.cat([rows.new_zeros((1, *rows.shape[1:])), rows])
    return rows[-1].unsqueeze(0)

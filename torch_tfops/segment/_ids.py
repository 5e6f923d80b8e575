"""Primitives that check and group ids. They are ops so that they can look at the values when a
compiled graph runs. Each takes vmap's batch as leading dimensions.

A grouping is `order`, which lists the rows segment by segment and then the dropped ones, and
`ends`, where each segment ends in that list. Sorted ids need no `order`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.registry import Primitive
from torch_tfops._core.rules import batch_first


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
        torch._assert_async(~is_bad.any(), f"{op}: {name}: {rule}")
    elif is_bad.any():
        *member, position = is_bad.nonzero()[0].tolist()
        row = values[tuple(member)]
        place = f"position {position}" + (f" of batch member {member}" if member else "")
        place += f", after {row[position - 1]}" if follows else ""
        raise error(f"{op}: {name} has {row[position]} at {place}, but {rule}")


def _falls(values: Tensor) -> Tensor:
    return values < torch.cat([values[..., :1], values[..., :-1]], dim=-1)


def _new_positions(like: Tensor, size: int) -> Tensor:
    return like.new_empty((*like.shape[:-1], size), dtype=torch.int64)


def _size_from_data(op: str, missing: str) -> Any:
    try:
        return torch.library.get_ctx().new_dynamic_size()
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # Dynamo's signal to break the graph
            raise
        raise ValueError(f"{op}: meta tensors have no values, so {missing}") from error


def _leading_batch(
    op: Callable[..., Any], in_dims: tuple[Any, ...], ids: Tensor, *args: Any
) -> tuple[Any, int]:
    return op(ids.movedim(in_dims[0], 0), *args), 0


def no_derivative(*_: Any) -> tuple[()]:
    return ()


class CheckedIds(Primitive):
    """Returns ids as int64, once they are known to be below `num_segments`."""

    schema = "_segment_checked_ids(Tensor segment_ids, SymInt num_segments, str op) -> Tensor"
    has_native_kernels = False
    save = vjp = jvp = staticmethod(no_derivative)

    @staticmethod
    def portable(ids: Tensor, count: int, op: str) -> Tensor:
        ids = ids.long().contiguous()
        too_large = ids >= count
        _refuse(op, "segment_ids", ids, too_large, f"ids must be less than num_segments = {count}")
        return ids.masked_fill(too_large, -1)

    @staticmethod
    def fake(ids: Tensor, count: int, op: str) -> Tensor:
        return ids.new_empty(ids.shape, dtype=torch.int64)

    @staticmethod
    def vmap(info: Any, *args: Any) -> tuple[Tensor, int]:
        return _leading_batch(CheckedIds.op, *args)


class CheckedIndices(Primitive):
    """Returns indices as int64, once they are known to lie in the table. Dropped ones become 0."""

    schema = (
        "_segment_checked_indices(Tensor indices, Tensor segment_ids, SymInt rows, "
        "str op) -> Tensor"
    )
    has_native_kernels = False
    save = vjp = jvp = staticmethod(no_derivative)

    @staticmethod
    def portable(indices: Tensor, ids: Tensor, rows: int, op: str) -> Tensor:
        indices = indices.long().contiguous()
        is_outside, is_dropped = (indices < 0) | (indices >= rows), ids < 0
        _refuse(op, "indices", indices, is_outside & ~is_dropped, f"data has {rows} rows")
        return indices.masked_fill(is_outside | is_dropped, 0)

    @staticmethod
    def fake(indices: Tensor, ids: Tensor, rows: int, op: str) -> Tensor:
        return indices.new_empty(indices.shape, dtype=torch.int64)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], indices: Tensor, ids: Tensor, *args: Any
    ) -> tuple[Tensor, int]:
        both = (
            batch_first(x, dim, info.batch_size)
            for x, dim in zip((indices, ids), in_dims, strict=False)
        )
        return CheckedIndices.op(*both, *args), 0


class SortedEnds(Primitive):
    """Checks that ids are sorted and not negative. By default the last id sets the length."""

    schema = "_segment_sorted_ends(Tensor segment_ids, SymInt? num_segments, str op) -> Tensor"
    save = vjp = jvp = staticmethod(no_derivative)

    @staticmethod
    def portable(ids: Tensor, count: int | None, op: str) -> Tensor:
        _refuse(op, "segment_ids", ids, ids < 0, "ids must not be negative")
        _refuse(op, "segment_ids", ids, _falls(ids), "ids must not decrease", ValueError, True)
        if count is None:
            count = int(ids[-1]) + 1 if len(ids) else 0
        return _find_ends(CheckedIds.portable(ids, count, op), count)

    @staticmethod
    def fake(ids: Tensor, count: int | None, op: str) -> Tensor:
        if count is None:
            count = _size_from_data(op, "num_segments must be given")
        return _new_positions(ids, count)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], ids: Tensor, count: int | None, op: str
    ) -> tuple[Tensor, int]:
        if count is None:
            raise ValueError(f"{op}: vmap over segment_ids needs num_segments")
        return _leading_batch(SortedEnds.op, in_dims, ids, count, op)


class Group(Primitive):
    """Returns `order` and `ends`, by a stable sort."""

    schema = "_segment_group(Tensor segment_ids, SymInt num_segments, str op) -> (Tensor, Tensor)"
    save = vjp = jvp = staticmethod(no_derivative)

    @staticmethod
    def portable(ids: Tensor, count: int, op: str) -> tuple[Tensor, Tensor]:
        ids = CheckedIds.portable(ids, count, op)
        ids, order = ids.masked_fill(ids < 0, count).sort(stable=True)
        return order, _find_ends(ids, count)

    @staticmethod
    def fake(ids: Tensor, count: int, op: str) -> tuple[Tensor, Tensor]:
        return _new_positions(ids, ids.shape[-1]), _new_positions(ids, count)

    @staticmethod
    def vmap(info: Any, *args: Any) -> tuple[tuple[Tensor, Tensor], int]:
        return _leading_batch(Group.op, *args)


class IdsFromOffsets(Primitive):
    """Checks CSR offsets, and returns the id of each row."""

    schema = "_segment_ids_from_offsets(Tensor offsets, str op) -> Tensor"
    has_native_kernels = False
    save = vjp = jvp = staticmethod(no_derivative)

    @staticmethod
    def portable(offsets: Tensor, op: str) -> Tensor:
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

    @staticmethod
    def fake(offsets: Tensor, op: str) -> Tensor:
        return _new_positions(offsets, _size_from_data(op, "offsets cannot be on meta"))

    @staticmethod
    def vmap(info: Any, *args: Any) -> tuple[Tensor, int]:
        return _leading_batch(IdsFromOffsets.op, *args)


def sizes_from(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))


def _find_ends(sorted_ids: Tensor, count: int) -> Tensor:
    segments = torch.arange(count, device=sorted_ids.device).expand(*sorted_ids.shape[:-1], count)
    return torch.searchsorted(sorted_ids, segments.contiguous(), right=True)

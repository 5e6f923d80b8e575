"""Primitives that check and group ids. They are ops so that they can look at the values when a
compiled graph runs. Each takes vmap's batch as leading dimensions.

A grouping is `order`, which lists the rows segment by segment and then the dropped ones, and
`ends`, where each segment ends in that list. Sorted ids need no `order`.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.primitive import NoDerivative
from torch_tfops._core.rules import all_batch_first
from torch_tfops._dtensor.rules import Layout, Names, Shards, replicated
from torch_tfops.segment._ids import _portable

ROW = "row"  # to a sharding rule, the dimension of the ids


class _OfIds(NoDerivative, is_base=True):
    sharding = staticmethod(replicated)

    @staticmethod
    def fake(*args: Any) -> Any:
        return args[0].new_empty(args[0].shape, dtype=torch.int64)

    @classmethod
    def vmap(cls, info: Any, in_dims: Any, *args: Any) -> tuple[Any, int]:
        return cls.op(*all_batch_first(args, in_dims, info.batch_size)), 0


class CheckedIds(_OfIds):
    """Returns ids as int64, once they are known to be below `num_segments`."""

    schema = "_segment_checked_ids(Tensor segment_ids, SymInt num_segments, str op) -> Tensor"
    has_native_kernels = reads_on_host = False
    portable = staticmethod(_portable.checked_ids)


class CheckedIndices(_OfIds):
    """Returns indices as int64, once they are known to lie in the table. Dropped ones become 0."""

    schema = (
        "_segment_checked_indices(Tensor indices, Tensor segment_ids, SymInt rows, "
        "str op) -> Tensor"
    )
    has_native_kernels = reads_on_host = False
    portable = staticmethod(_portable.checked_indices)

    @staticmethod
    def sharding(indices: Tensor, *_: Any) -> Layout:
        return Layout([_names(indices)] * 2, [_names(indices)])


class SortedEnds(_OfIds):
    """Checks that ids are sorted and not negative. By default the last id sets the length."""

    schema = "_segment_sorted_ends(Tensor segment_ids, SymInt? num_segments, str op) -> Tensor"
    portable = staticmethod(_portable.sorted_ends)

    @staticmethod
    def fake(ids: Tensor, count: int | None, op: str) -> Tensor:
        if count is None:
            count = size_from_data(op, "num_segments must be given")
        return _new_positions(ids, count)

    @classmethod
    def vmap(cls, info: Any, in_dims: Any, *args: Any) -> tuple[Any, int]:
        _, count, op = args
        if count is None:
            raise ValueError(f"{op}: vmap over segment_ids needs num_segments")
        return super().vmap(info, in_dims, *args)

    @staticmethod
    def sharding(ids: Tensor, *_: Any) -> Layout:
        return Layout([_names(ids)], meeting=[ROW])

    @staticmethod
    def combine(shards: Shards, ids: Tensor, count: int | None, op: str) -> Tensor:
        lengths, _ = shards.lengths(ROW)
        borders = shards.stack(torch.cat([ids[:1], ids[-1:]]) if len(ids) else ids.new_zeros(2))
        borders = torch.cat(
            [ids[:0], *(borders[part] for part, rows in enumerate(lengths) if rows)]
        )
        # Every rank checks the order of the parts, and learns the last id.
        seen = SortedEnds.op(borders, count, f"{op}, among the first and last ids of each shard")
        ends = shards.all_reduce(SortedEnds.op(ids, seen.shape[0], op), "sum")
        return torch.maximum(
            ends, seen.sign()
        )  # which is `ends`, but a compiler must keep the check


class Group(_OfIds):
    """Returns `order` and `ends`, by a stable sort."""

    schema = "_segment_group(Tensor segment_ids, SymInt num_segments, str op) -> (Tensor, Tensor)"
    portable = staticmethod(_portable.group)

    @staticmethod
    def fake(ids: Tensor, count: int, op: str) -> tuple[Tensor, Tensor]:
        return _new_positions(ids, ids.shape[-1]), _new_positions(ids, count)


class IdsFromOffsets(_OfIds):
    """Checks CSR offsets, and returns the id of each row."""

    schema = "_segment_ids_from_offsets(Tensor offsets, str op) -> Tensor"
    has_native_kernels = False
    portable = staticmethod(_portable.ids_from_offsets)

    @staticmethod
    def fake(offsets: Tensor, op: str) -> Tensor:
        return _new_positions(offsets, size_from_data(op, "offsets cannot be on meta"))


def _new_positions(like: Tensor, size: int) -> Tensor:
    return like.new_empty((*like.shape[:-1], size), dtype=torch.int64)


def size_from_data(op: str, missing: str) -> Any:
    try:
        return torch.library.get_ctx().new_dynamic_size()
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # Dynamo's signal to break the graph
            raise
        raise ValueError(f"{op}: meta tensors have no values, so {missing}") from error


def _names(ids: Tensor) -> Names:
    return [ROW] if ids.ndim == 1 else []  # more dimensions are a batch of vmap's

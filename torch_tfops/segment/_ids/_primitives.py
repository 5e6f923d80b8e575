"""Primitives that check and group ids. Each takes vmap's batch as leading dimensions.

They are ops so that they can look at the values when a compiled graph runs.

A *grouping* is a precomputed sort of the ids. `order` lists the rows segment by segment, and then
the dropped ones. `ends` says where each segment ends in that list. Sorted ids need no `order`.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.primitive import NoDerivative
from torch_tfops._core.rules import all_batch_first
from torch_tfops._dtensor.rules import Layout, Names, Shards, replicated
from torch_tfops.segment._ids import _portable

ROW = "row"  # to a sharding rule, the dimension of the ids


class OfIds(NoDerivative, is_base=True):
    sharding = staticmethod(replicated)
    attempt_dtypes = dtypes.INTEGERS
    fake: ClassVar[Any] = staticmethod(lambda ids: ids.new_empty(ids.shape, dtype=torch.int64))

    @classmethod
    def vmap(cls, info: Any, dims: Any, *args: Any) -> tuple[Any, int]:
        return cls.op(*all_batch_first(args, dims, info.batch_size)), 0


class CheckedIds(OfIds):
    """Returns ids as int64, once they are known to be below `num_segments`."""

    schema = "_segment_checked_ids(Tensor segment_ids, SymInt num_segments, str op) -> Tensor"
    has_native_kernels = reads_on_host = False
    portable = staticmethod(_portable.checked_ids)


class CheckedIndices(OfIds):
    """Returns the indices called `name` as int64, once they are known to be rows of `table`.

    Those beside a negative id are not checked, and become 0.
    """

    schema = (
        "_segment_checked_indices(Tensor indices, Tensor? segment_ids, SymInt rows, str op, "
        "str name, str table) -> Tensor"
    )
    has_native_kernels = reads_on_host = False
    portable = staticmethod(_portable.checked_indices)

    @staticmethod
    def sharding(indices: Tensor) -> Layout:
        return Layout([_names(indices)] * 2, [_names(indices)])


class SortedEnds(OfIds):
    """Checks that ids are sorted and not negative. By default the last id sets the length."""

    schema = "_segment_sorted_ends(Tensor segment_ids, SymInt? num_segments, str op) -> Tensor"
    portable = staticmethod(_portable.sorted_ends)

    @staticmethod
    def fake(ids: Tensor, count: int | None, op: str) -> Tensor:
        if count is None:
            count = size_from_data(op, "num_segments must be given")
        return _new_positions(ids, count)

    @staticmethod
    def vmap(info: Any, dims: Any, ids: Tensor, count: int | None, op: str) -> tuple[Any, int]:
        if count is None:
            raise ValueError(f"{op}: vmap over segment_ids needs num_segments")
        return SortedEnds.op(ids.movedim(dims.segment_ids, 0), count, op), 0

    @staticmethod
    def sharding(ids: Tensor) -> Layout:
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
        return torch.maximum(ends, seen.sign())  # just `ends`, but a compiler must keep the check


class Group(OfIds):
    """Returns `order` and `ends`, by a stable sort."""

    schema = "_segment_group(Tensor segment_ids, SymInt num_segments, str op) -> (Tensor, Tensor)"
    portable = staticmethod(_portable.group)

    @staticmethod
    def fake(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return _new_positions(ids, ids.shape[-1]), _new_positions(ids, count)


class IdsFromOffsets(OfIds):
    """Checks CSR offsets, and returns the id of each row."""

    schema = "_segment_ids_from_offsets(Tensor offsets, str op) -> Tensor"
    has_native_kernels = False
    portable = staticmethod(_portable.ids_from_offsets)

    @staticmethod
    def fake(offsets: Tensor, op: str) -> Tensor:
        return _new_positions(offsets, size_from_data(op, "offsets cannot be on meta"))


def checked_rows(indices: Tensor, ids: Tensor, rows: int, op: str) -> Tensor:
    return CheckedIndices.op(indices, ids, rows, op, "indices", "data")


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

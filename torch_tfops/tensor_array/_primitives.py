"""The primitives that look at values: to check them, or to size an output.

None has a derivative. The array ops use their results as indices into torch's own ops, which
supply derivatives of every order.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.primitive import NoDerivative
from torch_tfops._core.rules import all_batch_first
from torch_tfops._dtensor.rules import replicated
from torch_tfops._torch.tracing import assert_on_device
from torch_tfops.tensor_array import _lowered


class _InPython(NoDerivative, is_base=True):
    has_native_kernels = False
    sharding = staticmethod(replicated)


def out_of_range(op: str, index: int, size: int) -> IndexError:
    return IndexError(f"{op}: index {index} is out of range for an array of size {size}")


def check_lengths(op: str, lengths: list[int], total: int | None, longest: int | None) -> None:
    for position, length in enumerate(lengths):
        if length < 0 or (longest is not None and length > longest):
            bound = "not be negative" if length < 0 else f"be at most {longest}"
            raise ValueError(f"{op}: lengths[{position}] must {bound}, got {length}")
    if total is not None and sum(lengths) != total:
        raise ValueError(
            f"{op}: lengths must add up to the {total} rows of value, but add up to {sum(lengths)}"
        )


def different_sizes(op: str, sizes: list[int]) -> ValueError:
    return ValueError(
        f"{op}: the result needs one size, but its elements or vmap members have from "
        f"{min(sizes)} to {max(sizes)} rows. Under vmap, pass a `size` that holds every member."
    )


def _as_int64(tensor: Tensor) -> Tensor:
    return tensor.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


def _like_int64(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=torch.int64)


class CheckedIndices(_InPython):
    """Returns indices as int64, once they are known to be below `sizes` and `capacity`.

    `sizes` has the shape of `indices`. `is_room` says that `capacity` is only what a compiled
    loop set aside for an array that may grow.
    """

    schema = (
        "_tensor_array_checked_indices(Tensor indices, Tensor? sizes, SymInt capacity, str op, "
        "bool is_room) -> Tensor"
    )
    lowered = staticmethod(_lowered.checked_indices)
    reads_on_host = False
    fake = staticmethod(_like_int64)

    @staticmethod
    def portable(
        indices: Tensor, sizes: Tensor | None, capacity: int, op: str, is_room: bool
    ) -> Tensor:
        indices = _as_int64(indices)
        if indices.is_cuda:  # as torch's indexing does, and with no wait for the GPU
            limit = capacity if sizes is None else sizes.clamp(max=capacity)
            assert_on_device(((indices >= 0) & (indices < limit)).all())
            return indices
        values = indices.flatten().tolist()
        limits = [capacity] * len(values) if sizes is None else sizes.flatten().tolist()
        for index, size in zip(values, limits, strict=True):
            if is_room and index >= capacity:
                raise IndexError(
                    f"{op}: index {index} is past the {capacity} elements that a compiled loop set "
                    "aside, one a step. Pass a larger maximum_iterations, or a fixed size."
                )
            if not 0 <= index < min(size, capacity):
                raise out_of_range(op, index, min(size, capacity))
        return indices

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> tuple[Tensor, int]:
        return CheckedIndices.op(*all_batch_first(args, dims, info.batch_size)), 0


class CheckedLengths(_InPython):
    """Returns lengths as int64, once each list along the last dimension is known to be valid."""

    schema = (
        "_tensor_array_checked_lengths(Tensor lengths, SymInt? total, SymInt? longest, str op) "
        "-> Tensor"
    )
    lowered = staticmethod(_lowered.checked_lengths)
    fake = staticmethod(_like_int64)

    @staticmethod
    def portable(lengths: Tensor, total: int | None, longest: int | None, op: str) -> Tensor:
        for member in lengths.unsqueeze(0).flatten(0, -2).tolist():
            check_lengths(op, member, total, longest)
        return _as_int64(lengths)

    @staticmethod
    def vmap(info: Any, dims: Any, lengths: Tensor, *args: Any) -> tuple[Any, int]:
        return CheckedLengths.op(lengths.movedim(dims.lengths, 0), *args), 0


class Range(_InPython):
    """`arange(count)`: the source of every size that depends on data.

    All of `counts`, in all vmap members, must be equal, unless the `largest` is asked for.
    """

    schema = "_tensor_array_range(Tensor counts, SymInt? limit, bool largest, str op) -> Tensor"
    lowered = staticmethod(_lowered.count_up)

    @staticmethod
    def portable(counts: Tensor, limit: int | None, largest: bool, op: str) -> Tensor:
        values = counts.flatten().tolist() or [0]
        count = max(values)
        if not largest and min(values) != count:
            raise different_sizes(op, values)
        if count < 0 or (limit is not None and count > limit):
            raise ValueError(f"{op}: size must be from 0 to the array's {limit}, got {count}")
        return torch.arange(count, device=counts.device)

    @staticmethod
    def fake(counts: Tensor) -> Tensor:
        context = torch.library.get_ctx()
        return counts.new_empty(context.new_dynamic_size(), dtype=torch.int64)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> tuple[Tensor, None]:
        return Range.op(*args), None

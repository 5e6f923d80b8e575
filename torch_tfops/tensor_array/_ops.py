"""The functional ops, `torch.ops.tfops.tensor_array_*`.

To them an array is one tensor, whose first dimension is the index. Two optional tensors describe
padding: only the first `size` elements exist, and element `i` has only `lengths[i]` rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.composite import composite
from torch_tfops._torch.tracing import holds
from torch_tfops.segment import unsorted_segment_sum
from torch_tfops.segment._internal import find_ends
from torch_tfops.tensor_array._primitives import CheckedIndices, CheckedLengths, Range

_WRITE_OPTIONS = "bool dynamic_size=False, bool accumulate=False"
_PADDING = "Tensor? size=None, Tensor? lengths=None"


def _op(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def define(function: Callable[..., Any]) -> Callable[..., Any]:
        schema = f"tensor_array_{function.__name__}{signature}"
        return composite(schema, function)

    return define


@_op("(SymInt size, SymInt[] element_shape, ScalarType dtype, Device? device=None) -> Tensor")
def create(
    size: int, element_shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None
) -> Tensor:
    if not all(holds(extent >= 0) for extent in (size, *element_shape)):
        raise ValueError(
            "tensor_array_create: size and element_shape must not be negative, "
            f"got {size} and {list(element_shape)}"
        )
    return torch.zeros((size, *element_shape), dtype=dtype, device=device)


@_op("(Tensor array) -> Tensor")
def grad(array: Tensor) -> Tensor:
    _check_rank("tensor_array_grad", "array", array, 1)
    return array.new_zeros(array.shape)


@_op("(Tensor array, Tensor? size=None) -> Tensor")
def size(array: Tensor, size: Tensor | None = None) -> Tensor:
    _check_rank("tensor_array_size", "array", array, 1)
    if size is None:
        return torch.full((), array.shape[0], dtype=torch.int32, device=array.device)
    return _integers("tensor_array_size", "size", size, 0, array).to(torch.int32, copy=True)


@_op(f"(Tensor array, Tensor index, Tensor value, {_WRITE_OPTIONS}) -> Tensor")
def write(
    array: Tensor,
    index: Tensor,
    value: Tensor,
    dynamic_size: bool = False,
    accumulate: bool = False,
) -> Tensor:
    op = "tensor_array_write"
    _check_value(op, array, value, ())
    indices = _integers(op, "index", index, 0, array).unsqueeze(0)
    array, indices = _make_room(op, array, indices, dynamic_size)
    return array.index_put((indices,), value.unsqueeze(0), accumulate)


@_op(f"(Tensor array, Tensor indices, Tensor value, {_WRITE_OPTIONS}) -> Tensor")
def scatter(
    array: Tensor,
    indices: Tensor,
    value: Tensor,
    dynamic_size: bool = False,
    accumulate: bool = False,
) -> Tensor:
    op = "tensor_array_scatter"
    indices = _integers(op, "indices", indices, 1, array)
    _check_value(op, array, value, indices.shape)
    array, indices = _make_room(op, array, indices, dynamic_size)
    count = array.shape[0]
    if accumulate:
        return array + unsorted_segment_sum(value, indices, count)
    # The last of equal indices wins. The others go to a spare element, so they get no gradient.
    order = torch.arange(indices.shape[0], device=array.device)
    last = order.new_zeros(count).scatter_reduce(0, indices, order, "amax")
    targets = torch.where(last.index_select(0, indices) == order, indices, count)
    return pad(array, 0, count + 1).index_put((targets,), value).narrow(0, 0, count)


@_op(f"(Tensor array, Tensor value, {_WRITE_OPTIONS}) -> Tensor")
def unstack(
    array: Tensor, value: Tensor, dynamic_size: bool = False, accumulate: bool = False
) -> Tensor:
    op = "tensor_array_unstack"
    _check_rank(op, "value", value, 1)
    _check_value(op, array, value, value.shape[:1])
    rows = value.shape[0]
    if dynamic_size and not accumulate:
        return value.clone(memory_format=torch.contiguous_format)
    if dynamic_size:
        array = pad(array, 0, torch.sym_max(rows, array.shape[0]))
    elif not holds(rows <= array.shape[0]):
        raise IndexError(f"{op}: {rows} elements do not fit in an array of size {array.shape[0]}")
    return array.index_put((torch.arange(rows, device=array.device),), value, accumulate)


@_op("(Tensor value, Tensor lengths) -> Tensor")
def split(value: Tensor, lengths: Tensor) -> Tensor:
    op = "tensor_array_split"
    _check_rank(op, "value", value, 1)
    total = value.shape[0]
    lengths = CheckedLengths.op(_integers(op, "lengths", lengths, 1, value), total, None, op)
    rows = _range(op, "lengths", lengths, largest=True)
    starts = lengths.cumsum(0) - lengths
    sources = torch.where(rows < lengths.unsqueeze(1), starts.unsqueeze(1) + rows, total)
    return pad(value, 0, total + 1)[sources]


@_op(f"(Tensor array, Tensor index, {_PADDING}) -> Tensor")
def read(
    array: Tensor, index: Tensor, size: Tensor | None = None, lengths: Tensor | None = None
) -> Tensor:
    op = "tensor_array_read"
    indices = _integers(op, "index", index, 0, array).unsqueeze(0)
    return _take(op, array, indices, size, lengths).squeeze(0)


@_op(f"(Tensor array, Tensor indices, {_PADDING}) -> Tensor")
def gather(
    array: Tensor, indices: Tensor, size: Tensor | None = None, lengths: Tensor | None = None
) -> Tensor:
    op = "tensor_array_gather"
    indices = _integers(op, "indices", indices, 1, array)
    # So that the half-precision gradients of a repeated index add in float32.
    wide = array.to(dtypes.accumulator(array.dtype)) if array.is_floating_point() else array
    return _take(op, wide, indices, size, lengths).to(array.dtype)


@_op(f"(Tensor array, {_PADDING}) -> Tensor")
def stack(array: Tensor, size: Tensor | None = None, lengths: Tensor | None = None) -> Tensor:
    op = "tensor_array_stack"
    _check_rank(op, "array", array, 1)
    if size is None and lengths is None:
        return array.clone(memory_format=torch.contiguous_format)
    indices = _existing(op, array, size)
    return _trim(op, array.index_select(0, indices), array, indices, lengths)


@_op(f"(Tensor array, {_PADDING}) -> (Tensor value, Tensor lengths)")
def concat(
    array: Tensor, size: Tensor | None = None, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    op = "tensor_array_concat"
    _check_rank(op, "array", array, 2)
    indices = _existing(op, array, size)
    if lengths is None:
        lengths = torch.full_like(indices, array.shape[1])
        if size is None:
            return array.clone(memory_format=torch.contiguous_format).flatten(0, 1), lengths
        return array.index_select(0, indices).flatten(0, 1), lengths
    lengths = _checked_lengths(op, array, lengths).index_select(0, indices)
    ends = lengths.cumsum(0)
    rows = _range(op, "lengths", lengths.sum())
    owners = find_ends(ends, rows.shape[0])
    return array[owners, rows - (ends - lengths).index_select(0, owners)], lengths


def pad(tensor: Tensor, dim: int, extent: int) -> Tensor:
    """Pads `dim` with zeros. Unlike torch's `pad`, it compares no sizes, so they may be unknown."""
    moved = tensor.movedim(dim, 0)
    kept = torch.arange(moved.shape[0], device=tensor.device)
    return dtypes.put(moved.new_zeros((extent, *moved.shape[1:])), kept, moved).movedim(0, dim)


def _take(
    op: str, array: Tensor, indices: Tensor, size: Tensor | None, lengths: Tensor | None
) -> Tensor:
    _check_rank(op, "array", array, 1)
    sizes = None if size is None else _integers(op, "size", size, 0, array).expand(indices.shape)
    indices = CheckedIndices.op(indices, sizes, array.shape[0], op, False)
    return _trim(op, array.index_select(0, indices), array, indices, lengths)


def _trim(op: str, taken: Tensor, array: Tensor, indices: Tensor, lengths: Tensor | None) -> Tensor:
    """Removes the padding from the elements `taken` at `indices`, which must be equally long."""
    if lengths is None:
        return taken
    lengths = _checked_lengths(op, array, lengths).index_select(0, indices)
    return taken.index_select(1, _range(op, "lengths", lengths))


def _existing(op: str, array: Tensor, size: Tensor | None) -> Tensor:
    if size is None:
        return torch.arange(array.shape[0], device=array.device)
    return _range(op, "size", _integers(op, "size", size, 0, array), array.shape[0])


def _make_room(op: str, array: Tensor, indices: Tensor, grow: bool) -> tuple[Tensor, Tensor]:
    if grow:
        needed = pad(indices + 1, 0, indices.shape[0] + 1).max().clamp(min=array.shape[0])
        array = pad(array, 0, _range(op, "an index with dynamic_size", needed).shape[0])
    return array, CheckedIndices.op(indices, None, array.shape[0], op, False)


def _range(
    op: str, name: str, counts: Tensor, limit: int | None = None, largest: bool = False
) -> Tensor:
    if counts.is_meta:
        raise ValueError(f"{op}: {name} sets the result's shape, so it cannot be a meta tensor")
    return Range.op(counts, limit, largest, op)


def _checked_lengths(op: str, array: Tensor, lengths: Tensor) -> Tensor:
    _check_rank(op, "array", array, 2)
    lengths = _integers(op, "lengths", lengths, 1, array)
    if not holds(lengths.shape[0] == array.shape[0]):
        raise ValueError(f"{op}: expected {array.shape[0]} lengths, got {lengths.shape[0]}")
    return CheckedLengths.op(lengths, None, array.shape[1], op)


def check_integers(op: str, name: str, tensor: Tensor, ndim: int) -> None:
    if tensor.dtype not in dtypes.INTEGERS or tensor.ndim != ndim:
        raise ValueError(
            f"{op}: {name} must be {'a list of integers' if ndim else 'one integer'}, "
            f"got {tensor.dtype} of shape {list(tensor.shape)}"
        )


def _integers(op: str, name: str, tensor: Tensor, ndim: int, array: Tensor) -> Tensor:
    check_integers(op, name, tensor, ndim)
    return tensor.to(array.device, torch.int64)


def _check_rank(op: str, name: str, tensor: Tensor, least: int) -> None:
    if tensor.ndim < least:
        raise ValueError(
            f"{op}: {name} must have {least} or more dimensions, got shape {list(tensor.shape)}"
        )


def _check_value(op: str, array: Tensor, value: Tensor, leading: Sequence[int]) -> None:
    _check_rank(op, "array", array, 1)
    if value.dtype != array.dtype or value.device != array.device:
        raise ValueError(
            f"{op}: value must be {array.dtype} on {array.device}, "
            f"got {value.dtype} on {value.device}"
        )
    shape = (*leading, *array.shape[1:])
    if value.ndim != len(shape) or not all(
        holds(found == wanted) for found, wanted in zip(value.shape, shape, strict=True)
    ):
        raise ValueError(f"{op}: value must have shape {list(shape)}, got {list(value.shape)}")


# For an array that grows inside a compiled loop. Exported programs name this, so it lasts.
check_room = composite(
    "loop_check_room(Tensor indices, SymInt capacity, str op) -> Tensor",
    lambda indices, capacity, op: CheckedIndices.op(indices, None, capacity, op, True),
)

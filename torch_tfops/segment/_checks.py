"""What the public segment ops check before they reach a kernel, on any device or when traced."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import INT64_MAX
from torch_tfops._core.checks import check_beside, check_tensor
from torch_tfops._torch.tracing import assert_on_sizes

_PYTHON_NUMBERS = (int, float, complex)

DTYPES = {
    **dict.fromkeys(["sum", "mean", "prod"], dtypes.NUMBERS),
    **dict.fromkeys(["sqrt_n", "min", "max", "argmin", "argmax"], dtypes.REALS),
    **dict.fromkeys(["softmax", "logsumexp"], dtypes.FLOATS),
}


def op_name(reduction: str) -> str:
    return f"unsorted_segment_{reduction}"


def check_data(op: str, data: Tensor, allowed: frozenset[torch.dtype], rank: int = 1) -> None:
    check_tensor(op, "data", data, allowed)
    if data.ndim < rank:
        raise ValueError(f"{op}: data must have rows, got a scalar")


def integers(op: str, name: str, ids: Tensor, data: Tensor) -> Tensor:
    """Returns `ids` as int32 or int64."""
    check_beside(op, name, ids, "data", data)
    if ids.dtype in (torch.int64, torch.int32):
        return ids
    check_tensor(op, name, ids, dtypes.INTEGERS)
    wide = ids.long()
    # A uint64 id that wraps around must stay too large, and not turn into a dropped row.
    return wide.masked_fill(wide < 0, INT64_MAX) if ids.dtype == torch.uint64 else wide


def integer_vector(op: str, name: str, ids: Tensor, data: Tensor) -> Tensor:
    ids = integers(op, name, ids, data)
    if ids.ndim != 1:
        raise ValueError(f"{op}: {name} must be 1-D, got shape {list(ids.shape)}")
    return ids


def check_num_segments(op: str, num_segments: int | None, row_bytes: int) -> None:
    # Symbolic sizes are left to the kernel, which checks them again when they are known.
    if type(num_segments) is not int:
        return
    if num_segments < 0:
        raise ValueError(f"{op}: num_segments must not be negative, got {num_segments}")
    if type(row_bytes) is int and num_segments * row_bytes > INT64_MAX:
        raise ValueError(
            f"{op}: num_segments is too large for the output to exist, got {num_segments}"
        )


def check_length(
    op: str, name: str, tensor: Tensor, ids: Tensor, source: str = "segment_ids"
) -> None:
    rows, count = tensor.shape[0], ids.shape[0]
    if not is_prefix(op, (rows,), (count,)):
        raise ValueError(f"{op}: {name} has length {rows}, but {source} has length {count}")


def unsorted_rows(reduction: str, data: Tensor, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Checks the arguments of an unsorted op, and returns `data` with a row for each of 1-D ids."""
    op = op_name(reduction)
    check_data(op, data, DTYPES[reduction], rank=0)
    ids = integers(op, "segment_ids", ids, data)
    shape, id_shape = tuple(data.shape), tuple(ids.shape)
    if not is_prefix(op, id_shape, shape):
        raise ValueError(
            f"{op}: segment_ids' shape must be a prefix of data's, {list(shape)}, "
            f"got {list(id_shape)}"
        )
    row_shape = shape[len(id_shape) :]
    check_num_segments(op, count, math.prod(row_shape) * data.itemsize)
    if len(id_shape) == 1:
        return data, ids
    return data.reshape(ids.numel(), *row_shape), ids.flatten()


def is_prefix(op: str, prefix: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if len(prefix) > len(shape):
        return False
    for size, other in zip(prefix, shape, strict=False):
        equal: bool | torch.SymBool = size == other
        if type(equal) is torch.SymBool:  # perhaps known only when the graph runs
            assert_on_sizes(equal, lambda: f"{op}: the shape {prefix} is not a prefix of {shape}")
        elif not equal:
            return False
    return True


def fill_for(op: str, data: Tensor, empty_value: Any) -> Tensor:
    """Returns `empty_value` as a scalar like `data`, which may round it but not change it."""
    dtype = data.dtype
    if type(empty_value) is torch.SymInt and dtype in dtypes.INTEGERS:
        lowest, highest = dtypes.LIMITS[dtype]
        for fits in empty_value >= lowest, empty_value <= min(highest, INT64_MAX):
            assert_on_sizes(fits, lambda: f"{op}: empty_value must fit in {dtype}")
    elif isinstance(empty_value, _PYTHON_NUMBERS) or dtype in dtypes.INTEGERS:
        if not _fits(empty_value, dtype.to_real()):
            raise ValueError(f"{op}: empty_value must fit in {dtype}, got {empty_value}")
        empty_value = int(empty_value) if dtype in dtypes.INTEGERS else float(empty_value)
    return torch.full((), empty_value, dtype=dtype, device=data.device)


def _fits(value: complex, dtype: torch.dtype) -> bool:
    if isinstance(value, complex):
        return False
    lowest, highest = dtypes.LIMITS[dtype]
    if dtype.is_floating_point:
        return lowest <= value <= highest or not math.isfinite(value)
    return lowest <= value <= highest and value == int(value)

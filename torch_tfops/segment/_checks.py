"""What the public segment ops check before they reach a kernel, on any device or when traced."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import INT64_MAX

_TAKE_COMPLEX = ("sum", "mean", "prod")
_PLAIN_NUMBERS = (int, float, complex)


def op_name(reduction: str) -> str:
    return f"unsorted_segment_{reduction}"


def check_unsorted(reduction: str, data: Tensor, ids: Tensor, num_segments: int) -> None:
    if problem := _find_problem(reduction, data, ids, num_segments):
        raise ValueError(f"{op_name(reduction)}: {problem}")


def _find_problem(reduction: str, data: Tensor, ids: Tensor, num_segments: int) -> str | None:
    if data.dtype not in (dtypes.NUMBERS if reduction in _TAKE_COMPLEX else dtypes.REALS):
        return f"data of dtype {data.dtype} is not supported"
    if ids.dtype not in dtypes.INTEGERS:
        return f"segment_ids must be integers, got {ids.dtype}"
    if data.layout != torch.strided or ids.layout != torch.strided:
        return f"data and segment_ids must be dense, got {data.layout} and {ids.layout}"
    if ids.device != data.device:
        return f"segment_ids must be on data's device, {data.device}, got {ids.device}"
    shape, id_shape = tuple(data.shape), tuple(ids.shape)
    if not _is_prefix(id_shape, shape):
        return f"segment_ids' shape must be a prefix of data's, {list(shape)}, got {list(id_shape)}"
    # Symbolic sizes are left to the kernel, which checks them again when they are known.
    if type(num_segments) is int:
        if num_segments < 0:
            return f"num_segments must not be negative, got {num_segments}"
        out_bytes = num_segments * math.prod(shape[len(id_shape) :]) * data.itemsize
        if type(out_bytes) is int and out_bytes > INT64_MAX:
            return f"num_segments is too large for the output to exist, got {num_segments}"
    return None


def _is_prefix(prefix: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if len(prefix) > len(shape):
        return False
    for size, other in zip(prefix, shape, strict=False):
        equal: bool | torch.SymBool = size == other
        if type(equal) is torch.SymBool:  # perhaps known only when the graph runs
            torch._check(equal, lambda: f"segment_ids' shape {prefix} is not a prefix of {shape}")
        elif not equal:
            return False
    return True


def fill_for(reduction: str, data: Tensor, empty_value: Any) -> Tensor:
    """Returns `empty_value` as a scalar like `data`, which may round it but not change it."""
    dtype = data.dtype
    if type(empty_value) is torch.SymInt and dtype in dtypes.INTEGERS:
        lowest, highest = dtypes.LIMITS[dtype]
        for fits in empty_value >= lowest, empty_value <= min(highest, INT64_MAX):
            torch._check(fits, lambda: f"{op_name(reduction)}: empty_value must fit in {dtype}")
    elif isinstance(empty_value, _PLAIN_NUMBERS) or dtype in dtypes.INTEGERS:
        if not _fits(empty_value, dtype):
            raise ValueError(
                f"{op_name(reduction)}: empty_value must fit in {dtype}, got {empty_value}"
            )
        empty_value = float(empty_value) if dtype.is_floating_point else int(empty_value)
    return torch.full((), empty_value, dtype=dtype, device=data.device)


def _fits(value: complex, dtype: torch.dtype) -> bool:
    if isinstance(value, complex):
        return False
    lowest, highest = dtypes.LIMITS[dtype]
    if dtype.is_floating_point:
        return lowest <= value <= highest or not math.isfinite(value)
    return lowest <= value <= highest and value == int(value)

"""How the public batch norm ops take their arguments, on any device or when traced."""

import reprlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import Number, TensorLike, as_number, as_tensor

_ACCUMULATORS = {dtype: dtypes.accumulator(dtype) for dtype in dtypes.FLOATS}


def as_parameter(op: str, name: str, value: TensorLike, x: Tensor) -> Tensor:
    """Gives a list, number or array the device of `x`, and the dtype that it is computed in."""
    if isinstance(value, Tensor):
        return value
    tensor = as_tensor(op, name, value, x.device)
    if tensor.is_complex() or x.dtype not in _ACCUMULATORS:
        return tensor  # for the op to refuse
    # Python's floats were just rounded to float32, so start from them again.
    source = value if isinstance(value, (float, list, tuple)) else tensor
    return torch.as_tensor(source, dtype=_ACCUMULATORS[x.dtype], device=x.device)


def as_optional_parameter(op: str, name: str, value: TensorLike | None, x: Tensor) -> Tensor | None:
    return None if value is None else as_parameter(op, name, value, x)


def as_float(op: str, name: str, value: Number) -> float:
    return value if type(value) is float else float(as_number(op, name, value))


def as_flag(op: str, name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    is_scalar = isinstance(value, (np.generic, np.ndarray, Tensor)) and value.ndim == 0
    if not (is_scalar or isinstance(value, int)) or value not in (0, 1):
        raise TypeError(f"{op}: {name} must be True or False, got {reprlib.repr(value)}")
    return bool(value)


def check_floats(op: str, name: str, x: Tensor) -> None:
    if x.dtype not in dtypes.FLOATS:
        raise ValueError(
            f"{op}: {name} must be float16, bfloat16, float32 or float64, got {x.dtype}"
        )
    check_dense(op, name, x)


def check_dense(op: str, name: str, x: Tensor) -> None:
    if x.layout != torch.strided:
        raise ValueError(f"{op}: {name} must be dense, got {x.layout}")


def check_device(op: str, name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(
            f"{op}: {name} must be on the input's device, {x.device}, got {tensor.device}"
        )


def parameter(op: str, name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """Returns `tensor`, checked, in the dtype that `x` is computed in."""
    check_device(op, name, tensor, x)
    check_floats(op, name, tensor)
    return cast(tensor, _ACCUMULATORS[x.dtype])


def vectors(op: str, x: Tensor, axis: int, **named: Tensor | None) -> list[Any]:
    """As `parameter`, for those that have a value for each index of `x` along `axis`."""
    shape, dtype, device = (x.shape[axis],), _ACCUMULATORS[x.dtype], x.device
    found: list[Tensor | None] = []
    for name, tensor in named.items():
        if tensor is not None:
            if tensor.shape != shape:
                raise ValueError(
                    f"{op}: {name} must have shape {list(shape)}, to match axis {axis} of the "
                    f"input's shape {list(x.shape)}, got {list(tensor.shape)}"
                )
            if tensor.dtype != dtype or tensor.device != device or tensor.layout != torch.strided:
                tensor = parameter(op, name, tensor, x)
        found.append(tensor)
    return found


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Quicker than `to` when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)

"""Turns arguments, in the forms that people have them, into what an op's schema takes.

Dynamo traces this code, and there a symbolic size passes for an `int`.
"""

import functools
import numbers
import operator
import reprlib
from collections import UserList, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_tfops._core.dtypes import INTEGERS, LIMITS, join
from torch_tfops._core.snapshot import Snapshot
from torch_tfops._torch.torchscript import refuse_tracing
from torch_tfops._torch.tracing import (
    assert_on_device,
    holds,
    is_compiling,
    is_exporting,
    values_of,
)

TensorLike = Tensor | npt.ArrayLike
Size = int | torch.SymInt | np.integer[Any] | Tensor
Sizes = Size | Sequence[Size] | npt.NDArray[np.integer[Any]]
Number = int | float | np.number[Any] | Tensor

INT64_MAX = 2**63 - 1

# Tuples, because Dynamo cannot trace a union of these types.
_NUMPY_VALUES = (np.ndarray, np.generic)
_ARRAYS = (np.ndarray, Tensor)
_LISTS = (list, tuple, deque, UserList, torch.nn.ParameterList)
_SEQUENCES = (list, tuple, range)
_SYMBOLS = (torch.SymInt, torch.SymFloat)
_FRACTIONS = (float, torch.SymFloat)
_REAL_NUMBERS = (int, float, *_SYMBOLS)
_DEFAULTS = {bool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}


def as_tensor(op: str, name: str, value: TensorLike, device: torch.device | None = None) -> Tensor:
    """Copies a list, number or array to `device`. A tensor stays where it is.

    Tensors in a list keep their derivatives.
    """
    if isinstance(value, Tensor):
        return value
    if isinstance(value, _REAL_NUMBERS) and _is_traced(value):
        return _as_scalar(value, _DEFAULTS.get(type(value), torch.get_default_dtype()), device)
    try:
        return _convert(value, None, device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{op}: {name} must be a tensor, array or list of numbers, got {reprlib.repr(value)}"
        ) from error


def as_tensor_like(
    op: str, name: str, value: TensorLike, dtype: torch.dtype, device: torch.device | None
) -> Tensor:
    """Gives a list, number or array `dtype` too, unless that would drop a fraction or a phase."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, _REAL_NUMBERS) and _kind(dtype) >= (
        2 if isinstance(value, _FRACTIONS) else 1
    ):
        if dtype in INTEGERS and not _fits(value, value, dtype):
            raise ValueError(f"{op}: {name} must fit in {dtype}, got {value}")
        return _as_scalar(value, dtype, device)
    found = as_tensor(op, name, value, device)
    if found.dtype == dtype or (found.numel() > 0 and _kind(found.dtype) > _kind(dtype)):
        return found
    if dtype in INTEGERS and found.numel() > 0:
        message = f"{op}: {name} must fit in {dtype}"
        if is_compiling():
            assert_on_device((found.to(dtype).long() == found.long()).all(), message)
        elif not _fits(*_bounds(value, found), dtype):
            raise ValueError(f"{message}, got {reprlib.repr(value)}")
    if isinstance(value, _NUMPY_VALUES):
        return found.to(dtype)
    # From the start, or a Python float would be rounded to float32 on its way to float64.
    return _convert(value, dtype, device)


def as_indices(op: str, name: str, value: TensorLike, device: torch.device | None = None) -> Tensor:
    """As `as_tensor`, but an empty list counts as integers, and a tensor of one as a number."""
    if isinstance(value, Tensor):
        return value
    tensor = as_tensor(op, name, value, device)
    if isinstance(value, _LISTS) and all(isinstance(x, Tensor) and x.numel() == 1 for x in value):
        tensor = tensor.flatten()
    return tensor.long() if tensor.numel() == 0 else tensor


def as_size(op: str, name: str, value: Size) -> int | torch.SymInt:
    size: Any = value
    if type(size) is not int:
        if isinstance(size, np.ndarray):  # which is also how Dynamo sees a NumPy integer
            size = torch.as_tensor(size)
        if isinstance(size, Tensor) and size.ndim == 0 and size.dtype in INTEGERS:
            size = _item(op, name, size)
        elif isinstance(size, numbers.Integral) and not isinstance(size, bool):
            size = operator.index(size)
        elif not isinstance(size, torch.SymInt):
            raise TypeError(f"{op}: {name} must be an integer, got {reprlib.repr(value)}")
    # Comparing a symbolic size would add a guard, and it fits in any case.
    if not is_dynamo_compiling() and type(size) is int and abs(size) > INT64_MAX:
        raise ValueError(f"{op}: {name} must fit in 64 bits, got {size}")
    return size


def as_sizes(op: str, name: str, value: Any) -> list[Any]:
    """Takes one integer, or a sequence, array or tensor of them."""
    if type(value) is int:
        return [as_size(op, name, value)]
    items = as_items(value)
    return [as_size(op, name, item) for item in ([value] if items is None else items)]


def as_items(value: Any) -> list[Any] | None:
    """The items of a sequence, array or tensor, or None if `value` is a single thing."""
    if isinstance(value, _SEQUENCES) or (isinstance(value, _ARRAYS) and value.ndim > 0):
        return list(value)
    return None


def as_flag(op: str, name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    is_scalar = isinstance(value, (*_NUMPY_VALUES, Tensor)) and value.ndim == 0
    if not (is_scalar or isinstance(value, int)) or value not in (0, 1):
        raise TypeError(f"{op}: {name} must be True or False, got {reprlib.repr(value)}")
    return bool(value)


def as_text(op: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{op}: {name} must be a string, got {reprlib.repr(value)}")
    return value


def as_number(op: str, name: str, value: Number) -> Any:
    number: Any = value
    if not isinstance(number, _REAL_NUMBERS):
        if isinstance(number, _NUMPY_VALUES) and number.ndim == 0:
            number = number.item()
        elif isinstance(number, Tensor) and number.ndim == 0 and not number.requires_grad:
            number = _item(op, name, number)
        if not isinstance(number, _REAL_NUMBERS):
            raise TypeError(f"{op}: {name} must be a real constant, got {reprlib.repr(value)}")
    if not is_compiling() and type(number) is int and not -(2**63) <= number < 2**64:
        raise ValueError(f"{op}: {name} must fit in 64 bits, got {number}")
    return number


def as_float(op: str, name: str, value: Number) -> float:
    return value if type(value) is float else float(as_number(op, name, value))


def _is_traced(number: Any) -> bool:
    return is_dynamo_compiling() or isinstance(number, _SYMBOLS)


def _convert(value: Any, dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, dtype)
    if device is not None and device.type != "cpu" and not is_compiling() and _is_number(value):
        # A copy would wait for the device, which a CUDA graph cannot. `full` alone refuses a float
        # that rounds to infinity.
        rounded = _convert(value, dtype, torch.device("cpu"))
        return torch.full((), rounded.item(), dtype=rounded.dtype, device=device)
    if isinstance(value, _NUMPY_VALUES) and not is_dynamo_compiling():
        return torch.as_tensor(_copy_of_array(value), dtype=dtype, device=device)
    if isinstance(value, _NUMPY_VALUES):
        shared = torch.as_tensor(value, dtype=dtype, device=device)
        may_be_saved = shared.ndim > 0 and torch.is_grad_enabled() and not is_exporting()
        return Snapshot.overload(shared) if may_be_saved else shared
    if not _holds_arrays(value):  # `as_tensor` would cut a symbolic int in a list to 32 bits
        return torch.tensor(value, dtype=dtype, device=device)
    if dtype is None:
        dtype = functools.reduce(torch.promote_types, [_dtype_of(x) for x in _leaves(value)])
    device = device or next((x.device for x in _leaves(value) if isinstance(x, Tensor)), None)
    items = [_convert(item, dtype, device) for item in value]
    if any(item.ndim == 0 for item in items):  # beside a number, one element passes for one
        items = [item.reshape(()) for item in items]
    return join(torch.stack, items)


def _is_number(value: Any) -> bool:
    if isinstance(value, _NUMPY_VALUES):
        return value.ndim == 0
    return isinstance(value, numbers.Number)


def _copy_of_array(value: Any) -> Tensor:
    """Autograd would not see a later change to memory that it shared with NumPy."""
    copy = np.array(value, value.dtype.newbyteorder("="), order="C")
    if copy.dtype.name == "bfloat16":  # which NumPy itself lacks, so torch does not know it
        return torch.as_tensor(copy.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(copy)


def _holds_arrays(value: Any) -> bool:
    """Whether `torch.tensor` would detach or refuse something in this list."""
    if not isinstance(value, _LISTS):
        return False
    return any(
        isinstance(x, _ARRAYS) or type(x).__name__ == "bfloat16" or _holds_arrays(x)
        for x in value
        if type(x) is not float and type(x) is not int
    )


def _leaves(value: Any) -> list[Any]:
    return [x for item in value for x in _leaves(item)] if isinstance(value, _LISTS) else [value]


def _dtype_of(leaf: Any) -> torch.dtype:
    return _convert(leaf, None, None).dtype


def _as_scalar(number: Any, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """Keeps a symbol symbolic, so that one graph serves all its values."""
    if not _is_traced(number):
        return _convert(number, dtype, device)
    if not isinstance(number, _FRACTIONS):
        return torch.scalar_tensor(number, dtype=dtype, device=device)
    # Only arithmetic keeps a float symbolic.
    wide = torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
    one: Any = torch.ones((), dtype=wide, device=device)
    return (one * number).to(dtype)


def _bounds(value: Any, tensor: Tensor) -> tuple[int, int]:
    known = values_of(tensor) if _holds_arrays(value) else None  # NumPy cannot read a vmap batch
    return int(np.min(known[0] if known else value)), int(np.max(known[0] if known else value))


def _fits(lowest: Any, highest: Any, dtype: torch.dtype) -> bool:
    return holds(lowest >= LIMITS[dtype][0]) and holds(highest <= LIMITS[dtype][1])


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _item(op: str, name: str, tensor: Tensor) -> Any:
    refuse_tracing(op, name)
    try:
        return tensor.item()
    except RuntimeError as error:
        raise ValueError(
            f"{op}: {name} must have one known value, so it cannot be batched by vmap or be a "
            f"meta tensor; got a {tensor.dtype} tensor on {tensor.device}"
        ) from error

"""How the public batch norm ops take their arguments, on any device or when traced."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import TensorLike, as_tensor_like
from torch_tfops._core.checks import check_beside, check_tensor
from torch_tfops._core.dtypes import cast

_ACCUMULATORS = {dtype: dtypes.accumulator(dtype) for dtype in dtypes.FLOATS}


def as_parameter(op: str, name: str, value: TensorLike, x: Tensor) -> Tensor:
    """Gives a list, number or array the device of `x`, and the dtype that it is computed in."""
    if isinstance(value, Tensor):
        return value
    # An input that is not floats is for the op to refuse.
    return as_tensor_like(op, name, value, _ACCUMULATORS.get(x.dtype, torch.float32), x.device)


def as_optional_parameter(op: str, name: str, value: TensorLike | None, x: Tensor) -> Tensor | None:
    return None if value is None else as_parameter(op, name, value, x)


def parameter(op: str, name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """Returns `tensor`, checked, in the dtype that `x` is computed in."""
    check_beside(op, name, tensor, "the input", x)
    check_tensor(op, name, tensor, dtypes.FLOATS)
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

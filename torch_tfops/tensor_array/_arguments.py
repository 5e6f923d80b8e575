"""Turns the arguments of an array's methods into what its storage takes."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import TensorLike, as_indices, as_size, as_tensor_like
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.tracing import is_static, values_of
from torch_tfops.tensor_array._ops import check_integers
from torch_tfops.tensor_array._spec import Spec

_CPU = torch.device("cpu")


def as_value(op: str, spec: Spec, value: TensorLike) -> Tensor:
    return as_tensor_like(op, "value", value, spec.dtype, spec.device)


def as_index(op: str, index: Any) -> int | Tensor:
    """An int if the index has one known value, and otherwise int64, in which no sum wraps."""
    if is_ordinary(index) and index.dtype is torch.int64 and index.ndim == 0 and not index.is_meta:
        return index.item()
    if not isinstance(index, Tensor):
        index = as_size(op, "index", index)
        return index if is_static(index) else torch.full((), index, dtype=torch.int64)
    check_integers(op, "index", index, 0)
    known = values_of(index)
    return index.long() if known is None or known[1] else known[0][0]


def as_integers(op: str, name: str, integers: Any) -> list[int] | Tensor:
    """As `as_index`, for a list of them."""
    if isinstance(integers, (list, tuple, range)) and all(
        type(item) is int and is_static(item) for item in integers
    ):
        return list(integers)
    tensor = as_indices(op, name, integers, _CPU)
    check_integers(op, name, tensor, 1)
    known = values_of(tensor)
    return tensor.long() if known is None or known[1] else known[0]


def is_traced(indices: int | list[int] | Tensor) -> bool:
    return isinstance(indices, Tensor) and values_of(indices) is None

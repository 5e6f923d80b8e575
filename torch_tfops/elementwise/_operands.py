"""How the elementwise ops take their operands, and how each is registered."""

import operator
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import TensorLike, as_tensor, as_tensor_like
from torch_tfops._core.checks import check_tensor
from torch_tfops._core.composite import composite
from torch_tfops._torch.tracing import holds
from torch_tfops.batch_norm._internal import ready_to_broadcast

Compute = Callable[..., Tensor]


def unary(op: str, name: str, kind: frozenset[torch.dtype], compute: Compute) -> Compute:
    """Registers the op, and returns a function that takes any form of its argument."""

    def kernel(x: Tensor) -> Tensor:
        check_tensor(op, name, x, kind)
        return dtypes.cast(compute(x), x.dtype)

    call = composite(f"{op}(Tensor {name}) -> Tensor", kernel)
    return lambda x: call(as_tensor(op, name, x))


def binary(
    op: str,
    names: tuple[str, str],
    kind: frozenset[torch.dtype],
    compute: Compute,
    *,
    broadcasts: bool,
    options: str = "",
) -> Compute:
    """As `unary`. `options` is the schema of any arguments that follow the two operands."""
    both = f"{op}: {names[0]} and {names[1]} must"
    fit = _broadcast if broadcasts else _are_equal
    rule = "broadcast, got shapes" if broadcasts else "have one shape, got"

    def kernel(first: Tensor, second: Tensor, *rest: Any) -> Tensor:
        check_tensor(op, names[0], first, kind)
        check_tensor(op, names[1], second, kind)
        if first.dtype != second.dtype:
            raise ValueError(f"{both} have one dtype, got {first.dtype} and {second.dtype}")
        if first.device != second.device:
            raise ValueError(f"{both} have one device, got {first.device} and {second.device}")
        if not fit(first.shape, second.shape):
            raise ValueError(f"{both} {rule} {list(first.shape)} and {list(second.shape)}")
        if broadcasts and (first.requires_grad or second.requires_grad):
            first, second = _ready_to_broadcast(first, second)
        return compute(first, second, *rest)

    arguments = f"Tensor {names[0]}, Tensor {names[1]}{options and ', '}{options}"
    call = composite(f"{op}({arguments}) -> Tensor", kernel)
    return lambda first, second, *rest: call(*_as_pair(op, names, first, second), *rest)


def _as_pair(
    op: str, names: tuple[str, str], first: TensorLike, second: TensorLike
) -> tuple[Tensor, Tensor]:
    """A number, list or array takes the dtype and device of the other operand."""
    if not isinstance(second, Tensor):
        if not isinstance(first, Tensor):
            first = _as_first_of_two_values(op, names, first, second)
        return first, as_tensor_like(op, names[1], second, first.dtype, first.device)
    return as_tensor_like(op, names[0], first, second.dtype, second.device), second


def _as_first_of_two_values(op: str, names: tuple[str, str], first: Any, second: Any) -> Tensor:
    found = as_tensor(op, names[0], first)
    if isinstance(first, np.ndarray):
        return found
    other = as_tensor(op, names[1], second).dtype
    dtype = other if isinstance(second, np.ndarray) else torch.promote_types(found.dtype, other)
    return as_tensor_like(op, names[0], first, dtype, None)


def _ready_to_broadcast(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    if not all(type(size) is int for size in (*first.shape, *second.shape)):
        return first, second
    pairs = zip_longest(reversed(first.shape), reversed(second.shape), fillvalue=1)
    shape = [one if other == 1 else other for one, other in pairs][::-1]
    return ready_to_broadcast(first, shape), ready_to_broadcast(second, shape)


def _are_equal(one: torch.Size, other: torch.Size) -> bool:
    return len(one) == len(other) and all(map(holds, map(operator.eq, one, other)))


def _broadcast(one: torch.Size, other: torch.Size) -> bool:
    pairs = zip(reversed(one), reversed(other), strict=False)
    return all(holds((a == b) | (a == 1) | (b == 1)) for a, b in pairs)

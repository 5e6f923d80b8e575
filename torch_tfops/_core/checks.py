"""What the public ops of every family check before they reach a kernel."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes

_KINDS = {
    dtypes.FLOATS: "floats",
    dtypes.INTEGERS: "integers",
    dtypes.REALS: "floats or integers",
    dtypes.INEXACT: "floats or complex numbers",
    dtypes.SIGNED: "floats, complex numbers or signed integers",
    dtypes.NUMBERS: "numbers",
}


def check_tensor(op: str, name: str, tensor: Tensor, allowed: frozenset[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        kind = _KINDS.get(allowed) or f"one of {', '.join(sorted(map(str, allowed)))}"
        raise ValueError(f"{op}: {name} must be {kind}, got {tensor.dtype}")
    _check_dense(op, name, tensor)


def check_beside(op: str, name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """Checks that `tensor` is dense, and on the device of `other`."""
    _check_dense(op, name, tensor)
    if tensor.device != other.device:
        raise ValueError(
            f"{op}: {name} must be on {other_name}'s device, {other.device}, got {tensor.device}"
        )


def check_one_device(first: Tensor, *others: Any) -> None:
    """For fake kernels, which are also given a meta tensor that stands beside real ones."""
    for other in others:
        if isinstance(other, Tensor) and other.device != first.device:
            raise ValueError(
                f"tensors must be on one device, got {first.device} and {other.device}"
            )


def _check_dense(op: str, name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise ValueError(f"{op}: {name} must be dense, got {tensor.layout}")

"""Notices DTensors, without the second that importing them takes."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch.tracing import is_in_func_transform

_MODULES = sys.modules


def has_dtensor(args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> bool:
    # Nobody has a DTensor before its module is imported.
    if "torch.distributed.tensor" not in _MODULES:
        return False
    values = (*args, *kwargs.values()) if kwargs else args
    if is_in_func_transform():
        values = [torch.func.debug_unwrap(x) for x in values if isinstance(x, Tensor)]
    kind: Any = getattr(_MODULES["torch.distributed.tensor"], "DTensor", None)  # None mid-import
    return kind in map(type, values)


def dispatch() -> Any:
    """What brings DTensors to the sharding rules. The first call registers those."""
    return importlib.import_module("torch_tfops._dtensor.dispatch")


def is_dtensor(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "device_mesh")


def has_sharded_rows(tensor: Tensor) -> bool:
    return any(placement.is_shard(0) for placement in getattr(tensor, "placements", ()))


def alike(constant: Any, other: Any) -> Tensor:
    """`constant` as a DTensor if `other` is one, and otherwise as a local tensor."""
    if is_dtensor(constant) == is_dtensor(other):
        return constant
    if is_dtensor(constant):
        return constant.full_tensor()
    return type(other).from_local(constant, other.device_mesh)

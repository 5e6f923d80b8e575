"""Keeps `xs[i]` working in a loop body when the counter `i` has no single known value."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tfops._torch.loops import dynamo

_ALL = slice(None)


def indexing_by_tensor(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        is_hidden = torch.compiler.is_dynamo_compiling() and dynamo.hide_mode_changes()
        with _IndexByTensor():
            result = function(*args)
        if is_hidden:
            dynamo.show_mode_changes()
        return result

    return call


class _IndexByTensor(TorchFunctionMode):
    """Torch turns a scalar index into a Python int, which fails in a graph and under vmap of grad.

    In this mode it is used as a list of one index instead.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ or func is operator.getitem:  # the latter in strict export
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(_is_counter(part) or _is_basic(part) for part in parts):
                return _index(args[0], parts)
        return func(*args, **(kwargs or {}))


def _is_counter(part: Any) -> bool:
    if not isinstance(part, Tensor) or part.ndim > 0:
        return False
    return part.dtype in (torch.int32, torch.int64)


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or type(part) in (int, slice)


def _index(tensor: Tensor, parts: tuple[Any, ...]) -> Tensor:
    skipped = tensor.ndim - sum(part is not None and part is not ... for part in parts)
    result, dim = tensor[tuple(_ALL if _is_counter(part) else part for part in parts)], 0
    for part in parts:
        if _is_counter(part):
            result = result[(*[_ALL] * dim, part.unsqueeze(0))].squeeze(dim)
        elif type(part) is not int:
            dim += skipped if part is ... else 1
    return result

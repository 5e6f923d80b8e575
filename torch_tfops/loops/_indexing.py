"""Keeps `xs[i]` working in a loop body when the counter `i` has no single known value."""

import operator
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tfops.loops._compiler import dynamo
from torch_tfops.loops._compiler.rows import READ

_ALL = slice(None)
_WRITES = Tensor.__setitem__, operator.setitem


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
        is_read = func is Tensor.__getitem__ or func is operator.getitem  # as in strict export
        if is_read and (parts := _parts_with_counters(args[1])):
            return _index(args[0], parts)
        if func in _WRITES and _parts_with_counters(args[1]):
            return _assign(*args)
        if func is Tensor.select or func is torch.select:
            return _select(*args, **(kwargs or {}))
        if func is Tensor.narrow or func is torch.narrow:
            return _narrow(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _parts_with_counters(index: Any) -> tuple[Any, ...]:
    parts = index if isinstance(index, tuple) else (index,)
    return parts if any(_is_counter(part) for part in parts) else ()


def _is_counter(part: Any) -> bool:
    if not isinstance(part, Tensor) or part.ndim > 0:
        return False
    return part.dtype in (torch.int32, torch.int64)


def _dims_taken_by(part: Any) -> int:
    if isinstance(part, slice):
        return 1
    if part is None or part is ... or isinstance(part, bool):
        return 0
    if isinstance(part, (int, torch.SymInt)):
        return 1
    part = torch.as_tensor(part)
    return part.ndim if part.dtype in (torch.bool, torch.uint8) else 1


def _picks(tensor: Tensor, parts: tuple[Any, ...]) -> list[Any]:
    """The counter or None for each dimension. A copy, since the body may go on with `i += 1`."""
    skipped = tensor.ndim - sum(_dims_taken_by(part) for part in parts)
    picks: list[Any] = []
    for part in parts:
        if _is_counter(part):
            picks.append(part.clone())
        else:
            picks += [None] * (skipped if isinstance(part, EllipsisType) else _dims_taken_by(part))
    return picks + [None] * (tensor.ndim - len(picks))


def _index(tensor: Tensor, parts: tuple[Any, ...]) -> Tensor:
    """All the counters go first, so that the gradient is added straight to rows of `tensor`."""
    picks = _picks(tensor, parts)
    rows = READ(tensor, [None if pick is None else pick.unsqueeze(0) for pick in picks])
    kept = [size for size, pick in zip(tensor.shape, picks, strict=True) if pick is None]
    return rows.reshape(kept)[tuple(part for part in parts if not _is_counter(part))]


def _select(input: Tensor, dim: int, index: Any) -> Tensor:
    if not _is_counter(index):
        return input.select(dim, index)
    return _index(input, (*[_ALL] * range(input.ndim)[dim], index))


def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    if not _is_counter(start):
        return input.narrow(dim, start, length)
    size = input.shape[dim]
    # A start before the first row must fail, and not count from the end twice.
    start = torch.where(start < 0, torch.where(start < -size, size, start + size), start)
    window = start + torch.arange(length, device=start.device)
    return READ(input, [*[None] * range(input.ndim)[dim], window])


def _assign(tensor: Tensor, index: Any, value: Any) -> None:
    """Changes whole rows, for the same reason."""
    if not (parts := _parts_with_counters(index)):
        tensor[index] = value
        return
    picks = _picks(tensor, parts)
    rows = torch.ops.aten.index(tensor, picks)
    rows[tuple(part for part in parts if not _is_counter(part))] = value
    torch.ops.aten.index_put_(tensor, picks, rows)


dynamo.SUBSTITUTES[operator.setitem] = _assign  # which Dynamo may show to no mode

"""Keeps `xs[i]` working in a loop body when the counter `i` has no single known value."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tfops._torch.loops import dynamo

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
        return func(*args, **(kwargs or {}))


def _parts_with_counters(index: Any) -> tuple[Any, ...]:
    parts = index if isinstance(index, tuple) else (index,)
    is_handled = all(_is_counter(part) or _is_basic(part) for part in parts)
    return parts if is_handled and any(map(_is_counter, parts)) else ()


def _is_counter(part: Any) -> bool:
    if not isinstance(part, Tensor) or part.ndim > 0:
        return False
    return part.dtype in (torch.int32, torch.int64)


def _is_basic(part: Any) -> bool:
    return part is None or part is ... or type(part) in (int, slice)


def _picks(tensor: Tensor, parts: tuple[Any, ...]) -> list[Any]:
    """The counter or None for each dimension."""
    skipped = tensor.ndim - sum(part is not None and part is not ... for part in parts)
    picks: list[Any] = []
    for part in parts:
        if part is ...:
            picks += [None] * skipped
        elif part is not None:
            picks.append(part if _is_counter(part) else None)
    return picks + [None] * (tensor.ndim - len(picks))


def _index(tensor: Tensor, parts: tuple[Any, ...]) -> Tensor:
    """All the counters go first, so that the gradient is added straight to rows of `tensor`."""
    picks = _picks(tensor, parts)
    rows = tensor[tuple(_ALL if pick is None else pick.unsqueeze(0) for pick in picks)]
    kept = [size for size, pick in zip(tensor.shape, picks, strict=True) if pick is None]
    return rows.reshape(kept)[tuple(part for part in parts if not _is_counter(part))]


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

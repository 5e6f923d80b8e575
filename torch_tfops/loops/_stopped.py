"""Runs a step of a `while_loop` under vmap, once some members have stopped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tfops._torch.tracing import changes_in_place, current_level, pytree, transform_level
from torch_tfops.loops._compiler.rows import READ
from torch_tfops.loops._indexing import indexing_by_tensor
from torch_tfops.loops._nest import State
from torch_tfops.loops._primitives import ChosenMember


def borrowed(tensor: Tensor, running: Tensor) -> Tensor:
    """The value of one running member, for all, and without a gradient."""
    return ChosenMember.op(tensor.detach(), running)


@dataclass
class _Copy:
    """Stands for `source`, or for its rows at `indices`. The versions are those last seen."""

    tensor: Tensor
    source: Tensor
    indices: Any = None

    def __post_init__(self) -> None:
        self.note_versions()

    def note_versions(self) -> None:
        self.versions = changes_in_place(self.tensor), changes_in_place(self.source)

    def is_written(self) -> bool:
        return changes_in_place(self.tensor) != self.versions[0]

    def is_stale(self) -> bool:
        return changes_in_place(self.source) != self.versions[1]


class StoppedMembers(TorchFunctionMode):
    """Keeps the stopped members from affecting the batched tensors that a body closes over.

    The body gets a copy of each such tensor. Its writes go back for the running members alone. If
    some members are idle, which means that they take no step at all, their part of the copy is a
    running member's: their own might make NaN, or be an index out of range.

    A row that a batched counter picks is a copy too, and is kept in step with its tensor.
    """

    def __init__(self, running: Tensor, has_idle: bool) -> None:
        super().__init__()
        self.running, self.started = running, running if has_idle else None
        self.level, self.is_recording = current_level(), torch.is_grad_enabled()
        self.outer: dict[int, _Copy] = {}  # by the id of the source
        self.local: dict[int, Any] = {}  # what this step was given or has made, by id
        self.rows: list[_Copy] = []

    def call(self, function: Callable[[State], Any], state: State) -> Any:
        self.local, self.rows = {id(leaf): leaf for leaf in (self.running, *state)}, []
        # Tensors that are made in inference mode count no changes.
        with torch.inference_mode(False), torch.set_grad_enabled(self.is_recording), self:
            result = indexing_by_tensor(function)(state)
        for key, copy in list(self.outer.items()):
            if copy.is_written():
                copy.source.copy_(torch.where(self.running, copy.tensor, copy.source))
            if copy.is_written() or copy.is_stale():
                del self.outer[key]
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self._own, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self.local.update((id(leaf), leaf) for leaf in pytree.tree_leaves(result))
        if func is READ:
            self.rows.append(_Copy(result, *args))
        self._keep_rows_in_step()
        return result

    def _own(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.local or not self._is_outer_and_batched(tensor):
            return tensor
        if id(tensor) not in self.outer:
            with torch.set_grad_enabled(self.is_recording):
                if self.started is None:
                    copy = tensor.clone()
                else:
                    copy = torch.where(self.started, tensor, borrowed(tensor, self.started))
            self.outer[id(tensor)] = _Copy(copy, tensor)
        return self.outer[id(tensor)].tensor

    def _is_outer_and_batched(self, tensor: Tensor) -> bool:
        """Not one of a transform that the body itself calls."""
        is_batched = torch.func.debug_unwrap(tensor).ndim > tensor.ndim
        return is_batched and transform_level(tensor) <= self.level

    def _keep_rows_in_step(self) -> None:
        for rows in reversed(self.rows):
            if rows.is_written():
                torch.ops.aten.index_put_(rows.source, rows.indices, rows.tensor)
                rows.note_versions()
        for rows in self.rows:
            if rows.is_stale():
                rows.tensor.copy_(READ(rows.source, rows.indices))
                rows.note_versions()

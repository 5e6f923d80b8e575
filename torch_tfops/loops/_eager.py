"""`while_loop` in Python, where vmap members may stop at different steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch import tracing
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.loops._copies import variables
from torch_tfops.loops._nest import Leaf, State
from torch_tfops.loops._stopped import StoppedMembers, borrowed
from torch_tfops.loops._unused import ignore_unused_values
from torch_tfops.tensor_array import TensorArray
from torch_tfops.tensor_array._internal import as_slots, make_array

_OP = "while_loop"


def run_while(
    going: Callable[[State], Tensor],
    step: Callable[[State], State],
    state: State,
    limit: int | Tensor | None,
) -> State:
    steps, first_node = 0, tracing.next_autograd_node()
    if isinstance(limit, Tensor):
        known = tracing.values_of(limit)
        if known is None or known[1]:
            return _run_members(going, step, state, limit, steps, None, first_node)
        limit = max(known[0][0], 0)
    while steps != limit:
        goes = going(state)
        if not is_ordinary(goes) or goes.is_meta:
            return _run_members(going, step, state, limit, steps, goes, first_node)
        if not goes.item():
            break
        state, steps = step(state), steps + 1
    return state


def _run_members(
    going: Callable[[State], Tensor],
    step: Callable[[State], State],
    state: State,
    limit: int | Tensor | None,
    steps: int,
    goes: Tensor | None,
    first_node: int,
) -> State:
    """Goes on from step `steps`, for which `goes` may be known, until the last member stops."""
    members = _Members(state)
    while members.keep(steps < limit) if isinstance(limit, Tensor) else steps != limit:
        if not members.keep(members.call(going, members.state) if goes is None else goes):
            break
        members.advance(step)
        steps, goes = steps + 1, None
    results = members.finish()
    if members.stopped is not None:
        ignore_unused_values(results, first_node)
    return results


class _Members:
    """The state of a loop under vmap.

    A member that has stopped must still go through the body. On its final state the body might
    raise, or make a NaN that leaks into the gradient of a weight. So it repeats its last step,
    which is known to be safe. One that has taken no step copies a member that still runs.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.inputs: State | None = None  # of the last step, if members may yet repeat it
        self.results = state  # of the members that have stopped
        self.stopped: StoppedMembers | None = None  # None while all run
        # The fraction that still runs. A count would jump if a condition gained a vmap level.
        self.share, self.is_batched = 1.0, False

    def keep(self, goes: Tensor) -> bool:
        """Stops the members for which `goes` is false. Returns whether any are left."""
        goes = goes if self.stopped is None else goes & self.stopped.running
        known = tracing.values_of(goes)
        if known is None:
            raise ValueError(f"{_OP}: cond needs a value, which meta and fake tensors do not have")
        if not any(known[0]):
            return False
        share = sum(known[0]) / len(known[0])
        self.is_batched |= known[1]
        if share < self.share:
            self.results, self.share = self.finish(), share
            if self.stopped is None or self.inputs is None:
                self.stopped = StoppedMembers(goes, has_idle=self.inputs is None)
            self.stopped.running = goes
            self._replace_stopped()
        return True

    def call(self, function: Callable[[State], Any], state: State) -> Any:
        return function(state) if self.stopped is None else self.stopped.call(function, state)

    def advance(self, step: Callable[[State], State]) -> None:
        self.inputs = self.state if self.is_batched else None
        self.state = self.call(
            lambda old: step(variables(old) if self.is_batched else old), self.state
        )
        self._replace_stopped()

    def finish(self) -> State:
        if self.stopped is None:
            return self.state
        return _select(self.stopped.running, self.state, self.results)

    def _replace_stopped(self) -> None:
        if self.stopped is not None:
            running = self.stopped.running
            stand_ins = [
                (borrowed(x, running) if self.inputs is None else x.detach())
                if isinstance(x, Tensor)
                else x
                for x in self.inputs or self.state
            ]
            self.state = _select(running, self.state, stand_ins)


def _select(mask: Tensor, chosen: State, others: State) -> State:
    pairs = enumerate(zip(chosen, others, strict=True))
    return [_select_leaf(mask, position, *pair) for position, pair in pairs]


def _select_leaf(mask: Tensor, position: int, chosen: Any, other: Any) -> Leaf:
    if isinstance(chosen, TensorArray):
        ours, theirs = as_slots(chosen._open(_OP)), as_slots(other._open(_OP))
        return make_array(chosen._spec, ours.where(_OP, chosen._spec, mask, theirs))
    if chosen.shape != other.shape:
        raise ValueError(
            f"{_OP}: vmap members that stop at different steps must keep their shapes, but leaf "
            f"{position} goes from {list(other.shape)} to {list(chosen.shape)}"
        )
    return torch.where(mask, chosen, other)

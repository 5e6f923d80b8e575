"""`while_loop` in Python, where vmap members may stop at different steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch import tracing
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.tensor_array._array import TensorArray, as_slots, make_array
from torch_tfops.tensor_array._copies import copies
from torch_tfops.tensor_array._indexing import indexing_by_tensor
from torch_tfops.tensor_array._nest import Leaf, State
from torch_tfops.tensor_array._primitives import ChosenMember

_OP = "while_loop"


def run_while(
    going: Callable[[State], Tensor],
    step: Callable[[State], State],
    state: State,
    limit: int | Tensor | None,
) -> State:
    """Runs the loop for all vmap members at once, until the last of them stops.

    A member that has stopped must still go through the body. On its final state the body might
    raise, or make a NaN that leaks into the gradient of a weight. So it repeats its last step,
    which is known to be sound; one that never ran borrows the state of a member that does.
    """
    inputs: State | None = None
    results: State | None = None  # of the members that have stopped
    running: Tensor | None = None  # None while all are
    running_share, steps = 1.0, 0
    is_tensor = isinstance(limit, Tensor)
    while is_tensor or steps != limit:
        goes = going(state)
        if is_tensor:
            goes = goes & (steps < limit)  # type: ignore[operator]
        if running is not None:
            goes = goes & running
        elif is_ordinary(goes) and not goes.is_meta:
            if not goes.item():
                break
            inputs, state, steps = state, step(state), steps + 1
            continue
        known = tracing.values_of(goes)
        if known is None:
            raise ValueError(f"{_OP}: cond needs a value, which meta and fake tensors do not have")
        if not any(known[0]):
            break
        # A share and not a count, since the number of vmap levels that `goes` has may grow.
        share = sum(known[0]) / len(known[0])
        if share < 1:
            if running is None or results is None:
                results = state
                going, step = indexing_by_tensor(going), indexing_by_tensor(step)
            elif share < running_share:
                results = _select(running, state, results)
            running, running_share = goes, share
            state = _select(goes, state, _stand_ins(state, inputs, goes))
        # Members may yet repeat this step, so the body must not change `inputs`.
        inputs, state, steps = state, step(copies(state) if known[1] else state), steps + 1
    return state if running is None or results is None else _select(running, state, results)


def _stand_ins(state: State, inputs: State | None, goes: Tensor) -> State:
    if inputs is not None:
        return [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in inputs]
    return [
        ChosenMember.op(leaf.detach(), goes) if isinstance(leaf, Tensor) else leaf for leaf in state
    ]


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

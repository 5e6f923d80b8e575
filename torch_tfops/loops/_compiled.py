"""Loops in a traced graph, as calls of the operator in `_compiler/`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch.tracing import is_static
from torch_tfops.loops import _nest
from torch_tfops.loops._carry import Carry
from torch_tfops.loops._compiler import for_inductor, operator, stacks
from torch_tfops.loops._copies import copies, variables
from torch_tfops.loops._indexing import indexing_by_tensor
from torch_tfops.loops._nest import State
from torch_tfops.tensor_array._internal import CheckedIndices

# A scan's step goes from the state and a slice of each input to new state and tensors to stack.
# These have names because Dynamo cannot trace a subscript in an inner function's annotations.
Slices = list[Tensor]
Stepped = tuple[State, Any]
Step = Callable[[State, Slices], Stepped]


def run_while(
    op: str,
    going: Callable[[State], Tensor],
    step: Callable[[State], State],
    state: State,
    limit: int | Tensor | None,
) -> State:
    most_steps = None if isinstance(limit, Tensor) else limit
    is_fixed = most_steps is not None and is_static(most_steps)
    if is_fixed and most_steps == 0:
        return copies(state)
    going, step = indexing_by_tensor(going), indexing_by_tensor(step)
    carry = Carry(op, state, most_steps, step)

    # The condition is part of the carry, so that it is evaluated once a step, inside the body.
    def with_condition(counts: Any, tensors: Any, may_be_done: bool = True) -> Any:
        state = variables(carry.unpack(tensors, True))  # so that `+=` rebinds in `cond` too
        if counts and may_be_done:  # at the limit, `cond` might index out of range
            goes = operator.both(counts[0] < limit, lambda: going(state))
        else:
            goes = going(state).cpu() if counts else going(state)
        return goes, *counts, *carry.pack(state)

    counts = [] if limit is None else [torch.zeros((), dtype=torch.int64, device="cpu")]
    limit = limit.cpu() if isinstance(limit, Tensor) else limit

    def body(goes: Tensor, *tensors: Tensor) -> Any:
        new = carry.pack(step(carry.unpack(tensors[len(counts) :], True)))
        return with_condition([count + 1 for count in tensors[: len(counts)]], new)

    start = operator.in_dynamo(with_condition, counts, carry.pack(carry.first), not is_fixed)
    end = operator.trace(body, start, limit=most_steps)
    return carry.unpack(end[1 + len(counts) :], False)


def run_scan(op: str, step: Step, state: State, xs: Slices, reverse: bool) -> Stepped:
    """Returns the last state, and what the steps emit, stacked."""
    step = indexing_by_tensor(step)
    carry = Carry(
        op, state, xs[0].shape[0], lambda old: step(old, [x.new_zeros(x.shape[1:]) for x in xs])[0]
    )
    start = carry.pack(carry.first)

    def body(*tensors: Tensor) -> Any:
        new, emitted = step(carry.unpack(tensors, True), list(tensors[len(start) :]))
        rows = _nest.tensors(op, "fn's result", _nest.leaves(emitted))
        return carry.pack(new), _nest.rebuild(emitted, rows)

    end, stacked = operator.trace(body, start, xs, reverse)
    return carry.unpack(end, False), stacked


def _check_in_the_step(indices: Tensor, sizes: Tensor | None, capacity: int, *others: Any) -> Any:
    """Compares in the step's own code, and calls the op only to raise its error."""
    args: Any = indices, sizes, capacity, *others
    if not indices.is_cpu:
        return CheckedIndices.portable(*args)
    limit = capacity if sizes is None else sizes.clamp(max=capacity)
    is_wrong = ((indices < 0) | (indices >= limit)).any()
    return stacks.call_only_if(
        is_wrong, indices.long().contiguous(), CheckedIndices.overload, *args
    )


for_inductor.SUBSTITUTES[CheckedIndices.overload] = _check_in_the_step

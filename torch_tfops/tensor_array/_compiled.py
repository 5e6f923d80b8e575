"""Loops in a traced graph, on torch's `while_loop` and `scan`, and around their traps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.dtypes import put
from torch_tfops._torch import lazy, loops
from torch_tfops._torch.tracing import holds
from torch_tfops.tensor_array import _nest
from torch_tfops.tensor_array._carry import Carry, as_floats, dense_copy, from_floats
from torch_tfops.tensor_array._indexing import indexing_by_tensor
from torch_tfops.tensor_array._nest import State

Tensors = tuple[Tensor, ...]
# A scan's step goes from the state and a slice of each input to new state and tensors to stack.
# These have names because Dynamo cannot trace a subscript in an inner function's annotations.
Slices = list[Tensor]
Stepped = tuple[State, Any]
Step = Callable[[State, Slices], Stepped]

_ENTER = loops.define_loop_entry("loop_entry")  # exported programs name it, so it lasts

_HAZARDS = {
    "random": "draws random numbers. Draw them before the loop",
    "complex": "closes over a complex tensor that needs a gradient. Make it a loop variable",
    "nested": "runs inside map_fn, scan or a fold. Write the outer loop with while_loop too",
}


def run_while(
    op: str,
    going: Callable[[State], Tensor],
    step: Callable[[State], State],
    state: State,
    limit: int | Tensor | None,
) -> State:
    going, step = indexing_by_tensor(going), indexing_by_tensor(step)
    carry = Carry(op, state, None if isinstance(limit, Tensor) else limit, step)
    start = carry.pack(carry.first)
    is_learned = any(tensor.requires_grad for tensor in start)

    # The condition is part of the state, so that it is evaluated once a step, inside the body.
    def with_condition(count: Tensor, tensors: Any) -> Tensors:
        goes = going(carry.unpack(tensors, True))
        return goes.clone() if limit is None else goes & (count < limit), count, *tensors

    def body(goes: Tensor, count: Tensor, *tensors: Tensor) -> Tensors:
        result = with_condition(count + 1, carry.pack(step(carry.unpack(tensors, True))))
        if (hazard := loops.find_gradient_hazard(len(result), is_learned)) is not None:
            raise NotImplementedError(
                f"{op}: torch cannot differentiate a compiled loop that {_HAZARDS[hazard]}. "
                "If no gradient is needed, run under torch.no_grad()."
            )
        return result

    first = with_condition(torch.zeros((), dtype=torch.int64), start)
    if loops.may_differentiate() and any(tensor.is_floating_point() for tensor in start):
        return carry.unpack(_differentiable_while(body, first), False)
    return carry.unpack(_while(body, first), False)


def _while(body: Callable[..., Tensors], first: Tensors) -> Tensors:
    """Returns the last state, without its leading condition and count."""
    return torch.while_loop(lambda goes, *_: goes.clone(), loops.keeping_error_text(body), first)[
        2:
    ]


def _differentiable_while(body: Callable[..., Tensors], first: Tensors) -> list[Tensor]:
    """Torch's `while_loop` has two faults that give wrong gradients silently.

    It passes no gradient between steps through state that starts without one, so all float state
    is made to require one. And it differentiates one step even if none ran, so a branch goes
    around it. The branch also keeps that requirement in, and stores no steps until backward.
    """

    def loop(*tensors: Tensor) -> Tensors:
        marked = tuple(_ENTER(t, True) if t.is_floating_point() else t for t in tensors)
        return tuple(as_floats(tensor) for tensor in _while(body, marked))

    def skip(*tensors: Tensor) -> Tensors:
        return tuple(as_floats(tensor) for tensor in tensors[2:])

    end = torch.cond(first[0], loop, skip, first)
    return [from_floats(floats, like.dtype) for floats, like in zip(end, first[2:], strict=True)]


def run_scan(op: str, step: Step, state: State, xs: Slices) -> Stepped:
    """Returns the last state, and what the steps emit, stacked. `xs` must not be empty."""
    step = indexing_by_tensor(step)
    if loops.may_differentiate() and not loops.SCAN_DIFFERENTIATES:
        return _scan_by_while(op, step, state, xs)
    carry = Carry(op, state, xs[0].shape[0], lambda old: step(old, [x[0] for x in xs])[0])
    start = carry.pack(carry.first)

    def decode(floats: Any, is_inside: bool) -> State:
        pairs = zip(floats[1:], start, strict=True)
        return carry.unpack([from_floats(t, like.dtype) for t, like in pairs], is_inside)

    def body(floats: Any, elements: Any) -> Any:
        new, emitted = step(decode(floats, True), elements)
        rows = _nest.tensors(op, "fn's result", _nest.leaves(emitted))
        # A body can return only tensors, so their dtypes go out as part of the structure.
        names = [{str(row.dtype).removeprefix("torch."): ()} for row in rows]
        encoded = _nest.rebuild(emitted, [as_floats(row) for row in rows])
        # Torch's backward scan needs something to run over, which a linear fold does not save.
        filler = [] if rows else [floats[0].clone()]
        return [floats[0].clone(), *map(as_floats, carry.pack(new))], (encoded, names, filler)

    # Torch's scan needs some state, even for a map.
    spare = _ENTER(torch.zeros((), device=xs[0].device), False)
    first = [spare, *map(as_floats, start)]
    end, (stacked, names, _) = lazy.call_in_dynamo(_scan, body, first, [dense_copy(x) for x in xs])
    pairs = zip(_nest.leaves(stacked), names, strict=True)
    columns = [from_floats(column, getattr(torch, next(iter(name)))) for column, name in pairs]
    return decode(end, False), _nest.rebuild(stacked, columns)


def _scan(body: Callable[..., Any], first: list[Tensor], xs: Slices) -> Any:
    # Export traces this apart from its caller, and forgets there what it knew of the length.
    for x in xs:
        holds(x.shape[0] > 0)
    return lazy.scan(loops.keeping_error_text(body), first, xs)


def _scan_by_while(op: str, step: Step, state: State, xs: Slices) -> Stepped:
    """The same results from carried buffers, at a cost that is quadratic in the steps."""
    steps, count = xs[0].shape[0], len(state)
    sample = step(state, [x[0] for x in xs])[1]
    rows = _nest.tensors(op, "fn's result", _nest.leaves(sample))
    columns = [row.new_zeros((steps, *row.shape)) for row in rows]
    xs = [dense_copy(x) for x in xs]

    def advance(old: Any) -> State:
        index = old[0].unsqueeze(0)
        new, emitted = step(old[1 : 1 + count], [x.index_select(0, index)[0] for x in xs])
        pairs = zip(old[1 + count :], _nest.leaves(emitted), strict=True)
        return [old[0] + 1, *new, *[put(to, index, row.unsqueeze(0)) for to, row in pairs]]

    def going(old: Any) -> Tensor:
        return old[0] >= 0  # the limit ends the loop

    first = torch.zeros((), dtype=torch.int64, device=xs[0].device)
    end = run_while(op, going, advance, [first, *state, *columns], steps)
    return end[1 : 1 + count], _nest.rebuild(sample, end[1 + count :])

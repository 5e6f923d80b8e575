"""Turns the loop into torch's `while_loop` for Inductor, with state that changes in place."""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_tfops._torch import inductor, lazy
from torch_tfops._torch.loops import in_place, tape
from torch_tfops._torch.loops.call import NAME, Loop, empty, loop_at, operator
from torch_tfops._torch.rewriting import value
from torch_tfops._torch.tracing import pytree

aten = torch.ops.aten

IS_BODY = "tfops_is_loop_body"  # in the `meta` of a graph
# What a step computes in place of an op. Each takes the op's arguments.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {}

_BLOCK_BYTES = 1 << 20  # so that a tape's block stays in cache
_BLOCK_ROWS = 256


def install() -> None:
    if "torch._inductor.compile_fx" in sys.modules and _Pass not in lazy.post_grad_passes:
        lazy.post_grad_passes.append(_Pass)


class _Pass:
    @staticmethod
    def apply(graph: Graph) -> int:
        # An inner loop waits for the outer one, whose state it may then write to.
        if graph.owning_module.meta.get(IS_BODY):
            warnings.filterwarnings("ignore", f"Please add support for subgraph args .* {NAME}")
            return 0
        nodes = graph.find_nodes(op="call_function", target=operator())
        for node in nodes:
            inductor.donate_no_buffers()
            _lower(node)
        return len(nodes)


def _lower(node: Node) -> None:
    from torch.fx.experimental.symbolic_shapes import rebind_unbacked

    loop = loop_at(node)
    assert loop is not None
    given = [x for x in node.args[1:] if isinstance(x, Node)]
    symbols = inductor.nodes_of_symbols(node, [value(x) for x in given])
    used = {user.args[1] for user in node.users}
    results: list[Tensor] = []

    def lowered(*values: Any) -> list[Tensor]:
        found = dict(zip(given, values, strict=False))
        args = torch.fx.node.map_arg(node.args[1:], found.__getitem__)
        results[:] = _as_while(values[len(given) :], loop.body, *args, used=used)
        return results

    fake_mode = lazy.V.fake_mode
    fake_mode.allow_scalar_outputs = True  # which only fullgraph would set
    with fake_mode, torch.no_grad(), torch._C._DisableAutocast():
        match = lazy.CallFunctionVarArgs(operator()).match(node)
        match.replace_by_example(lowered, given + symbols, run_functional_passes=False)
    rebind_unbacked(fake_mode.shape_env, node, results)


def rarely(is_needed: Tensor, usual: Tensor, op: Any, *args: Any) -> Tensor:
    """`op(*args) if is_needed else usual`. A call into Python costs more than a small step."""
    leaves, structure = pytree.tree_flatten(args)
    places = [p for p, x in enumerate(leaves) if isinstance(x, (Tensor, torch.SymInt))]

    def call(_: Tensor, *operands: Any) -> tuple[Tensor]:
        given = dict(zip(places, operands, strict=True))
        return (op(*structure.unflatten([given.get(p, x) for p, x in enumerate(leaves)])),)

    operands = usual, *(leaves[place] for place in places)
    return torch.ops.higher_order.cond(is_needed, call, lambda x, *_: (x.clone(),), operands)[0]


def _put(base: Tensor, indices: Sequence[Any], rows: Tensor, accumulate: bool = False) -> Tensor:
    """Inductor adds atomically, one number at a time, which a single index does not need."""
    if accumulate and all(
        x is None or (x.shape in ((), (1,)) and x.dtype != torch.bool) for x in indices
    ):
        rows, accumulate = aten.index(base, indices) + rows, False
    return aten.index_put_(base, indices, rows, accumulate)


def _as_while(
    symbols: Sequence[Any], *args: Any, owned: Collection[int] = (), used: Any = None
) -> list[Tensor]:
    loop = Loop.parse(*args)

    def inner_loop(*args: Any, owned: Collection[int] = ()) -> list[Tensor]:
        return _as_while(symbols, *args, owned=owned)

    substitutes = {**SUBSTITUTES, operator(): inner_loop, aten.index_put_.default: _put}
    plan = in_place.plan(loop, substitutes)
    count, samples = len(loop.state), loop.sample_rows()
    kept = [place for place in range(len(samples)) if used is None or count + place in used]
    writer = _Stacks(loop, samples, kept)
    moving = [place for place in range(count) if place not in plan.unchanged]
    state = {
        place: x if place in owned else x.clone(memory_format=torch.contiguous_format)
        for place, x in enumerate(loop.state)
        if place in moving
    }
    fixed = {place: loop.state[place].contiguous() for place in plan.unchanged}
    limit = torch.full((), 0 if loop.steps is None else loop.steps, dtype=torch.int64, device="cpu")
    goes = loop.state[0].clone() if loop.steps is None else limit > 0
    start = {"goes": goes, "step": torch.zeros_like(limit), "state": state, **writer.start}
    outer = fixed, loop.sliced, loop.closed_over, limit, writer.shelf

    def step(old: dict[str, Any], *outer: Any) -> dict[str, Any]:
        fixed, sliced, closed_over, limit, shelf = outer
        index = (limit - 1 - old["step"] if loop.reverse else old["step"]).unsqueeze(0)
        slices = [
            aten._unsafe_index(x, [index.to(x.device)]).squeeze(0).contiguous() for x in sliced
        ]
        current = old["state"] | fixed
        results = plan.step(*map(current.get, range(count)), *slices, *closed_over)
        return {
            "goes": results[0] if loop.steps is None else old["step"] + 1 < limit,
            "step": old["step"] + 1,
            "state": {place: results[place] for place in moving},
            **writer.write(old, index, shelf, results[count:]),
        }

    changed = [state[place] for place in plan.changed] + list(writer.start["blocks"].values())
    end = _while(step, start, outer, symbols, changed)
    last = end["state"] | {p: x if p in owned else x.clone() for p, x in fixed.items()}
    return [*map(last.get, range(count)), *writer.finish(end)]


def _while(
    step: Callable[..., Any], start: Any, outer: Any, symbols: Sequence[Any], changed: list[Tensor]
) -> Any:
    """Torch's loop on nests. It ends on the first leaf. `step` writes to `changed` in place."""
    state, structure = pytree.tree_flatten(start)
    leaves, nest = pytree.tree_flatten(outer)
    places = [p for p, x in enumerate(leaves) if isinstance(x, (Tensor, torch.SymInt))]
    order = sorted(range(len(state)), key=lambda place: any(state[place] is x for x in changed))
    copied = len(state) - len(changed)

    def as_nest(tensors: Sequence[Tensor]) -> Any:
        return structure.unflatten([tensors[order.index(place)] for place in range(len(order))])

    def body(*args: Any) -> tuple[Tensor, ...]:
        for tensor in args[copied : len(state)]:
            tensor.copy_(tensor)  # the mark that `inductor.py` looks for
        given = dict(zip(places, args[len(state) :], strict=False))
        closed_over = nest.unflatten([given.get(p, x) for p, x in enumerate(leaves)])
        results = structure.flatten_up_to(step(as_nest(args), *closed_over))
        new = [results[place] for place in order]
        return *(x.clone(memory_format=torch.contiguous_format) for x in new[:copied]), *new[
            copied:
        ]

    first = tuple(state[place] for place in order)
    operands = *(leaves[place] for place in places), *symbols
    return as_nest(torch.ops.higher_order.while_loop(lambda goes, *_: goes, body, first, operands))


class _Stacks:
    """Collects the rows that the steps return, at the `kept` places.

    With a known number of steps, a block is the whole result. Otherwise full blocks go on a shelf,
    as each step's piece of a joined result does.
    """

    def __init__(self, loop: Loop, samples: Sequence[Tensor], kept: list[int]) -> None:
        self.samples, self.steps, self.plain = samples, loop.steps, len(samples) - loop.joined
        stacked = {place: samples[place] for place in kept if place < self.plain}
        self.grows = loop.steps is None and bool(stacked)
        self.rows = _rows_in_a_block(stacked.values()) if self.grows else loop.steps
        zero = functools.partial(torch.zeros, (), dtype=torch.int64, device="cpu")
        self.start: dict[str, Any] = {
            "blocks": {place: empty(x, (self.rows, *x.shape)) for place, x in stacked.items()},
            "ticket": [zero()] if self.grows else [],
            "pieces": {place: [zero(), zero()] for place in kept if place >= self.plain},
        }
        self.shelf = tape.OPEN(zero()) if self.grows or self.start["pieces"] else None

    def write(self, old: Any, index: Tensor, shelf: Tensor, rows: Sequence[Tensor]) -> Any:
        slot = index % self.rows if self.grows else index
        blocks = {
            place: lazy.put_unchecked(block, [slot.to(block.device)], rows[place].unsqueeze(0))
            for place, block in old["blocks"].items()
        }
        ticket = [
            rarely(slot[0] == self.rows - 1, x, tape.ADD, shelf, x, list(blocks.values()))
            for x in old["ticket"]
        ]
        pieces = {
            place: [tape.ADD(shelf, x, [rows[place]]), length + rows[place].shape[0]]
            for place, (x, length) in old["pieces"].items()
        }
        return {"blocks": blocks, "ticket": ticket, "pieces": pieces}

    def finish(self, end: Any) -> list[Tensor]:
        steps = _as_size(end["step"]) if self.steps is None and self.plain else self.steps
        found = dict(end["blocks"])
        for ticket in end["ticket"]:
            for column, (place, block) in enumerate(end["blocks"].items()):
                found[place] = tape.JOIN(self.shelf, ticket, block, column, steps)
        for place, sample in enumerate(self.samples):
            if place in end["pieces"]:
                ticket, length = end["pieces"][place]
                rest = empty(sample, (0, *sample.shape[1:]))
                found[place] = tape.JOIN(self.shelf, ticket, rest, 0, _as_size(length))
            elif place not in found:  # nothing uses it
                is_plain = place < self.plain
                shape = (steps, *sample.shape) if is_plain else (0, *sample.shape[1:])
                found[place] = empty(sample, shape)
        return [found[place] for place in range(len(self.samples))]


def _as_size(count: Tensor) -> Any:
    size = count.item()
    lazy.constrain_size(size)
    return size


def _rows_in_a_block(rows: Collection[Tensor]) -> int:
    def guess(size: Any) -> int:
        return (size.node.hint or 1) if isinstance(size, torch.SymInt) else size

    total = sum(math.prod(map(guess, row.shape)) * row.element_size() for row in rows)
    return max(2, min(_BLOCK_ROWS, _BLOCK_BYTES // max(total, 1)))

"""Traces one step together with its derivative, and chooses what goes on the tape.

The *joint graph* takes a step's inputs and its *tangents*, the gradients of its results. It returns
the results and the gradients of the inputs. An input is *active* if it needs a gradient. A node is
*early* if it belongs to the forward part, and *varying* if its value can differ between steps.
Backward needs some early, varying values: those are taped, unless they are cheap to recompute. A
taped value is *ragged* if its length differs between steps.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_tfops._torch.rewriting import is_call, value
from torch_tfops._torch.tracing import current_tracer
from torch_tfops.loops._compiler import call, graphs, tape
from torch_tfops.loops._compiler.call import Loop, ignoring_new_symbols, isolated_fake_mode

aten = torch.ops.aten

_READS = aten.index.Tensor, aten.index_select.default, aten.embedding.default


class Activity(NamedTuple):
    """Which of a step's arguments and results need gradients, and fakes of the results."""

    arguments: list[bool]
    results: list[bool]
    fakes: Sequence[Tensor]


def find_activity(loop: Loop) -> Activity:
    """Iterates to a fixed point, since a carry may come to need a gradient in a later step."""
    active = [isinstance(x, Tensor) and x.requires_grad for x in loop.operands]
    count = len(loop.state)
    with isolated_fake_mode(loop.operands), ignoring_new_symbols(), torch.enable_grad():
        while True:
            results = loop.body(*_as_leaves(loop.fake_inputs(), active))
            found = [result.requires_grad for result in results]
            state = list(map(operator.or_, active[:count], found))
            if state == active[:count]:
                return Activity(active, state + found[count:], results)
            active[:count] = state


def _as_leaves(values: Sequence[Any], active: Sequence[bool]) -> list[Any]:
    return [x.detach().requires_grad_() if a else x for x, a in zip(values, active, strict=True)]


class Joint:
    """A step's joint graph, in `module`. `forward` is the step, with the tape as further rows."""

    def __init__(self, loop: Loop) -> None:
        self.activity = find_activity(loop)
        self.carried, self.sliced = len(loop.state), len(loop.sliced)
        with isolated_fake_mode(loop.operands):
            self._trace(loop)
            self._choose_tapes(loop)
        self.backwards: dict[tuple[int, ...], Any] = {}  # by the results that have gradients

    def _trace(self, loop: Loop) -> None:
        active, flows, fakes = self.activity
        learned = [place for place, is_active in enumerate(active) if is_active]
        flowing = [place for place, is_active in enumerate(flows) if is_active]
        count = len(active)
        reached: list[int] = []
        early: set[Node] = set()

        def step_and_derivative(*args: Any) -> list[Tensor]:
            with torch.enable_grad():
                leaves = _as_leaves(args[:count], active)
                results = loop.body(*leaves)
            early.update(current_tracer().graph.nodes)
            seeded = zip((results[place] for place in flowing), args[count:], strict=True)
            pairs = [pair for pair in seeded if pair[0].requires_grad]
            grads: Any = [None] * len(learned)
            if pairs:
                ends, tangents = zip(*pairs, strict=True)
                with torch._C._DisableAutocast():
                    wanted = [leaves[place] for place in learned]
                    grads = torch.autograd.grad(ends, wanted, tangents, allow_unused=True)
            reached.extend(p for p, grad in zip(learned, grads, strict=True) if grad is not None)
            return [*results, *(grad for grad in grads if grad is not None)]

        tangents = [call.empty(fakes[place], fakes[place].shape) for place in flowing]
        self.module = graphs.trace(step_and_derivative, loop.fake_inputs() + tangents)
        graph = self.module.graph
        graphs.drop_copies(graph)
        inputs, outputs = graphs.inputs_of(graph), graphs.outputs_of(graph)
        self.inputs, self.results = inputs[:count], outputs[: len(fakes)]
        self.tangents = dict(zip(flowing, inputs[count:], strict=True))
        self.grads = dict(zip(reached, outputs[len(fakes) :], strict=True))
        self.early = {node for node in graph.nodes if node in early} - {*inputs[count:]}

    def _choose_tapes(self, loop: Loop) -> None:
        graph, state = self.module.graph, self.inputs[: self.carried]
        moving = [x for x, new in zip(state, self.results, strict=False) if new is not x]
        random = [node for node in graph.nodes if graphs.draws_random_numbers(node)]
        sliced = self.inputs[self.carried : self.carried + self.sliced]
        self.varying = graphs.descendants(graph, [*moving, *sliced, *random])

        needed = graphs.ancestors(
            self.grads.values(), lambda node: graphs.is_fixed_size(node) or self._is_taped(node)
        )
        kept = [node for node in graph.nodes if node in needed and self._is_taped(node)]
        redrawn = [node for node in random if node in needed and node not in kept]
        if any(user.target is torch.ops.higher_order.cond for x in redrawn for user in x.users):
            # Unlike the error below, this one does not let the loop run eagerly.
            raise RuntimeError(
                "torch.cond draws its random numbers again in backward, so a loop's gradient would "
                "be wrong. Draw them outside the branches."
            )
        if redrawn:
            raise NotImplementedError(
                "a compiled loop cannot keep for backward the random numbers that a derivative "
                "draws, nor any whose later dimensions depend on data"
            )
        # Step i's output carry is step i + 1's saved input, so it is not saved twice.
        self.previous = {
            new: place
            for place, (old, new) in enumerate(zip(state, self.results, strict=False))
            if old in kept and new in kept and new not in state and graphs.is_dense(new)
        }
        self.used_operands = {
            place
            for place, node in enumerate(self.inputs)
            if (node in needed and node not in kept) or not isinstance(value(node), Tensor)
        }
        self.ragged = [node for node in kept if graphs.symbols_of_one_step(graph, value(node))]
        self.taped = [x for x in kept if x not in self.previous and x not in self.ragged]
        if loop.steps is None and not self.taped:
            self.taped = [state[0]]  # backward takes the number of steps from its length

        graph, copies = graphs.copy_of(self.module)
        with graph.inserting_before(graph.output_node()):
            lengths = [graph.call_function(tape.length_of, (copies[x],)) for x in self.ragged]
        outputs = [copies[node] for node in self.results + self.taped]
        checks = [copies[x] for x in self.early if x.op == "call_function" and x.is_impure()]
        outputs += lengths + [copies[node] for node in self.ragged]
        self.forward = graphs.extract(graph, [copies[x] for x in self.inputs], outputs, checks)

    def _is_taped(self, node: Node) -> bool:
        """False for what backward recomputes: views, lookups in fixed tables, and invariants."""
        fake = node.meta.get("val")
        if node not in self.early or node not in self.varying or not isinstance(fake, Tensor):
            return False
        if node.op == "placeholder":
            return self.inputs.index(node) < self.carried
        if is_call(node, *_READS) and node.args[0] not in self.varying:
            return False
        return not (graphs.is_view(node) or graphs.symbols_of_one_step(node.graph, fake.shape[1:]))

    def is_slice(self, place: int) -> bool:
        return self.carried <= place < self.carried + self.sliced

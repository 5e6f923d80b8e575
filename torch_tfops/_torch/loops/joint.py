"""Splits one step and its derivative into the bodies of two loops, and a tape between them."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_tfops._torch.loops import call, graphs, sparse, tape
from torch_tfops._torch.loops.call import Loop, apart, forgetting_symbols
from torch_tfops._torch.rewriting import is_call, value
from torch_tfops._torch.tracing import is_known

aten = torch.ops.aten

_READS = aten.index.Tensor, aten.index_select.default, aten.embedding.default


class Activity(NamedTuple):
    """Which of a step's arguments and results need gradients, and fakes of the results."""

    arguments: list[bool]
    results: list[bool]
    fakes: Sequence[Tensor]


def find_activity(loop: Loop) -> Activity:
    """State that starts without a gradient may come to need one, after any number of steps."""
    active = [isinstance(x, Tensor) and x.requires_grad for x in loop.operands]
    count = len(loop.state)
    with apart(loop.operands), forgetting_symbols(), torch.enable_grad():
        while True:
            results = loop.body(*_as_leaves(loop.examples(), active))
            found = [result.requires_grad for result in results]
            state = list(map(operator.or_, active[:count], found))
            if state == active[:count]:
                return Activity(active, state + found[count:], results)
            active[:count] = state


def _as_leaves(values: Sequence[Any], active: Sequence[bool]) -> list[Any]:
    return [x.detach().requires_grad_() if a else x for x, a in zip(values, active, strict=True)]


class Backward(NamedTuple):
    """The backward loop's body, and where each of its operands comes from.

    Its state is the gradients of `carried`, the totals of `summed`, and the values of `previous`.
    It returns the gradients of `stacked` as rows. All four are places among the forward operands.
    """

    body: GraphModule
    carried: list[int]
    summed: list[int]
    previous: list[int]
    stacked: list[int]
    sliced: list[tuple[str, Any]]
    closed_over: list[tuple[str, Any]]


class Joint:
    """`forward` is the step, which also returns what backward needs of it, as further rows."""

    def __init__(self, loop: Loop) -> None:
        self.activity = find_activity(loop)
        self.carried, self.sliced = len(loop.state), len(loop.sliced)
        with apart(loop.operands):
            self._trace(loop)
            self._choose_tapes(loop)
        self._backwards: dict[frozenset[int], Backward] = {}

    def _trace(self, loop: Loop) -> None:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        active, flows, fakes = self.activity
        learned = [place for place, is_active in enumerate(active) if is_active]
        flowing = [place for place, is_active in enumerate(flows) if is_active]
        count, reached, early = len(active), [], set()

        def step_and_derivative(*args: Any) -> list[Tensor]:
            with torch.enable_grad():
                leaves = _as_leaves(args[:count], active)
                results = loop.body(*leaves)
            early.update(get_proxy_mode().tracer.graph.nodes)
            pairs = zip((results[place] for place in flowing), args[count:], strict=True)
            pairs = [pair for pair in pairs if pair[0].requires_grad]
            grads: Any = [None] * len(learned)
            if pairs:
                ends, tangents = zip(*pairs, strict=True)
                with torch._C._DisableAutocast():
                    wanted = [leaves[place] for place in learned]
                    grads = torch.autograd.grad(ends, wanted, tangents, allow_unused=True)
            reached.extend(p for p, grad in zip(learned, grads, strict=True) if grad is not None)
            return [*results, *(grad for grad in grads if grad is not None)]

        tangents = [call.empty(fakes[place], fakes[place].shape) for place in flowing]
        self.module = graphs.trace(step_and_derivative, loop.examples() + tangents)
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
        if any(node in needed and node not in kept for node in random):
            raise NotImplementedError(
                "a compiled loop cannot keep for backward the random numbers that a torch.cond or "
                "a derivative draws, nor any whose later dimensions depend on data"
            )
        # What a step makes of its state, the next step has put on its tape already.
        self.previous = {
            new: place
            for place, (old, new) in enumerate(zip(state, self.results, strict=False))
            if old in kept and new in kept and new not in state and _is_dense(new)
        }
        self.used_operands = {
            place
            for place, node in enumerate(self.inputs)
            if (node in needed and node not in kept) or not isinstance(value(node), Tensor)
        }
        self.ragged = [node for node in kept if graphs.symbols_of_one_step(graph, value(node))]
        self.taped = [x for x in kept if x not in self.previous and x not in self.ragged]
        if loop.steps is None and not self.taped:
            self.taped = [state[0]]  # whose length tells the steps

        graph, copies = graphs.copy_of(self.module)
        with graph.inserting_before(graph.output_node()):
            lengths = [graph.call_function(tape.length_of, (copies[x],)) for x in self.ragged]
        outputs = [copies[node] for node in self.results + self.taped]
        checks = [copies[x] for x in self.early if x.op == "call_function" and x.is_impure()]
        outputs += lengths + [copies[node] for node in self.ragged]
        self.forward = graphs.extract(graph, [copies[x] for x in self.inputs], outputs, checks)

    def _is_taped(self, node: Node) -> bool:
        """Backward computes the rest again: views, reads of rows, and what no step changes."""
        fake = node.meta.get("val")
        if node not in self.early or node not in self.varying or not isinstance(fake, Tensor):
            return False
        if node.op == "placeholder":
            return self.inputs.index(node) < self.carried
        if is_call(node, *_READS) and node.args[0] not in self.varying:
            return False
        return not (graphs.is_view(node) or graphs.symbols_of_one_step(node.graph, fake.shape[1:]))

    def backward(self, given: Collection[int]) -> Backward:
        """For gradients of the results at these places. Zeros for the rest could turn into NaN."""
        key = frozenset(given)
        if key not in self._backwards:
            self._backwards[key] = self._build_backward(*self._find_live(set(given)))
        return self._backwards[key]

    def _find_live(self, live: set[int]) -> tuple[list[int], set[Node]]:
        while True:
            nodes = graphs.descendants(self.module.graph, [self.tangents[p] for p in live])
            found = {p for p, grad in self.grads.items() if p < self.carried and grad in nodes}
            if found <= live:
                return sorted(live), nodes
            live |= found

    def _build_backward(self, live: list[int], flowing: set[Node]) -> Backward:
        graph, copies = graphs.copy_of(self.module)
        carried = [place for place in live if place < self.carried]
        reached = [place for place, grad in self.grads.items() if grad in flowing]
        stacked = [p for p in reached if self.carried <= p < self.carried + self.sliced]
        summed = [place for place in reached if place >= self.carried + self.sliced]

        def argument(fake: Tensor) -> Node:
            with graph.inserting_before(next(iter(graph.nodes))):
                node = graph.placeholder("extra")
            node.meta["val"] = fake
            return node

        def grad_of(place: int) -> Node:
            if place in reached:
                return copies[self.grads[place]]
            tangent = copies[self.tangents[place]]
            return sparse.call(graph, value(tangent), aten.zeros_like.default, tangent)

        with apart([value(x) for x in self.inputs]):
            fakes = [value(self.inputs[place]) for place in summed]
            totals = [argument(call.empty(fake, fake.shape)) for fake in fakes]
            end = graph.output_node()
            with graph.inserting_before(end):
                sums = [
                    sparse.call(graph, value(total), aten.add.Tensor, total, grad_of(place))
                    for total, place in zip(totals, summed, strict=True)
                ]
                earlier = [copies[self.inputs[place]] for place in self.previous.values()]
                end.args = ([*map(grad_of, carried), *sums, *earlier, *map(grad_of, stacked)],)
            idle = graphs.descendants(self.module.graph, self.tangents.values()) - flowing
            _cut_off(graph, {copies[node] for node in idle})
            sparse.add_rows_to_totals(graph)

            state = [copies[self.tangents[place]] for place in carried] + totals
            state += [copies[node] for node in self.previous]
            slices = {copies[x]: ("tape", place) for place, x in enumerate(self.taped)}
            closed: dict[Node, tuple[str, Any]] = {}
            for place, node in enumerate(self.inputs):
                is_slice = self.carried <= place < self.carried + self.sliced
                if is_slice or node not in self.varying:
                    (slices if is_slice else closed)[copies[node]] = "operand", place
            for place, node in self.tangents.items():
                if place not in live:
                    closed[copies[node]] = "zeros", value(node)
                elif place >= self.carried:
                    slices[copies[node]] = "gradient", place
            for node in self.taped:
                if not _is_dense(node):
                    stored = argument(call.empty(value(node), value(node).shape))
                    slices[stored] = slices.pop(copies[node])
                    _replace(copies[node], tape.restride, stored, _order(value(node)))
            for place, node in enumerate(self.ragged):
                whole, bounds = argument(value(node)), argument(torch.empty(2, dtype=torch.int64))
                closed[whole], slices[bounds] = ("ragged", place), ("bounds", place)
                _replace(copies[node], tape.PIECE, whole, bounds)

        outputs = graphs.outputs_of(graph)
        given = {*state, *slices, *closed}
        # A size that is no argument comes in as one, or its tensor would have to.
        sizes = {x for x in graph.nodes if x not in given and _is_size(x, self.module.graph)}
        needed = graphs.ancestors(outputs, lambda node: node in given or node in sizes)
        closed |= {x: ("size", value(x)) for x in graph.nodes if x in sizes}
        slices = {node: source for node, source in slices.items() if node in needed}
        closed = {
            node: source
            for node, source in closed.items()
            if node in needed or (source[0] == "operand" and isinstance(value(node), torch.SymInt))
        }
        body = graphs.extract(graph, [*state, *slices, *closed], outputs)
        sources = list(slices.values()), list(closed.values())
        return Backward(body, carried, summed, list(self.previous.values()), stacked, *sources)


def _is_size(node: Node, original: Graph) -> bool:
    number = node.meta.get("val")
    return isinstance(number, torch.SymInt) and not graphs.symbols_of_one_step(original, number)


def _is_dense(node: Node) -> bool:
    fake, step = value(node), 1
    for size, stride in zip(fake.shape[::-1], fake.stride()[::-1], strict=True):
        if not (is_known(size == 1) or is_known(stride == step)):
            return False
        step = step * size
    return True


def _order(fake: Tensor) -> list[int]:
    """The dimensions, from the outermost in memory."""
    hints = [
        size.node.hint or 0 if isinstance(size, torch.SymInt) else size for size in fake.stride()
    ]
    return sorted(range(fake.ndim), key=lambda dim: -hints[dim])


def _replace(node: Node, function: Any, *args: Any) -> None:
    with node.graph.inserting_after(node):
        node.replace_all_uses_with(sparse.call(node.graph, value(node), function, *args))


def _cut_off(graph: Graph, idle: set[Node]) -> None:
    """These are gradients of results that nothing used, so they are 0."""
    for node in list(graph.nodes):
        if node in idle or idle.isdisjoint(node.all_input_nodes) or graphs.is_fixed_size(node):
            continue
        if sparse.is_plain_sum(node):
            [kept] = [part for part in node.args if part not in idle]
            if graphs.are_equal(value(kept).stride(), value(node).stride()):
                node.replace_all_uses_with(kept)
                continue
        for part in node.all_input_nodes:
            if part in idle and isinstance(value(part), Tensor):
                with graph.inserting_before(node):
                    zeros = sparse.call(graph, value(part), aten.zeros_like.default, part)
                node.replace_input_with(part, zeros)

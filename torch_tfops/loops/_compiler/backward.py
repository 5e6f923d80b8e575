"""Builds the body of the backward loop from a step's joint graph, whose terms `joint.py` defines.

Each taped node becomes a slice of the tape. A result is *live* if a gradient reaches it, directly
or through later steps. The derivative of every other result is cut out of the graph.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_tfops._torch.rewriting import are_equal, args_of, is_call, value
from torch_tfops.loops._compiler import graphs, sparse, tape, unused
from torch_tfops.loops._compiler.call import empty, isolated_fake_mode, size_hint
from torch_tfops.loops._compiler.graphs import add_call
from torch_tfops.loops._compiler.joint import Joint

aten = torch.ops.aten

# The kind of an operand, and which one of that kind.
Source = tuple[str, Any]


class Backward(NamedTuple):
    """The backward loop's body, and where each of its operands comes from.

    The integers are places among the forward loop's operands. The backward carry is, in order:

    carried    the gradient of each live forward carry
    summed     the running total of each closed-over tensor's gradient
    previous   the forward carry that the later step was given, which is this step's result
    flagged    whether each tangent is live in this step, as `unused.py` explains

    It emits the gradient of each slice in `stacked`, and then the factors of `products`. Each of
    those is a weight whose gradient is one product, `left.T @ right`, over the rows of all steps.
    """

    body: GraphModule
    carried: list[int]
    summed: list[int]
    previous: list[int]
    flagged: list[int]
    stacked: list[int]
    products: dict[int, list[Source]]
    sliced: list[Source]
    closed_over: list[Source]


def build(joint: Joint, given: Collection[int]) -> Backward:
    """`given` are the results that have a gradient. Passing zeros for the rest could give NaN."""
    live = set(given)
    while True:
        flowing = graphs.descendants(joint.module.graph, [joint.tangents[p] for p in live])
        found = {p for p, grad in joint.grads.items() if p < joint.carried and grad in flowing}
        if found <= live:
            break
        live |= found
    with isolated_fake_mode([value(x) for x in joint.inputs]):
        return _Builder(joint, given, live, flowing).finish()


class _Builder:
    """Works on a copy of the joint graph."""

    def __init__(
        self, joint: Joint, given: Collection[int], live: set[int], flowing: set[Node]
    ) -> None:
        self.joint, (self.graph, self.copies) = joint, graphs.copy_of(joint.module)
        self.slices: dict[Node, Source] = {}
        self.closed_over: dict[Node, Source] = {}
        self.carried = sorted(place for place in live if place < joint.carried)
        self.reached = [place for place, grad in joint.grads.items() if grad in flowing]
        idle = graphs.descendants(joint.module.graph, joint.tangents.values()) - flowing
        self._cut_off({self.copies[node] for node in idle})
        self._mask_unused(given, live)
        self._find_operands(live)
        self._find_tapes()

    def finish(self) -> Backward:
        joint, graph, end = self.joint, self.graph, self.graph.output_node()
        grads = self._grads()
        stacked = [place for place in self.reached if joint.is_slice(place)]
        rows = [grads[place] for place in stacked]
        tangents = [self.copies[joint.tangents[place]] for place in self.carried]
        summed, totals, products = [], [], {}
        with graph.inserting_before(end):
            results = [
                grads[place] if place in self.reached else self._zeros_like(tangent)
                for place, tangent in zip(self.carried, tangents, strict=True)
            ]
            for place in (p for p in self.reached if p >= joint.carried + joint.sliced):
                if factors := self._factors(grads[place]):
                    rows += [x for x in factors if x not in self.slices and x not in rows]
                    products[place] = [
                        self.slices.get(x) or ("row", rows.index(x)) for x in factors
                    ]
                    continue
                fake = empty(value(grads[place]), value(grads[place]).shape)
                summed.append(place)
                totals.append(self._argument(fake))
                results.append(add_call(graph, fake, aten.add.Tensor, totals[-1], grads[place]))
        earlier = [self.copies[joint.inputs[place]] for place in joint.previous.values()]
        end.args = ([*results, *earlier, *self.earlier_flags, *rows],)
        sparse.add_rows_to_totals(graph, {self.copies[node] for node in joint.early})
        previous = map(self.copies.__getitem__, joint.previous)
        body = self._extract([*tangents, *totals, *previous, *self.flags.values()])
        state = self.carried, summed, list(joint.previous.values()), list(self.flags)
        places = *state, stacked, products
        return Backward(body, *places, list(self.slices.values()), list(self.closed_over.values()))

    def _grads(self) -> dict[int, Node]:
        outputs = graphs.outputs_of(self.graph)[len(self.joint.results) :]
        return dict(zip(self.joint.grads, outputs, strict=True))

    def _mask_unused(self, given: Collection[int], live: set[int]) -> None:
        tangents = {place: self.copies[self.joint.tangents[place]] for place in sorted(live)}
        grads = {place: self._grads().get(place) for place in self.carried}
        liveness = unused.Liveness(self.graph, tangents, grads)
        self.flags: dict[int, Node] = {}
        if unsafe := liveness.unsafe_nodes(given, self.joint.carried):
            self.flags = {p: self._argument(torch.empty((), dtype=torch.bool)) for p in tangents}
        self.earlier_flags = liveness.mask(unsafe, self.flags)

    def _cut_off(self, idle: set[Node]) -> None:
        """Replaces the `idle` nodes, which are gradients of results that nothing used, by zeros."""
        for node in list(self.graph.nodes):
            if node in idle or node.op == "output" or idle.isdisjoint(node.all_input_nodes):
                continue
            if sparse.is_simple_sum(node):
                [kept] = [part for part in node.all_input_nodes if part not in idle]
                if are_equal(value(kept).stride(), value(node).stride()):
                    node.replace_all_uses_with(kept)
                    continue
            for part in node.all_input_nodes:
                if part in idle and isinstance(value(part), Tensor):
                    with self.graph.inserting_before(node):
                        node.replace_input_with(part, self._zeros_like(part))

    def _find_operands(self, live: set[int]) -> None:
        joint, copies = self.joint, self.copies
        for place, node in enumerate(joint.inputs):
            if joint.is_slice(place):
                self.slices[copies[node]] = "operand", place
            elif node not in joint.varying:
                self.closed_over[copies[node]] = "operand", place
        for place, node in joint.tangents.items():
            if place not in live:
                self.closed_over[copies[node]] = "zeros", value(node)
            elif place >= joint.carried:
                self.slices[copies[node]] = "gradient", place

    def _find_tapes(self) -> None:
        for place, node in enumerate(self.joint.taped):
            row, fake = self.copies[node], value(node)
            if not graphs.is_dense(node):
                row = self._argument(empty(fake, fake.shape))
                order = sorted(range(fake.ndim), key=lambda dim: -size_hint(fake.stride(dim)))
                self._replace(node, tape.restride, row, order)
            self.slices[row] = "tape", place
        for place, node in enumerate(self.joint.ragged):
            whole = self._argument(value(node))
            bounds = self._argument(torch.empty(2, dtype=torch.int64))
            self.closed_over[whole], self.slices[bounds] = ("ragged", place), ("bounds", place)
            self._replace(node, tape.PIECE, whole, bounds)

    def _factors(self, grad: Node) -> list[Node] | None:
        """The two factors of `grad`, if it is a matrix product that is no smaller than they are.

        Stacking them, and multiplying once after the loop, is faster than a product in each step.
        """
        order, flag = 1, None
        while is_call(grad, aten.t.default, unused.MASK):
            if is_call(grad, unused.MASK):
                flag, grad = args_of(grad)[:2]
            else:
                grad, order = args_of(grad)[0], -order
        if not is_call(grad, aten.mm.default):
            return None
        left, right = args_of(grad)
        shapes = value(left).shape, value(right).shape
        if graphs.symbols_of_one_step(self.joint.module.graph, shapes):
            return None
        sizes = [math.prod(map(size_hint, shape)) for shape in (*shapes, value(grad).shape)]
        if sizes[0] + sizes[1] > sizes[2]:
            return None
        if is_call(left, aten.t.default):
            left = left.args[0]
        else:
            left = add_call(self.graph, value(left).t(), aten.t.default, left)
        return [x if flag is None else unused.masked(flag, x) for x in (left, right)[::order]]

    def _extract(self, state: list[Node]) -> GraphModule:
        """Returns the body, without the tensor operands that it does not read."""
        given, outputs = {*state, *self.slices, *self.closed_over}, graphs.outputs_of(self.graph)
        # A symbolic size is passed as a number, so that its tensor need not be saved.
        for old, node in self.copies.items():
            if node not in given and graphs.is_fixed_size(old):
                self.closed_over[node] = "size", value(node)
        needed = graphs.ancestors(outputs, lambda x: x in given or x in self.closed_over)
        self.slices = {node: source for node, source in self.slices.items() if node in needed}
        self.closed_over = {
            node: source
            for node, source in self.closed_over.items()
            if node in needed or (source[0] == "operand" and isinstance(value(node), torch.SymInt))
        }
        return graphs.extract(self.graph, [*state, *self.slices, *self.closed_over], outputs)

    def _argument(self, fake: Tensor) -> Node:
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.placeholder("extra")
        node.meta["val"] = fake
        return node

    def _zeros_like(self, node: Node) -> Node:
        return add_call(self.graph, value(node), aten.zeros_like.default, node)

    def _replace(self, old: Node, function: Any, *args: Any) -> None:
        node = self.copies[old]
        with self.graph.inserting_after(node):
            node.replace_all_uses_with(add_call(self.graph, value(node), function, *args))

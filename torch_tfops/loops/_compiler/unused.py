"""Keeps a value that nothing uses from putting NaN into a gradient.

Eagerly, such a value gets no gradient, and its derivative never runs. The backward loop runs one
body for every step, so there it gets zeros, and zero times an infinite slope is NaN. A *tangent* is
the gradient that flows into a result of a step; it is *live* in a step if eager code would have it.
Where some step may lack a tangent, the loop carries a flag for each, and masks what comes from it.
A result of the loop whose gradient is all zeros counts as unused, since compilers pass zeros too.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_tfops._torch.rewriting import is_call, value
from torch_tfops.loops._compiler import graphs, in_place
from torch_tfops.loops._compiler.graphs import add_call

aten = torch.ops.aten

# These give zeros for tangents of zeros, whatever the forward pass computed.
_KEEP_ZEROS = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.neg.default, aten.clone.default, aten.cat.default),
    *(aten.sum.default, aten.sum.dim_IntList, aten._to_copy.default, aten.where.self),
    *(aten.index.Tensor, aten.index_select.default, *in_place.PUTS, aten.zeros_like.default),
    *(aten.slice_backward.default, aten.select_backward.default),
)

Places = frozenset[int]


class Liveness:
    """`tangents` and the carry's `grads` are nodes of a step's joint graph, by their places."""

    def __init__(
        self, graph: Graph, tangents: Mapping[int, Node], grads: Mapping[int, Any]
    ) -> None:
        self.graph = graph
        self.sources = {node: frozenset([place]) for place, node in tangents.items()}
        for node in graph.nodes:
            found = [self.sources[x] for x in node.all_input_nodes if x in self.sources]
            if found and not graphs.is_fixed_size(node):
                self.sources[node] = frozenset().union(*found)
        self.feeds = {p: self.sources.get(grad, frozenset()) for p, grad in grads.items()}

    def unsafe_nodes(self, given: Collection[int], carried: int) -> list[Node]:
        """The nodes that could be NaN in a step without their tangent, and then spoil a total."""
        possible: set[Places] = set()
        for place in given:
            live, rows = frozenset([place]), {place} if place >= carried else set()
            while live not in possible:
                possible.add(live)
                live = frozenset(rows | {p for p, feeds in self.feeds.items() if feeds & live})
        waiting = [
            node
            for node, sources in self.sources.items()
            if any(map(sources.isdisjoint, possible))
            and any(x.op == "output" or self.sources.get(x, sources) != sources for x in node.users)
        ]
        earlier = graphs.ancestors(waiting, lambda x: x not in self.sources or not _keeps_zeros(x))
        return [x for x in self.sources if x in earlier and not _keeps_zeros(x) and _is_float(x)]

    def mask(self, nodes: list[Node], flags: Mapping[int, Node]) -> list[Node]:
        """Returns the flags of the step before, in the order of `flags`."""
        for node in nodes:
            users = list(node.users)
            with self.graph.inserting_before(node.next):
                new = masked(self._any(flags, self.sources[node]), node)
            for user in users:
                user.replace_input_with(node, new)
        with self.graph.inserting_before(self.graph.output_node()):
            return [self._any(flags, self.feeds.get(p, frozenset([p]))) for p in flags]

    def _any(self, flags: Mapping[int, Node], places: Places) -> Node:
        some = next(iter(flags.values()))
        join = functools.partial(add_call, self.graph, value(some), aten.logical_or.default)
        if not places:
            return add_call(self.graph, value(some), aten.zeros_like.default, some)
        return functools.reduce(join, [flags[place] for place in sorted(places)])


def masked(flag: Node, node: Node) -> Node:
    return add_call(node.graph, value(node), MASK, flag, node, 0)


MASK: Any = aten.where.ScalarOther


def _keeps_zeros(node: Node) -> bool:
    return node.op == "placeholder" or graphs.is_view(node) or is_call(node, *_KEEP_ZEROS)


def _is_float(node: Node) -> bool:
    fake = node.meta.get("val")
    return isinstance(fake, Tensor) and (fake.is_floating_point() or fake.is_complex())

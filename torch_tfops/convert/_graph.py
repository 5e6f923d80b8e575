"""TensorFlow's graph as we hold it: calls inlined, and bodies that close over outer values."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int | None, ...]


class Type(NamedTuple):
    dtype: Any = None  # torch's, or else TensorFlow's name for it, such as "string"
    shape: Shape | None = None


@dataclass(eq=False, repr=False)
class Node:
    """An op of TensorFlow's, or one of ours, whose name starts with an underscore.

    | op | inputs | regions |
    |---|---|---|
    | `_If` | the predicate | the branch for false, and that for true |
    | `_Case` | the index | the branches |
    | `_While` | the first state | one, from the state to the condition and the next state |
    | `_Scan` | the steps, state and sequences | one, from state and slices to state and slices |
    """

    name: str
    op: str
    inputs: list["Output"] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    types: list[Type] = field(default_factory=list)
    regions: list["Region"] = field(default_factory=list)
    is_effect: bool = False  # so it runs even if nothing uses its outputs
    controls: list["Node"] = field(default_factory=list)  # needed only until nodes are in order

    def __getitem__(self, port: int) -> "Output":
        return Output(self, port)

    @property
    def outputs(self) -> list["Output"]:
        return [Output(self, port) for port in range(len(self.types))]


class Output(NamedTuple):
    node: Node
    port: int

    @property
    def type(self) -> Type:
        return self.node.types[self.port]

    @property
    def constant(self) -> Tensor | None:
        value = self.node.attrs["value"] if self.node.op == "Const" else None
        return value if isinstance(value, Tensor) else None

    def equals(self, number: float) -> bool:
        value = self.constant
        return value is not None and value.ndim == 0 and value.item() == number


@dataclass(eq=False, repr=False)
class Region:
    params: list[Node]
    nodes: list[Node]  # in an order in which they can run
    results: list[Output]

    def add(self, name: str, op: str, inputs: Sequence[Output], type: Type, **attrs: Any) -> Output:
        self.nodes.append(Node(name, op, list(inputs), attrs, [type]))
        return self.nodes[-1][0]

    def add_integers(self, name: str, value: Any, dtype: torch.dtype = torch.int32) -> Output:
        tensor = torch.tensor(value, dtype=dtype)
        return self.add(name, "Const", [], Type(dtype, tuple(tensor.shape)), value=tensor)


class Variable(NamedTuple):
    name: str
    value: Tensor
    is_trainable: bool


# Given a node, and the region so far, a rule returns what replaces its outputs, or None to keep it.
Rule = Callable[[Node, Region], Sequence[Output] | None]


def rewrite(region: Region, rule: Rule, replaced: dict[Output, Output] | None = None) -> None:
    """Applies `rule` to each node, inner ones first."""
    replaced = {} if replaced is None else replaced
    nodes, region.nodes = region.nodes, []
    for node in nodes:
        node.inputs = [replaced.get(x, x) for x in node.inputs]
        for inner in node.regions:
            rewrite(inner, rule, replaced)
        if (outputs := rule(node, region)) is None:
            region.nodes.append(node)
        else:
            replaced.update((node[port], output) for port, output in enumerate(outputs))
    region.results = [replaced.get(x, x) for x in region.results]


def substitute(region: Region, replaced: dict[Output, Output]) -> None:
    rewrite(region, lambda node, region: None, replaced)


def walk(region: Region) -> Iterator[Node]:
    for node in region.nodes:
        for inner in node.regions:
            yield from walk(inner)
        yield node


def loop_outputs(root: Region) -> dict[Node, Output]:
    """For each parameter of a loop's body, the loop's output that holds its last value."""
    return {
        param: node[port]
        for node in walk(root)
        if node.op == "_While"
        for port, param in enumerate(node.regions[0].params)
    }


def has_effects(node: Node) -> bool:
    return node.is_effect or any(x.is_effect for inner in node.regions for x in walk(inner))


def captures(region: Region) -> list[Output]:
    """The outer values that a region uses."""
    own = {*region.params, *region.nodes}
    used = [x for node in region.nodes for x in operands(node)] + region.results
    return [x for x in dict.fromkeys(used) if x.node not in own]


def operands(node: Node) -> list[Output]:
    return node.inputs + [x for inner in node.regions for x in captures(inner)]


def ancestors(roots: Iterable[Node], within: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """The roots and all that they use, as far as `within` holds."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found and within(node):
            found.add(node)
            pending += [x.node for x in operands(node)]
    return found


def users(region: Region) -> dict[Output, list[Node | None]]:
    """None stands for a region's result."""
    found: dict[Output, list[Node | None]] = {}
    regions = [region]
    for node in walk(region):
        regions += node.regions
        for x in node.inputs:
            found.setdefault(x, []).append(node)
    for x in (x for inner in regions for x in inner.results):
        found.setdefault(x, []).append(None)
    return found


def in_order(roots: Iterable[Node], needs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Each node after those that it needs. Graphs are too deep for recursion."""
    is_done: dict[Node, bool] = {}
    ordered = []
    pending = [(node, False) for node in reversed(list(roots))]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            is_done[node] = True
            ordered.append(node)
        elif node not in is_done:
            is_done[node] = False
            pending += [(node, True), *((x, False) for x in reversed(list(needs(node))))]
        elif not is_done[node]:
            raise ValueError(f"convert: the graph has a cycle through the node {node.name!r}")
    return ordered


def split_tensor_name(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.*):(\d+)", name, re.DOTALL)
    return (match[1], int(match[2])) if match else (name, 0)


class Names:
    """Hands out names, with a number after any that is taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.counts = dict.fromkeys(taken, 0)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self.counts:
            self.counts[wanted] += 1
            name = f"{wanted}_{self.counts[wanted]}"
        self.counts[name] = 0
        return name

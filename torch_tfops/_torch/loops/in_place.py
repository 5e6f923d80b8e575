"""Lets a step write to its state in place, so that a write costs the same at any size."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from torch_tfops._torch.loops import graphs
from torch_tfops._torch.loops.call import Loop, loop_at
from torch_tfops._torch.rewriting import is_call

aten = torch.ops.aten

PUTS = aten.index_put.default, aten._unsafe_index_put.default


class Plan(NamedTuple):
    """A body that returns the very state that it was given at these places."""

    step: GraphModule
    changed: list[int]
    unchanged: list[int]


def plan(loop: Loop, substitutes: Mapping[Any, Callable[..., Any]]) -> Plan:
    """`substitutes` replace ops. That of the loop is told by `owned` what it may overwrite."""
    graph, _ = graphs.copy_of(loop.body)
    graphs.drop_copies(graph)
    changed, unchanged = [], []
    for place, start in enumerate(graphs.inputs_of(graph)[: len(loop.state)]):
        writes = writes_between(start, graphs.outputs_of(graph)[place])
        if writes == []:
            unchanged.append(place)
        elif (
            writes
            and _is_returned_once(graph, place)
            and all(_follow_readers(graph, *write) for write in writes)
        ):
            changed.append(place)
            for node, base in writes:
                _overwrite(node, base)
    for node in graph.nodes:
        if node.op == "call_function":
            node.target = substitutes.get(node.target, node.target)
    return Plan(GraphModule(loop.body, graph), changed, unchanged)


def writes_between(start: Node, end: Node) -> list[tuple[Node, Node]] | None:
    """Each write on the way, and what it writes to. None if `end` is made in another way."""
    writes: list[tuple[Node, Node]] = []
    while end is not start:
        if is_call(end, *PUTS, aten.index_put_.default):
            node, end = end, end.args[0]
        elif (base := first_value(end)) is not None and _only_writes(end):
            node, end = end.args[0], base
        else:
            return None
        writes.insert(0, (node, end))
    return writes


def first_value(result: Node) -> Node | None:
    """Where this state started, if it is the result of a loop."""
    loop = loop_at(result.args[0]) if result.target is operator.getitem else None
    return loop.state[result.args[1]] if loop and result.args[1] < len(loop.state) else None


def _only_writes(result: Node) -> bool:
    loop = loop_at(result.args[0])
    assert loop is not None
    inner = graphs.remembered(loop, "places", lambda: plan(loop, {})[1:])
    return result.args[1] in inner[0] + inner[1]


def _aliases(node: Node) -> set[Node]:
    return {node}.union(*(_aliases(user) for user in node.users if graphs.is_view(user)))


def _mentions(node: Node, aliases: set[Node]) -> int:
    found: list[Node] = []
    torch.fx.node.map_arg((node.args, node.kwargs), found.append)
    return sum(argument in aliases for argument in found)


def _is_returned_once(graph: Graph, place: int) -> bool:
    return _mentions(graph.output_node(), _aliases(graphs.outputs_of(graph)[place])) == 1


def _follow_readers(graph: Graph, write: Node, base: Node) -> bool:
    """Moves a write after all that reads the old value, unless one of those needs the new."""
    aliases = _aliases(base)
    readers = {user for alias in aliases for user in alias.users} - {write}
    if _mentions(write, aliases) > 1 or graph.output_node() in readers:
        return False
    nodes = list(graph.nodes)
    later = nodes[nodes.index(write) : max(map(nodes.index, readers), default=0) + 1]
    moved = [write]
    for node in later[1:]:
        if any(argument in moved for argument in node.all_input_nodes):
            moved.append(node)
    if not readers.isdisjoint(moved):
        return False
    for node in reversed(moved) if later else ():
        later[-1].append(node)
    return True


def _overwrite(write: Node, base: Node) -> None:
    if (loop := loop_at(write)) is not None:
        write.update_kwarg("owned", (*write.kwargs.get("owned", ()), loop.state.index(base)))
    else:
        write.target = aten.index_put_.default

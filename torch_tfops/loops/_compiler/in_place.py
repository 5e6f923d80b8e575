"""Lets a step write to its carry in place, so that a write costs the same at any array size.

A functional body updates an array by `index_put`, which copies it. Such a *write* may overwrite its
*base*, the old array, if the base is a carry that becomes the same carry by writes alone, and
nothing reads the base afterwards. Where a read comes later, the write is moved past it if possible.
An inner loop that only writes to a carry counts as one write. It then *owns* that carry: it
overwrites the tensor that it is given, without copying it first.
"""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from torch_tfops._torch.rewriting import args_of, is_call
from torch_tfops.loops._compiler import graphs
from torch_tfops.loops._compiler.call import Loop, loop_at

aten = torch.ops.aten

PUTS = aten.index_put.default, aten._unsafe_index_put.default


class Plan(NamedTuple):
    """A body, and the carries that it overwrites or hands on untouched, by their places."""

    step: GraphModule
    changed: list[int]
    unchanged: list[int]


def plan(loop: Loop, substitutes: Mapping[Any, Callable[..., Any]]) -> Plan:
    """`substitutes` map ops to functions. An inner loop's must take the keyword `owned`."""
    graph, _ = graphs.copy_of(loop.body)
    graphs.drop_copies(graph)
    starts, ends = graphs.inputs_of(graph)[: len(loop.state)], graphs.outputs_of(graph)
    ways = dict(enumerate(map(writes_between, starts, ends)))
    unchanged = [place for place, writes in ways.items() if writes == []]
    found = {p: writes for p, writes in ways.items() if writes and _is_returned_once(graph, p)}
    for write, base in itertools.chain(*found.values()):
        _move_after_readers(write, base)
    # Checked after all the moves, since one can undo another.
    changed = [p for p, writes in found.items() if all(_is_last_use(*write) for write in writes)]
    for write, base in itertools.chain(*map(found.__getitem__, changed)):
        _overwrite(write, base)
    for node in graph.nodes:
        if node.op == "call_function":
            node.target = substitutes.get(node.target, node.target)
    return Plan(GraphModule(loop.body, graph), changed, unchanged)


def writes_between(start: Node, end: Node) -> list[tuple[Node, Node]] | None:
    """The writes that turn `start` into `end`, each with its base. None if other ops take part."""
    writes: list[tuple[Node, Node]] = []
    while end is not start:
        if is_call(end, *PUTS, aten.index_put_.default):
            node, end = end, args_of(end)[0]
        elif (base := first_value(end)) is not None and _only_writes(end):
            node, end = args_of(end)[0], base
        else:
            return None
        writes.insert(0, (node, end))
    return writes


def first_value(result: Node) -> Node | None:
    """The initial value of `result`, if that is the final carry of an inner loop."""
    if result.target is not operator.getitem:
        return None
    source, place = args_of(result)
    loop = loop_at(source)
    return loop.state[place] if loop and place < len(loop.state) else None


def _only_writes(result: Node) -> bool:
    loop = loop_at(args_of(result)[0])
    assert loop is not None
    inner = graphs.cached(loop, "places", lambda: plan(loop, {})[1:])
    return result.args[1] in inner[0] + inner[1]


def _aliases(node: Node) -> set[Node]:
    return {node}.union(*(_aliases(user) for user in node.users if graphs.is_view(user)))


def _mentions(node: Node, aliases: set[Node]) -> int:
    found: list[Node] = []
    torch.fx.node.map_arg((node.args, node.kwargs), found.append)
    return sum(argument in aliases for argument in found)


def _is_returned_once(graph: Graph, place: int) -> bool:
    return _mentions(graph.output_node(), _aliases(graphs.outputs_of(graph)[place])) == 1


def _readers(write: Node, base: Node) -> set[Node]:
    return {user for alias in _aliases(base) for user in alias.users} - {write}


def _is_last_use(write: Node, base: Node) -> bool:
    return _mentions(write, _aliases(base)) == 1 and all(x < write for x in _readers(write, base))


def _move_after_readers(write: Node, base: Node) -> None:
    """Moves the write and its dependents past the last read of `base`, if that is safe."""
    readers, nodes = _readers(write, base), list(write.graph.nodes)
    span = nodes[nodes.index(write) : max(map(nodes.index, readers), default=0) + 1]
    moved, read = [write], set(map(graphs.base_of, write.all_input_nodes))
    for node in span[1:]:
        changed = graphs.changed_by(node)
        if any(argument in moved for argument in node.all_input_nodes):
            if node in readers or (changed and node.target is not aten.index_put_.default):
                return
            moved.append(node)
            read.update(map(graphs.base_of, node.all_input_nodes))
        elif node.op == "output" or not read.isdisjoint(map(graphs.base_of, changed)):
            return
    for node in reversed(moved) if span else ():
        span[-1].append(node)


def _overwrite(write: Node, base: Node) -> None:
    if (loop := loop_at(write)) is not None:
        owned: Any = write.kwargs.get("owned", ())
        write.update_kwarg("owned", (*owned, loop.state.index(base)))
    else:
        write.target = aten.index_put_.default

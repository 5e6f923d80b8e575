"""Checks and groups a graph's edges once, for all the fused calls that walk them."""

import collections
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from torch_tfops._torch.autograd import schema_of
from torch_tfops._torch.rewriting import finishes, is_call, value
from torch_tfops.segment._edges._primitives import GatherReduce
from torch_tfops.segment._fusion import _ops
from torch_tfops.segment._ids._primitives import CheckedIndices, Group

_SORTING = GatherReduce.overload, _ops.SUM_OF_PAIRS, _ops.MASKED_SUM, _ops.EXTREMUM


@finishes
def _share(graph: Graph, added: list[Node]) -> None:
    firsts, calls = _first_equals(graph), collections.defaultdict(list)
    for node in added:
        if is_call(node, CheckedIndices.overload) and firsts[node] is not node:
            node.replace_all_uses_with(firsts[node])
            graph.erase_node(node)
        elif is_call(node, *_SORTING) and (named := _arguments(node))["indices"] is not None:
            calls[firsts[named["ids"]], str(value(named["num_segments"]))].append(node)
    for nodes in calls.values():
        if len(nodes) > 1:  # a single call sorts faster by itself
            _group_for(graph, nodes)


def _group_for(graph: Graph, nodes: list[Node]) -> None:
    named = _arguments(nodes[0])
    with graph.inserting_before(nodes[0]):
        group = _add(graph, Group.overload, named["ids"], named["num_segments"], named["op"])
        order, ends = (_add(graph, operator.getitem, group, each) for each in range(2))
    for node in nodes:
        node.args = tuple((_arguments(node) | {"order": order, "ends": ends}).values())


def _arguments(node: Any) -> dict[str, Any]:
    names = (argument.name for argument in schema_of(node.target).arguments)
    return dict(zip(names, node.args, strict=True))


def _add(graph: Graph, target: Any, *args: Any) -> Node:
    node = graph.call_function(target, args)
    node.meta["val"] = target(*map(value, args))
    return node


def _first_equals(graph: Graph) -> dict[Node, Node]:
    """For each size or tensor of positions, the first node that is computed in the same way.

    Every layer takes `edge_index[1]` anew, and torch merges those only later, if at all.
    """
    firsts: dict[Node, Node] = {}
    seen: dict[Any, Node] = {}
    for node in graph.nodes:
        found, key = node.meta.get("val"), node
        if isinstance(found, torch.SymInt):
            key = str(found)
        elif isinstance(found, Tensor) and not found.is_floating_point() and _is_pure(node):
            arguments = map_arg((node.args, node.kwargs), firsts.__getitem__)
            key = node.target, repr(arguments), str(found.shape)
        firsts[node] = seen.setdefault(key, node)
    return firsts


def _is_pure(node: Any) -> bool:
    if getattr(node.target, "namespace", "") not in ("aten", "prims", "tfops") or node.is_impure():
        return False
    return torch.Tag.nondeterministic_seeded not in node.target.tags

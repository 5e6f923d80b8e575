"""Keeps backward from reading the new value of an input that a compiled graph changes in place.

Torch's partitioner decides which tensors forward saves and which backward computes again. It may
save an input, or a view of one, even though the graph goes on to overwrite it. The gradients are
then silently wrong, or backward raises. In graphs that hold our ops, it gets a copy instead.
"""

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from torch_tfops._torch.tracing import pytree


def is_changed_input(node: Any) -> bool:
    """Or a view of one."""
    while _is_view(node):
        node = node.args[0]
    if node.op != "placeholder":
        return False
    # A change is either made in the graph, or returned for the caller to make.
    returned = pytree.tree_leaves(node.graph.output_node().meta.get("desc", []))
    changed = [result.mutated_input for result in returned if hasattr(result, "mutated_input")]
    writers = (user for user in node.users if user.target is torch.ops.aten.copy_.default)
    return node.meta.get("desc") in changed or any(user.args[0] is node for user in writers)


def is_joint(graph: Graph) -> bool:
    """Whether it holds a backward pass too."""
    return any("tangents" in str(node.target) for node in graph.find_nodes(op="placeholder"))


def prepare(graph: Graph, why_unsafe: str) -> None:
    """Has backward keep the rows that it looked up, and not a copy of their whole table."""
    from torch.utils.checkpoint import CheckpointPolicy

    waiting = list(filter(is_changed_input, graph.find_nodes(op="placeholder")))
    if why_unsafe and waiting and is_joint(graph):
        raise NotImplementedError(why_unsafe)
    while waiting:
        for user in waiting.pop().users:
            if _is_view(user):
                waiting.append(user)
            elif isinstance(user.meta.get("val"), torch.Tensor) and not user.is_impure():
                user.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def save_copies(forward: GraphModule, results: int) -> None:
    """The outputs after the first `results` are what backward gets."""
    graph, end = forward.graph, forward.graph.output_node()
    start = next(node for node in graph.nodes if node.op != "placeholder")

    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(target, args, kwargs)
        fakes: Any = map_arg((args, kwargs), lambda x: x.meta["val"])
        node.meta["val"] = target(*fakes[0], **fakes[1])
        return node

    @functools.cache
    def old_value(node: Any) -> Node:
        if node.op == "placeholder":
            with graph.inserting_before(start):
                return add(torch.ops.aten.clone.default, node)
        source = old_value(node.args[0])
        with graph.inserting_before(end):
            return add(node.target, source, *node.args[1:], **node.kwargs)

    outputs: Any = end.args[0]
    saved = [old_value(x) if is_changed_input(x) else x for x in outputs[results:]]
    end.args = ((*outputs[:results], *saved),)
    forward.recompile()


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is operator.getitem

"""Takes the views of closed-over tensors once, before the loop.

Inside it, the gradient of `xs.T[i]` or `xs[0]` would cost as much as all of `xs` in every step.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_tfops.loops._compiler import graphs
from torch_tfops.loops._compiler.call import Loop
from torch_tfops.loops._compiler.effects import effects_of_loop

# Methods, functions and ops, by name. They are safe to run even if the loop takes no step.
_VIEWS = {
    *("T", "mT", "t", "numpy_T", "transpose", "swapaxes", "permute", "movedim"),
    *("select", "slice", "narrow", "squeeze", "unsqueeze", "getitem", "alias"),
    *("view", "reshape", "flatten", "unflatten"),
}


def with_views_outside(loop: Loop) -> Loop:
    if not isinstance(loop.body, GraphModule):
        return loop
    body, views = graphs.cached(loop, "views", lambda: _split(loop))
    if body is None:
        return loop
    return loop._replace(body=body, closed_over=[*loop.closed_over, *views(*loop.closed_over)])


def _split(loop: Loop) -> Any:
    graph, copies = graphs.copy_of(loop.body)
    originals = {copy: node for node, copy in copies.items()}
    inputs = graphs.inputs_of(graph)
    outer, moved = Graph(), {}
    for node in inputs[len(loop.state) + len(loop.sliced) :]:
        moved[node] = outer.node_copy(node)
    tensors = {
        x for x, given in zip(inputs, loop.operands, strict=True) if isinstance(given, Tensor)
    }
    views = []
    effects = functools.cache(lambda: effects_of_loop(loop))
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            break
        if _is_view(node, tensors) and all(x in moved for x in node.all_input_nodes):
            # A reshape may give a copy, which the body is free to change.
            if effects().memory[originals[node]] in effects().written:
                continue
            moved[node] = outer.node_copy(node, moved.__getitem__)
            tensors.add(node)
            views.append(node)
    if not views:
        return None, None
    used = [node for node in views if any(user not in moved for user in node.users)]
    outer.output([moved[node] for node in used])
    for node in reversed(views):
        if node in used:
            with graph.inserting_after(inputs[-1]):
                node.replace_all_uses_with(graph.placeholder(f"{node.name}_view"))
        graph.erase_node(node)
    return GraphModule(loop.body, graph), GraphModule(torch.nn.Module(), outer)


def _is_view(node: Node, tensors: set[Node]) -> bool:
    """Whether the node is a view of one of `tensors`, and takes no other tensor as an index."""
    if node.op not in ("call_function", "call_method") or not node.args:
        return False
    name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
    if node.target is operator.getitem and not isinstance(node.args[1], (int, slice, tuple)):
        return False
    is_alone = [x for x in node.all_input_nodes if x in tensors] == [node.args[0]]
    return is_alone and str(name).partition(".")[0] in _VIEWS

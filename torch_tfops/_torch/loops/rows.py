"""Makes `h[i]` act as the view that it is eagerly. In a traced body it is a copy.

Otherwise `h[i][0] = 1` would be lost, and a row would miss a later change of `h`.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_tfops._torch import lazy
from torch_tfops._torch.tracing import changes_in_place

aten = torch.ops.aten

READ = aten.index.Tensor  # Dynamo records the user's own indexing as `getitem`


def keep_in_step(graph: Graph) -> None:
    """After each change in Dynamo's graph of a body, copies it to the rows and their tensors."""
    nodes, reads = list(graph.nodes), {}
    last_use = {_memory(x): p for p, node in enumerate(nodes) for x in node.all_input_nodes}
    outer = {_memory(node) for node in nodes if node.op == "placeholder"}
    for place, node in enumerate(nodes):
        if node.target is READ:
            reads[_memory(node)] = node
        if (changed := _changed_by(node)) is None:
            continue
        touched = [_memory(changed)]
        with graph.inserting_before(nodes[place + 1]):
            while (read := reads.get(touched[-1])) is not None:
                graph.call_function(aten.index_put_.default, (*read.args, read))
                touched.append(_memory(read.args[0]))
            for memory, read in reads.items():
                if memory not in touched and _memory(read.args[0]) in touched:
                    touched.append(memory)
                    if _is_needed(memory, place, last_use, reads):
                        graph.call_method("copy_", (read, graph.call_function(READ, read.args)))
        if not outer.isdisjoint(touched):
            lazy.hop_tracing.unimplemented(
                gb_type="Encountered input mutation in a loop",
                context=str(node),
                explanation="A compiled loop's body must not change an outer tensor.",
                hints=["Make it a loop variable."],
            )


def _is_needed(memory: Any, place: int, last_use: dict[Any, int], reads: dict[Any, Node]) -> bool:
    """Whether anything after `place` uses these rows, or rows of them."""
    inner = [key for key, read in reads.items() if _memory(read.args[0]) == memory]
    return last_use.get(memory, 0) > place or any(
        _is_needed(key, place, last_use, reads) for key in inner
    )


def _memory(node: Any) -> Any:
    fake = node.meta.get("example_value")
    if not isinstance(fake, Tensor) or fake.layout != torch.strided:
        return node
    return torch.func.debug_unwrap(fake).untyped_storage()._cdata


def _changed_by(node: Node) -> Any:
    """An op that works in place returns its argument."""
    if node.target is operator.setitem:
        return node.args[0]
    fake = node.meta.get("example_value")
    if not isinstance(fake, Tensor) or not changes_in_place(fake):
        return None
    return next((x for x in node.all_input_nodes if x.meta.get("example_value") is fake), None)

"""Keeps `h[i]` in sync with `h`, where `i` is a tensor such as the loop's counter.

Eagerly, `h[i]` is a view of `h`. In a traced body it is a *read*: an indexing op, which copies the
row. So `h[i][0] = 1` would be lost, and the row would miss a later change of `h`.
"""

from collections.abc import Hashable

import torch
from torch.fx import Graph, Node

from torch_tfops.loops._compiler.effects import Effects

aten = torch.ops.aten

READ = aten.index.Tensor  # Dynamo records the user's own indexing as `getitem`


def synchronize(graph: Graph, effects: Effects) -> set[Hashable]:
    """Inserts copies after each in-place op in Dynamo's graph of a body.

    A row that changed is written back to its source, and the rows of a source that changed are read
    again. Returns all the memory that the body then writes.
    """
    nodes, memory = list(graph.nodes), effects.memory
    last_use = {memory[x]: p for p, node in enumerate(nodes) for x in node.all_input_nodes}
    reads: dict[Hashable, Node] = {}  # by the memory of the rows
    written: set[Hashable] = set()

    def source(rows: Hashable) -> Hashable:
        return memory[reads[rows].all_input_nodes[0]]

    def is_used_after(place: int, rows: Hashable) -> bool:
        inner = (other for other in reads if source(other) == rows)
        return last_use.get(rows, 0) > place or any(is_used_after(place, x) for x in inner)

    for place, node in enumerate(nodes[:-1]):
        if node.target is READ:
            reads[memory[node]] = node
        touched = set(effects.writes[node])
        with graph.inserting_before(nodes[place + 1]):
            for rows, read in reversed(reads.items()):
                if rows in touched:
                    graph.call_function(aten.index_put_.default, (*read.args, read))
                    touched.add(source(rows))
            for rows, read in reads.items():
                if source(rows) in touched and rows not in touched:
                    touched.add(rows)
                    if is_used_after(place, rows):
                        graph.call_method("copy_", (read, graph.call_function(READ, read.args)))
        written |= touched
    return written

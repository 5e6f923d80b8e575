"""Keeps the gradient of a few rows from costing as much as the whole tensor.

Autograd spells the gradient of `xs[i]` as `total + zeros.index_put(i, row)`. This rewrites that as
`total.index_put(i, row)`, which `in_place.py` can then run in place. It also follows the zeros
through an inner loop that only adds rows to them, and starts that loop from `total` instead.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_tfops._torch.rewriting import are_equal, args_of, is_call, value
from torch_tfops.loops._compiler import graphs, in_place
from torch_tfops.loops._compiler.call import loop_at

aten = torch.ops.aten


def is_simple_sum(node: Node) -> bool:
    """Whether the node adds two tensors, with no broadcasting, promotion or `alpha`."""
    if not is_call(node, aten.add.Tensor) or node.kwargs:
        return False
    total = value(node)
    return all(
        isinstance(x, Tensor) and x.dtype == total.dtype and are_equal(x.shape, total.shape)
        for x in map(value, node.args)
    )


def add_rows_to_totals(graph: Graph, forward: Collection[Node]) -> None:
    """Leaves the `forward` nodes as they are, since only their results are on the tape."""
    for node in list(graph.nodes):
        if node in forward or not is_simple_sum(node) or not graphs.is_dense(node):
            continue
        for total, part in node.args, node.args[::-1]:
            if graphs.is_dense(total) and _is_sparse(part, total, forward):
                with graph.inserting_before(node):
                    node.replace_all_uses_with(_added(total, part))
                graph.erase_node(node)
                while _adds_rows(part) and not part.users:
                    unused, part = part, part.args[0]
                    graph.erase_node(unused)
                break


def _adds_rows(node: Node) -> bool:
    return is_call(node, *in_place.PUTS) and node.args[3:] == (True,)


def _is_sparse(node: Node, total: Node, forward: Collection[Node]) -> bool:
    """Whether `node` is zeros with rows added, where `total` could replace the zeros."""
    is_private = True
    while node not in forward:
        is_private &= len(node.users) == 1
        if _adds_rows(node):
            node = args_of(node)[0]
        elif (first := in_place.first_value(node)) is None:
            break
        elif is_private and total < args_of(node)[0] and _is_only_added_to(node):
            node = first
        else:
            break
    is_full = is_call(node, aten.full.default) and args_of(node)[1] == 0
    return is_full or is_call(node, aten.zeros.default)


def _is_only_added_to(result: Node) -> bool:
    """Whether the loop that returns this state does nothing with it but add rows."""
    loop, place = loop_at(args_of(result)[0]), args_of(result)[1]
    assert loop is not None
    graph, _ = graphs.copy_of(loop.body)
    graphs.drop_copies(graph)
    start, node = graphs.inputs_of(graph)[place], graphs.outputs_of(graph)[place]
    if graphs.outputs_of(graph).count(node) > 1:
        return False
    while sum(not graphs.is_fixed_size(user) for user in node.users) == 1:
        if node is start:
            return True
        first = in_place.first_value(node)
        if first is not None and _is_only_added_to(node):
            node = first
        elif _adds_rows(node):
            node = args_of(node)[0]
        else:
            break
    return False


def _added(total: Node, part: Node) -> Node:
    if _adds_rows(part):
        base = _added(total, args_of(part)[0])
        return graphs.add_call(
            part.graph, value(part), aten.index_put.default, base, *part.args[1:]
        )
    if (first := in_place.first_value(part)) is None:
        return total
    node, place = args_of(part)
    loop = loop_at(node)
    assert loop is not None
    with part.graph.inserting_before(node):
        start = _added(total, first)
    node.update_arg(len(node.args) - len(loop.operands) + place, start)
    return part

"""Has a min or max and its gradient see the same halves.

The gradient finds the winners by comparing each row with the result. Inductor does not round a half
that it computes and uses in one loop, so the two would differ and nothing would win. It cannot fuse
across an op of ours.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from torch_tfops._core import dtypes, native
from torch_tfops._torch.rewriting import is_call, rewrites, value
from torch_tfops.segment._fusion._messages import as_exact_term
from torch_tfops.segment._fusion._ops import STORED
from torch_tfops.segment._fusion._spellings import as_scatter
from torch_tfops.segment._rows._primitives import Reduce, ReduceVjp

_aten = torch.ops.aten


@rewrites(Reduce.overload, _aten.scatter_reduce.two)
def store_halves(node: Any, is_asked: bool = False) -> None:
    """Comes before the fusions, which then read the stored tensors."""
    scatter = as_scatter(node)
    if isinstance(scatter, str) or scatter.reduction not in ("min", "max"):
        return
    masks = _aten.eq.Tensor, ReduceVjp.overload
    if not any(node.graph.find_nodes(op="call_function", target=op) for op in masks):
        return
    term: Any = as_exact_term(scatter.rows, scatter.dim)
    is_ours = scatter.op or (term and term.op)
    if not (is_ours or (is_asked and value(node).device.type in native.DEVICES)):
        return
    for operand in (term.lookup.table, *term.weights) if term else ():
        _store(operand, lambda user: user.op != "output" and not _is_view(user))
    if not scatter.op:  # torch's gradient compares the start too
        for operand in node.args[0], *([] if term else [scatter.rows]):
            _store(operand, lambda user: user is node or is_call(user, _aten.eq.Tensor))


def _store(node: Node, is_reader: Callable[[Node], bool]) -> None:
    base: Any = node
    while _is_view(base):
        base = base.args[0]
    is_limit = is_call(base, _aten.full.default) and base.args[1] in (0, -torch.inf, torch.inf)
    is_exact = is_limit or base.op != "call_function" or is_call(base, STORED)
    if is_exact or value(node).dtype not in dtypes.FLOATS - dtypes.FULL_FLOATS:
        return
    readers = list(filter(is_reader, node.users))
    with node.graph.inserting_after(node):
        stored = node.graph.call_function(STORED, (node,))
    stored.meta["val"] = STORED(value(node))
    for reader in readers:
        reader.replace_input_with(node, stored)


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)

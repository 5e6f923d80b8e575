"""Reads and copies exported programs."""

import contextlib
import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, map_arg

from torch_tfops._torch import lazy
from torch_tfops._torch.autograd import Op
from torch_tfops._torch.tracing import pytree


def graphs(program: ExportedProgram) -> list[Graph]:
    """Its own, and those of its loops and branches."""
    return [x.graph for x in program.graph_module.modules() if isinstance(x, GraphModule)]


def copy_of(program: ExportedProgram) -> ExportedProgram:
    """One with graphs of its own, and the same weights."""
    other = copy.copy(program)
    other._graph_module = copy.deepcopy(program.graph_module)
    return other


def spell_out_sums(graph: Graph) -> None:
    """Torch writes some sums of sizes as `sym_sum`, in loops above all, and then cannot save it."""
    for node in graph.find_nodes(op="call_function", target=torch.sym_sum):
        total, *terms = pytree.tree_leaves(node.args)
        for term in terms:
            left, right = map_arg((total, term), lambda x: x.meta["val"])
            with graph.inserting_before(node):
                total = graph.call_function(operator.add, (total, term))
            total.meta = {**node.meta, "val": left + right}
        node.replace_all_uses_with(total)
        graph.erase_node(node)
        graph.owning_module.recompile()  # type: ignore[union-attr]


def returns_first_argument(op: Any) -> bool:
    """Whether it may return that, or a view of it."""
    return isinstance(op, Op) and any(x.alias_info for x in op._schema.arguments[:1])


def changes_first_argument(op: Any) -> bool:
    return returns_first_argument(op) and op._schema.arguments[0].alias_info.is_write


@contextlib.contextmanager
def keeping_sizes_dynamic(program: ExportedProgram) -> Iterator[None]:
    """For tracing `program` again, which may otherwise fix a size at the example's in silence."""
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    leaves = pytree.tree_leaves([list(x.shape) if torch.is_tensor(x) else x for x in values])
    sizes = [x.node for x in leaves if isinstance(x, torch.SymInt) and not x.node.expr.is_number]
    # So that an example's size does not pass for the only one if it makes a slice of length 1.
    with lazy.size_config.patch(backed_size_oblivious=True):
        yield
    if fixed := [size.expr for size in sizes if size.expr.is_number]:
        raise NotImplementedError(
            f"lower: a dynamic size would be fixed at the example's, {fixed[0]}. Export the model "
            "again, with a larger example or with that size static."
        )

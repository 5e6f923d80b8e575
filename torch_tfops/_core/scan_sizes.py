"""Lets AOTInductor compile an exported scan whose results have dynamic sizes.

Inductor allocates those results from the symbols among the scan's arguments. `torch.compile` passes
them all, but export passes none, and the build stops with a KeyError. Importing this module adds a
pass that supplies the missing ones. It leaves every other scan as it is.
"""

from typing import Any

import torch
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

_SCANS: Any = pass_patterns[0]


@register_graph_pattern(CallFunctionVarArgs(torch.ops.higher_order.scan), pass_dict=_SCANS)
def _pass_symbols(match: Match, body: Node, init: Any, xs: Any, closed_over: Any) -> None:
    graph, scan = match.graph, match.output_node()
    values = [arg.meta["val"] if isinstance(arg, Node) else arg for arg in closed_over]
    given = {_expression(size) for size in [*values, xs[0].meta["val"].shape[0]]}
    missing = set(free_symbols(scan.meta["val"][len(init) :])) - given
    module = getattr(graph.owning_module, str(body.target))
    for node in list(graph.nodes):
        if node is scan:
            return
        value = node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor)
        for dim, size in enumerate(value.shape if is_tensor else [value]):
            if _expression(size) not in missing:
                continue
            missing.remove(_expression(size))
            source = node
            if is_tensor:
                with graph.inserting_before(scan):
                    source = graph.call_function(torch.ops.aten.sym_size.int, (node, dim))
                source.meta["val"] = size
            scan.update_arg(3, (*scan.args[3], source))  # type: ignore[misc]
            with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
                module.graph.placeholder(f"size_{len(missing)}").meta["val"] = size
            module.recompile()


def _expression(value: Any) -> Any:
    return value.node.expr if isinstance(value, torch.SymInt) else None

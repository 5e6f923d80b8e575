"""Mends the faults of Inductor's that loops run into. It is imported when Inductor meets one."""

from typing import Any

import torch
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.ir import ExternKernel, TensorBox
from torch._inductor.lowering import lowerings
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

_SCANS: Any = pass_patterns[0]
_lower_cond = lowerings[torch.ops.higher_order.cond]


def _lower_cond_with_traced_strides(pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    """Inductor may store an operand in another order than the one its branches were built for.

    A transposed loop variable then fails an assertion under `torch.compile`, and is silently
    misread in an AOTInductor package.
    """
    nodes: Any = V.graph.current_node.args[-1]
    operands = [
        ExternKernel.require_exact_strides(operand, node.meta["val"].stride(), allow_padding=False)
        if isinstance(operand, TensorBox)
        else operand
        for operand, node in zip(operands, nodes, strict=True)
    ]
    return _lower_cond(pred, true_fn, false_fn, operands)


lowerings[torch.ops.higher_order.cond] = _lower_cond_with_traced_strides


@register_graph_pattern(CallFunctionVarArgs(torch.ops.higher_order.scan), pass_dict=_SCANS)
def _prepare_scan(match: Match, body: Node, init: Any, xs: Any, closed_over: Any) -> None:
    # Inductor's own form of a scan reads its counter with `item`, which only fullgraph allows.
    V.fake_mode.allow_scalar_outputs = True
    _pass_symbols(match, body, init, xs, closed_over)


def _pass_symbols(match: Match, body: Node, init: Any, xs: Any, closed_over: Any) -> None:
    """Inductor allocates a scan's results from the symbols among its arguments.

    `torch.compile` passes them all. Export passes none, and the build would stop with a KeyError.
    """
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

"""Says with `detach` what a program holds constant, since decomposing it drops its `no_grad`."""

import operator
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from torch_tfops._torch import programs

_DETACH = torch.ops.aten.detach.default


def with_constants_detached(program: ExportedProgram, differentiable: bool) -> ExportedProgram:
    """Returns a copy. Unless it is `differentiable`, all its inputs and weights are constants."""
    program = programs.copy_of(program)
    if differentiable:
        for graph in programs.graphs(program):
            for node in filter(_is_without_grad, list(graph.nodes)):
                _detach_operands(node, node.all_input_nodes)
            _refuse_hidden_changes(graph)
    else:
        inputs = set(program.graph.find_nodes(op="placeholder"))
        for node in [node for node in program.graph.nodes if node.op == "call_function"]:
            _detach_operands(node, [x for x in node.all_input_nodes if x in inputs])
    for graph in programs.graphs(program):
        graph.owning_module.recompile()  # type: ignore[union-attr]
    return program


def _is_without_grad(node: Node) -> bool:
    return str(node.target) == "wrap_with_set_grad_enabled" and not node.args[0]


def _is_inexact(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _detach_operands(node: Node, operands: Iterable[Node]) -> None:
    for operand in filter(_is_inexact, operands):
        with node.graph.inserting_before(node):
            detached = node.graph.call_function(_DETACH, (operand,))
        detached.meta = {**node.meta, "val": operand.meta["val"]}
        detached.meta.pop("unbacked_bindings", None)
        node.replace_input_with(operand, detached)


def _refuse_hidden_changes(graph: Graph) -> None:
    """Autograd overlooks a change that is made to a detached alias. No functional graph can."""
    for changed in _changed(graph):
        *views, base = _aliases(changed)
        if base.op != "placeholder" and any(view.target is _DETACH for view in views):
            raise NotImplementedError(
                f"lower: the program changes {base.name} in place, under no_grad or through "
                "detach(), and its gradient would differ. Compute a new tensor there, or pass "
                "differentiable=False."
            )


def _changed(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if _is_without_grad(node):
            body = getattr(graph.owning_module, node.args[1].target).graph
            given = dict(zip(body.find_nodes(op="placeholder"), node.args[2:], strict=True))
            bases = (_aliases(changed)[-1] for changed in _changed(body))
            yield from (given[base] for base in bases if base in given)
        elif programs.changes_first_argument(node.target) and _is_inexact(node):
            yield node.args[0]


def _aliases(node: Node) -> list[Node]:
    """`node`, and each tensor in turn that it is a view of."""
    is_view = node.target is operator.getitem or programs.returns_first_argument(node.target)
    return [node, *_aliases(node.all_input_nodes[0])] if is_view else [node]

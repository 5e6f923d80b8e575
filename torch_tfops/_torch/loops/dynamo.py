"""Teaches Dynamo the loop operator, and says why when it gives up on a loop."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.functional import embedding, embedding_bag

from torch_tfops._torch import lazy
from torch_tfops._torch.autograd import Op
from torch_tfops._torch.loops import rows
from torch_tfops._torch.loops.call import NAME, Loop, empty
from torch_tfops._torch.tracing import dynamo_output, is_exporting, run_while_tracing

ATTEMPT = "tfops_attempt"
# What a traced body calls in place of a function.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {}


@functools.cache
def teach() -> None:
    for name, method in (NAME, _trace_loop), (ATTEMPT, _attempt):
        members = {"_HOP_NAME": name, "call_function": method}
        lazy.hop_tracing._hop_name_to_variable_class[name] = type(
            name, (lazy.hop_tracing.TorchHigherOrderOperatorVariable,), members
        )


def _example(tensor: Tensor, dims: int) -> Tensor:
    # Without a gradient, Dynamo would trace only the forward pass of an `autograd.Function`.
    can_learn = torch.is_grad_enabled() and (tensor.is_floating_point() or tensor.is_complex())
    return empty(tensor, tensor.shape[dims:]).requires_grad_(can_learn)


def _trace_loop(self: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Unlike torch's loops, this takes aliases. What the body closes over joins the operands."""
    tracing, output = lazy.hop_tracing, tx.output
    args = [argument.realize() for argument in args]
    options = [argument.as_python_constant() for argument in args[2:6]]
    loop = Loop.parse(*args[:2], *options, *args[6:])

    def example(tensor: Any, dims: int) -> Any:
        proxy = output.create_proxy("call_function", _example, (tensor.as_proxy(), dims), {})
        return lazy.wrap_fx_proxy(tx, proxy)

    with tracing.discard_graph_changes(tx):
        examples = [example(x, 0) for x in loop.state] + [example(x, 1) for x in loop.sliced]
    (_, structure), graph, lifted = tracing.speculate_subgraph(
        tx,
        loop.body,
        [*examples, *loop.closed_over],
        {},
        NAME,
        source_target=self.value,
        set_subgraph_inputs="flatten_manual",
        should_flatten_outputs=True,
        supports_input_mutation=False,
        supports_aliasing=True,
    )
    rows.keep_in_step(graph)
    for node in graph.nodes:
        node.target = SUBSTITUTES.get(node.target, node.target)
        if str(node.target) == "tag_activation_checkpoint" and is_exporting():
            node.target = _without_checkpoint
    body = GraphModule(dict(output.nn_modules), graph)
    for part in (x for x in body.modules() if isinstance(x, GraphModule)):
        for node in part.graph.nodes:
            _ask_for_a_dense_gradient(node)
        part.recompile()
    name = output.install_subgraph("body", body)
    proxies = tracing.make_attr(tx, name), *(argument.as_proxy() for argument in args[1:]), *lifted
    return tracing._call_function_and_unflatten_output(
        tx, self.value, proxies, {}, None, structure, None
    )


def _without_checkpoint(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Export drops the checkpoints outside a loop too, and fails on one that Dynamo has traced."""
    return function(*args)


def _ask_for_a_dense_gradient(node: Node) -> None:
    """The backward loop keeps dense totals, and no compiler can add a sparse tensor to one."""
    if isinstance(node.target, Op):
        names = [argument.name for argument in node.target._schema.arguments]
    elif node.target in (embedding, embedding_bag):
        names = list(inspect.signature(node.target).parameters)
    else:
        return
    for name in {"sparse", "sparse_gradient"}.intersection(names):
        if names.index(name) < len(node.args):
            node.update_arg(names.index(name), False)
        else:
            node.update_kwarg(name, False)


def _attempt(self: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    op, function = args
    try:
        return function.call_function(tx, [], {})
    except (lazy.Unsupported, lazy.ObservedException) as error:
        root = tx.output.root_tx
        if not (root.one_graph or root.error_on_graph_break) and tx.output.is_root_tracer():
            while tx.f_globals.get("__name__", "").startswith("torch_tfops.") and tx is not root:
                tx = tx.parent
            if not tx.f_globals.get("__name__", "").startswith("torch_tfops."):
                name = op.as_python_constant()
                message = f"{name} runs eagerly: {_reason(root, error).removeprefix(f'{name}: ')}"
                _warn_once(message, tx.f_code.co_filename, tx.lineno)
        raise


def _reason(tx: Any, error: Exception) -> str:
    if isinstance(error, lazy.Unsupported):
        lines = [line.strip().removeprefix("Explanation: ") for line in str(error).splitlines()]
        return ". ".join(line.rstrip(".") for line in lines[:2] if line)
    raised = tx.exn_vt_stack._current_exception  # its getter's name varies with torch
    return ", ".join(str(x.as_python_constant()) for x in raised.args if x.is_python_constant())


@functools.cache
def _warn_once(message: str, file: str, line: int) -> None:
    """Dynamo meets the loop again in each frame on the way to it."""
    warnings.warn_explicit(message, UserWarning, file, line)


@run_while_tracing
def hide_mode_changes() -> bool:
    """Lets traced code enter and leave a function mode. Returns whether to call the next function.

    Dynamo counts that as a side effect, which a loop body must not have and export warns about,
    unless it is already keeping track of the mode stack.
    """
    output, key = dynamo_output(), lazy.ModeStack.stack_value_singleton
    if key in output.side_effects:
        return False
    stack = lazy.ModeStack(lazy.Source(), output.root_tx.symbolic_torch_function_state.mode_stack)
    output.side_effects.track_mutable(key, stack)
    return True


@run_while_tracing
def show_mode_changes() -> None:
    effects, key = dynamo_output().side_effects, lazy.ModeStack.stack_value_singleton
    del effects.id_to_variable[id(key)]
    effects.keepalive[:] = [item for item in effects.keepalive if item is not key]

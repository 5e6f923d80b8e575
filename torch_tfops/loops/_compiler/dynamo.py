"""Teaches Dynamo to trace the loop operator, and explains why when it gives up on a loop.

Dynamo traces the body once, on example tensors, into a subgraph. Each outer tensor that the body
uses is *lifted*: it becomes one more input of the subgraph, and one more operand of the loop.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.nn.functional import embedding, embedding_bag

from torch_tfops._torch import lazy, patches
from torch_tfops._torch.autograd import Op
from torch_tfops._torch.tracing import dynamo_output, is_exporting, run_while_tracing
from torch_tfops.loops._compiler import graphs, growth, rows
from torch_tfops.loops._compiler.call import NAME, Loop, empty
from torch_tfops.loops._compiler.effects import Effects, effects_of
from torch_tfops.loops._compiler.joint import Joint

EXPLAINING = "tfops_explaining"  # an operator that leaves no node in the graph
# What a traced body calls in place of a function.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {}

_ROUNDED_DIVISION = torch.ops.aten.div.Tensor_mode
_NEVER_RAISE = {
    *("sum", "mean", "max", "min", "amax", "amin", "argmax", "argmin", "any", "all"),
    *("linalg_vector_norm", "mm", "mv", "dot", "cat", "stack", "_to_copy", "device"),
    *("full", "zeros_like", "scalar_tensor", "lift_fresh_copy"),
}


@patches.extends("loops in Dynamo")
def teach(variable_classes: dict[str, type]) -> dict[str, type]:
    for name, method in (NAME, _trace_loop), (EXPLAINING, _explain_failure):
        members = {"_HOP_NAME": name, "call_function": method}
        variable_classes[name] = type(name, (lazy.HopVariable,), members)
    return variable_classes


def _example(tensor: Tensor, dims: int, is_learned: bool) -> Tensor:
    can_learn = torch.is_grad_enabled() and (tensor.is_floating_point() or tensor.is_complex())
    return empty(tensor, tensor.shape[dims:]).requires_grad_(can_learn and is_learned)


def _trace_loop(self: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Dynamo's handler for a call of the operator. Unlike torch's loops, it allows aliases."""
    output = tx.output
    args = [argument.realize() for argument in args]
    options = [argument.as_python_constant() for argument in args[2:6]]
    loop = Loop.parse(*args[:2], *options, *args[6:])
    graph, structure, lifted = _trace_with_gradients(self, tx, loop)
    body = GraphModule(dict(output.nn_modules), graph)
    effects = effects_of(body, [_fake(node) for node in graphs.inputs_of(graph)])
    written = rows.synchronize(graph, effects)
    if any(effects.memory[node] in written for node in graphs.inputs_of(graph)):
        _give_up("A compiled loop allows no input mutation, but its body changes an outer tensor.")
    if "is_branch" in kwargs and all(map(_cannot_fail, effects.ops)):
        return loop.body.call_function(tx, list(loop.state), {})
    for part in (x for x in body.modules() if isinstance(x, GraphModule)):
        for node in part.graph.nodes:
            _ask_for_a_dense_gradient(node)
        part.recompile()
    operands = [*(argument.as_proxy() for argument in args[6:]), *lifted]
    if _may_run_eagerly(tx) and "limit" in kwargs:
        steps, limit = (_fake(x.realize().as_proxy()) for x in (loop.steps, kwargs["limit"]))
        if not growth.fits(graph, [x.node for x in operands[: len(loop.state)]], limit):
            _give_up("A TensorArray may grow by more than one element in each step.")
        _try_derivative(Loop.parse(body, steps, *options, *map(_fake, operands)), effects)
    name = output.install_subgraph("body", body)
    proxies = lazy.make_attr(tx, name), loop.steps.as_proxy(), *options, *operands
    return lazy.call_hop(tx, self.value, proxies, {}, None, structure, None)


def _trace_with_gradients(self: Any, tx: Any, loop: Loop) -> tuple[Graph, Any, Any]:
    """Traces again while more of the carry comes to need a gradient.

    Each example's `requires_grad` must be exact. Without it, Dynamo keeps only the forward pass of
    an `autograd.Function`. With it, torch refuses `out=` and running statistics. Under export it is
    set on every example, since the program may be trained later.
    """
    learned = [is_exporting() or _fake(x.as_proxy()).requires_grad for x in loop.operands]
    while True:
        found = _trace_body(self, tx, loop, learned)
        carry = graphs.outputs_of(found[0])[: len(loop.state)]
        new = [p for p, node in enumerate(carry) if _fake(node).requires_grad and not learned[p]]
        if not new:
            return found
        learned = [is_learned or place in new for place, is_learned in enumerate(learned)]


def _trace_body(self: Any, tx: Any, loop: Loop, learned: list[bool]) -> tuple[Graph, Any, Any]:
    """Returns the body's graph, the pytree structure of its results, and the lifted proxies."""
    output = tx.output

    def example(place: int, tensor: Any) -> Any:
        args = tensor.as_proxy(), int(place >= len(loop.state)), learned[place]
        return lazy.wrap_fx_proxy(tx, output.create_proxy("call_function", _example, args, {}))

    with lazy.discard_graph_changes(tx):
        examples = [example(*pair) for pair in enumerate(loop.operands)]
    side_effects = output.side_effects
    (_, structure), graph, lifted = lazy.speculate_subgraph(
        tx,
        loop.body,
        examples,
        {},
        NAME,
        source_target=self.value,
        set_subgraph_inputs="flatten_manual",
        should_flatten_outputs=True,
        supports_input_mutation=False,
        supports_aliasing=True,
    )
    # Tracing the subgraph replaces `side_effects` by a copy. Traced objects still refer to the
    # original, and would lose their later assignments, so the original is updated and put back.
    vars(side_effects).update(vars(output.side_effects))
    output.side_effects = side_effects
    for node in graph.nodes:
        node.target = SUBSTITUTES.get(node.target, node.target)
        if str(node.target) == "tag_activation_checkpoint" and is_exporting():
            node.target = _without_checkpoint
    return graph, structure, lifted


def _fake(traced: Any) -> Any:
    node = traced.node if isinstance(traced, Proxy) else traced
    return node.meta["example_value"] if isinstance(node, Node) else node


def _cannot_fail(op: Any) -> bool:
    """Whether no input values can make this ATen op raise. Indexing and integer division can."""
    if not isinstance(op, Op) or op._opname in ("remainder", "fmod") or op is _ROUNDED_DIVISION:
        return False
    return op.is_view or torch.Tag.pointwise in op.tags or op._opname in _NEVER_RAISE


def _try_derivative(loop: Loop, effects: Effects) -> None:
    """Traces the derivative early, so that a loop which has none can still run eagerly."""
    calls = [node.target for node in loop.body.graph.nodes]
    may_draw = torch.ops.higher_order.cond in effects.ops or any(
        torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) for op in effects.ops
    )
    has_own_derivative = any(str(call) == "autograd_function_apply" for call in calls)
    is_trained = any(isinstance(x, Tensor) and x.requires_grad for x in loop.operands)
    if (may_draw or has_own_derivative) and is_trained and torch.is_grad_enabled():
        try:
            with lazy.enable_python_dispatcher():
                Joint(loop)
        except NotImplementedError as error:
            _give_up(str(error))


def _give_up(reason: str) -> None:
    lazy.unimplemented(
        gb_type="Loop cannot be compiled", context=NAME, explanation=reason, hints=[]
    )


def _may_run_eagerly(tx: Any) -> bool:
    root = tx.output.root_tx
    return not (root.one_graph or root.error_on_graph_break)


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


def _explain_failure(self: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a function. If Dynamo gives up, this warns at the line of the user's call."""
    op, function = args
    try:
        return function.call_function(tx, [], {})
    except (lazy.Unsupported, lazy.ObservedException) as error:
        root = tx.output.root_tx
        if _may_run_eagerly(tx) and tx.output.is_root_tracer():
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
    """After a graph break, Dynamo traces the loop again from each frame that leads to it."""
    warnings.warn_explicit(message, UserWarning, file, line)


@run_while_tracing
def allow_outer_sizes() -> None:
    """Under export, Dynamo may lift a size to a lazy proxy, and then fail to resolve that."""
    tracer = dynamo_output().current_tracer
    lift = tracer.lift_tracked_freevar_to_input

    def lift_to_a_proxy(outer: Proxy) -> Proxy:
        inner = lift(outer)
        return inner if isinstance(inner, Proxy) else inner()

    tracer.lift_tracked_freevar_to_input = lift_to_a_proxy


@run_while_tracing
def hide_mode_changes() -> bool:
    """Lets traced code enter and leave a function mode. If true, call `show_mode_changes` after.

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

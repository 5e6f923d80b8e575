"""Ways around the faults of torch's loop operators. Each acts only on a graph with our loops."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch import inductor, lazy
from torch_tfops._torch.autograd import Derivatives, Op
from torch_tfops._torch.tracing import dynamo_output, pytree, run_while_tracing

_LIBRARY = torch.library.Library("tfops", "FRAGMENT")

# Earlier, scan lost the gradient of state that starts without one, or failed on aliases.
SCAN_DIFFERENTIATES = torch.__version__ >= "2.13"
REPORTS_ERROR_TEXT = torch.__version__ >= "2.13"


def may_differentiate() -> bool:
    """Whether traced code may get a backward pass. An export may, unless it says no_grad itself."""
    if torch.is_grad_enabled():
        return True
    return torch.compiler.is_exporting() and not _graph_sets_grad_mode()


@run_while_tracing
def _graph_sets_grad_mode() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    output, mode = dynamo_output(), get_proxy_mode()
    tracers = [
        *([] if output is None else output.tracers),
        *([] if mode is None else [mode.tracer]),
    ]
    nodes = (node for tracer in tracers for node in tracer.graph.nodes)
    return any(node.target is torch._C._set_grad_enabled for node in nodes)


def define_loop_entry(name: str) -> Op:
    """Defines `name(x, require_grad)`, which copies a tensor on its way into a traced loop.

    As an op it stays in the graph, so its effects recur whenever that is traced again: the copy
    can be made to require a gradient, the graph is compiled without donated buffers, and Inductor
    gets the fixes of `inductor.py`.
    """
    schema = f"{name}(Tensor x, bool require_grad) -> Tensor"
    op: Op = getattr(torch.ops.tfops, _LIBRARY.define(schema)).default
    rules = SimpleNamespace(vjp=lambda needs, grad: (grad,), jvp=lambda tangent, _: tangent)
    identity = Derivatives(op, lambda *_: {}, lambda: rules)

    def autograd(keys: torch.DispatchKeySet, tensor: Tensor, require_grad: bool) -> Tensor:
        copy = identity.kernel(keys, tensor, require_grad)
        return copy.requires_grad_() if require_grad and torch.is_grad_enabled() else copy

    def fake(tensor: Tensor, require_grad: bool) -> Tensor:
        _stop_donating_buffers()
        inductor.mend_graph_of(tensor)
        return tensor.clone()

    _LIBRARY.impl(op, lambda tensor, _: tensor.clone(), "CompositeExplicitAutograd")
    _LIBRARY.impl(op, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def _stop_donating_buffers() -> None:
    """Turns donation off for the one graph that Dynamo is tracing, if it is tracing any.

    Inductor applies the positions of a backward graph's donated inputs to its subgraphs too. A
    loop body then overwrites inputs that are still needed, and gradients are silently wrong.
    """
    output = dynamo_output()
    backend = getattr(output, "compiler_fn", None)
    if backend is None or hasattr(backend, "donates_no_buffers"):
        return

    @functools.wraps(backend)
    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        with lazy.aot_config.patch(donated_buffer=False):
            return backend(*args, **kwargs)

    compile_graph.donates_no_buffers = True  # type: ignore[attr-defined]
    output.compiler_fn = compile_graph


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


def keeping_error_text(body: Callable[..., Any]) -> Callable[..., Any]:
    """An earlier Dynamo reports only the type of an error that leaves a loop body."""

    def call(*args: Any) -> Any:
        try:
            return body(*args)
        except Exception:
            _report_traced_error()
            raise

    return body if REPORTS_ERROR_TEXT else call


@run_while_tracing
def _report_traced_error() -> None:
    if (output := dynamo_output()) is not None:
        error = output.current_tx.exn_vt_stack[-1]
        parts = [x.as_python_constant() if x.is_python_constant() else x for x in error.args]
        text = f"{error.python_type_name()}: {', '.join(map(str, parts))}"
        raise lazy.Unsupported(text, real_stack=error.python_stack)


@run_while_tracing
def find_gradient_hazard(carried: int, is_learned: bool) -> str | None:
    """Names what would spoil `torch.while_loop`'s gradient in the body that Dynamo has traced.

    Its backward pass runs the body again, with new random numbers, and skips complex inputs.
    Inside a scan it cannot be traced.
    The body's first `carried` tensors are its state, and `is_learned` if any needs a gradient.
    """
    output = dynamo_output()
    graph = output.current_tracer.graph
    inputs = [_example(node) for node in graph.find_nodes(op="placeholder")]
    closed_over = [value for value in inputs if isinstance(value, Tensor)][carried:]
    learned = [value for value in closed_over if value.requires_grad]
    if not (torch.is_grad_enabled() and (is_learned or learned)):
        return None
    if any(value.is_complex() for value in learned):
        return "complex"
    if any(tracer.source_target is torch.ops.higher_order.scan for tracer in output.tracers):
        return "nested"
    with output.fake_mode, output.shape_env.ignore_fresh_unbacked_symbols():
        return "random" if _draws_random_numbers(graph, output.nn_modules) else None


def _example(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


class _RandomOpFinder:
    found = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags:
            # Attention, RNNs and RReLU have the tag even when these switch their randomness off.
            given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
            self.found |= all(
                given.get(argument.name, argument.default_value)
                for argument in op._schema.arguments
                if argument.name in ("dropout_p", "dropout", "train", "training")
            )
        return op(*args, **kwargs)


def _draws_random_numbers(graph: torch.fx.Graph, subgraphs: dict[str, Any]) -> bool:
    # Only the ops that a call reaches tell: `dropout(x, training=False)` draws nothing.
    finder = type("Mode", (_RandomOpFinder, lazy.TorchDispatchMode), {})()
    for node in graph.nodes:
        target: Any = node.target
        if node.op == "get_attr" and isinstance(subgraphs.get(target), torch.fx.GraphModule):
            finder.found |= _draws_random_numbers(subgraphs[target].graph, subgraphs)
        elif (
            node.op in ("call_function", "call_method")
            and not isinstance(target, lazy.HigherOrderOperator)
            and pytree.tree_any_only(Tensor, lambda _: True, _example(node))
        ):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), _example)
            call = getattr(Tensor, target) if node.op == "call_method" else target
            with finder, torch.no_grad():
                call(*args, **kwargs)
    return finder.found

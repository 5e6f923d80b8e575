"""Defines the loop operator, and its rules for torch's tracers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointPolicy

from torch_tfops._torch import lazy, programs
from torch_tfops._torch.changed_inputs import is_joint
from torch_tfops._torch.lowering import is_lowering, keeps_gradients
from torch_tfops._torch.rewriting import notice_compilers
from torch_tfops._torch.tracing import (
    current_tracer,
    is_compiling,
    is_transformed,
    run_while_tracing,
)
from torch_tfops.loops._compiler import derivative, dynamo, for_inductor, graphs, rebinding, running
from torch_tfops.loops._compiler.call import NAME, Loop, are_fake, isolated_fake_mode, new_length
from torch_tfops.loops._compiler.portable import portable

_DYNAMO = "torch._dynamo.variables.higher_order_ops"


class _KnownToDynamo(torch._ops.HigherOrderOperator):
    @property
    def __name__(self) -> str:
        """Dynamo reads this before it looks the operator up, so it is taught just in time.

        That covers a loaded program too. Teaching it at import would add a second to every start.
        """
        if hasattr(sys.modules.get(_DYNAMO), "_hop_name_to_variable_class"):
            dynamo.teach()
        return self._name

    @__name__.setter
    def __name__(self, name: str) -> None:
        pass


class _Explaining(_KnownToDynamo):
    def __call__(self, op: str, function: Callable[[], Any]) -> Any:
        return function()


class _Loop(_KnownToDynamo):
    def __call__(self, *args: Any, **_for_dynamo: Any) -> Any:
        _register_rules()
        if is_compiling():
            notice_compilers()
        args = tuple(map(_resolved, args))
        loop = Loop.parse(*args)
        if is_transformed() and not are_fake(loop.operands):
            return running.run_as_written(loop)
        results = super().__call__(*args)
        _never_draw_again()
        return results


LOOP = _Loop(NAME)
_EXPLAINING = _Explaining(dynamo.EXPLAINING)


def compile_or_warn(op: str, function: Callable[[], Any]) -> Any:
    """Calls `function`, which traces a loop. If it fails, the graph breaks and a line says why."""
    if reason := _why_unavailable():
        if is_dynamo_compiling():
            lazy.graph_break(msg=reason)
        raise lazy.MissingNameError(reason)
    return _EXPLAINING(op, function)


@run_while_tracing
def _why_unavailable() -> str:
    reason = dynamo.teach() or rebinding.prepare_compiler()
    return reason or ("" if torch.compiler.is_exporting() else for_inductor.install())


def trace(
    body: Callable[..., Any], state: Any, sliced: Any = (), reverse: bool = False, limit: Any = None
) -> Any:
    """Traces a loop whose body may close over tensors. Returns its carry, then any stacked rows.

    `limit` is the most steps that a loop without slices can take, if that is known.
    """
    return in_dynamo(_call, body, reverse, limit, len(state), len(sliced), *state, *sliced)


def both(first: Tensor, second: Callable[[], Tensor]) -> Tensor:
    """A short-circuit `first & second()`. If `second` cannot raise, it runs without a branch."""
    return in_dynamo(_branch, second, first) & first


def in_dynamo(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args) if is_dynamo_compiling() else lazy.call_in_dynamo(function, *args)


def _call(body: Any, reverse: bool, limit: Any, carried: int, sliced: int, *operands: Any) -> Any:
    # Read from the tensor here, since Dynamo refuses a data-dependent size as an argument.
    steps = operands[carried].shape[0] if sliced else None
    limit = steps if sliced else limit

    def step(*args: Any) -> Any:
        dynamo.allow_outer_sizes()
        return body(*args)

    return LOOP(step, steps, reverse, 0, carried, sliced, *operands, limit=limit)


def _branch(predicate: Callable[[], Tensor], is_taken: Tensor) -> Tensor:
    """A loop of one step or none. Unlike `torch.cond`, it may close over aliases."""

    def body(goes: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(goes), predicate().to(goes.device)

    with torch.no_grad():
        return LOOP(body, None, False, 0, 2, 0, is_taken, is_taken.clone(), is_branch=True)[1]


def _resolved(x: Any) -> Any:
    """A lazy conjugate or negation has a dispatch key of its own, which a trace would lose."""
    is_lazy = isinstance(x, Tensor) and (x.is_conj() or x.is_neg())
    return x.resolve_conj().resolve_neg() if is_lazy else x


@functools.cache
def _register_rules() -> None:
    LOOP.py_impl(torch._C.DispatchKey.CompositeExplicitAutograd)(running.run)
    LOOP.py_autograd_impl(derivative.differentiate)
    LOOP.py_functionalize_impl(_functionalize)
    LOOP.py_impl(lazy.FakeTensorMode)(_fake)
    LOOP.py_impl(lazy.ProxyMode)(_record)
    for mode in lazy.CheckpointMode, lazy.RecomputationMode:
        LOOP.py_impl(mode)(lambda mode, *args: mode.__torch_dispatch__(LOOP, [], args, {}))


def _fake(mode: Any, *args: Any) -> tuple[Tensor, ...]:
    loop = Loop.parse(*args)
    with mode:
        return loop.empty_results(loop.fake_rows(), new_length)


def _functionalize(context: Any, body: Any, *args: Any) -> Any:
    if is_lowering():
        with context.mode:
            return portable(Loop.parse(body, *args), keeps_gradients())
    step = context.functionalize(graphs.refusing_changes(lazy.with_node_meta(body)))
    step.meta = {
        graphs.IS_FUNCTIONAL: not getattr(context, "mode", None) or _is_decomposed(context)
    }
    operands = context.unwrap_tensors(args)
    with context.redispatch_to_next():
        return context.wrap_tensors(LOOP(step, *operands))


def _is_decomposed(context: Any) -> bool:
    """Whether composite ops have been decomposed by now. An export keeps some of them whole."""
    return not (context.mode.pre_dispatch or context.mode.export)


def _record(mode: Any, *args: Any) -> tuple[Tensor, ...]:
    from torch.fx.experimental.proxy_tensor import track_tensor_tree

    loop, tracer = _without_numbers(Loop.parse(*args)), mode.tracer
    args = loop.arguments
    with isolated_fake_mode(loop.operands):
        examples = loop.fake_inputs()
    body = graphs.with_values(lazy.trace_subgraph(loop.body)(*examples), examples)
    with lazy.disable_current_modes():
        programs.spell_out_sums(body.graph)
    with mode:
        args += tuple(map(torch.ops.aten.lift_fresh_copy.default, graphs.take_constants(body)))
    is_functional = getattr(loop.body, "meta", {}).get(graphs.IS_FUNCTIONAL, False)
    body.meta.update({graphs.IS_FUNCTIONAL: is_functional, for_inductor.IS_BODY: True})
    tracer.root.register_module(tracer.get_fresh_qualname("loop_body_"), body)
    proxy = tracer.create_proxy(
        "call_function", LOOP, (body, *map(tracer.unwrap_proxy, args[1:])), {}
    )
    rows = [node.meta["val"] for node in graphs.outputs_of(body.graph)[len(loop.state) :]]
    with isolated_fake_mode(loop.operands):
        results = loop.empty_results(rows, new_length)
    for_inductor.prepare_graph_of(examples[0])
    return track_tensor_tree(results, proxy, constant=None, tracer=tracer)


def _without_numbers(loop: Loop) -> Loop:
    """Moves Python numbers into the body. Torch cannot load a subgraph that takes one."""
    is_number = [type(x) in (int, float, bool) for x in loop.operands]
    if not any(is_number):
        return loop

    def body(*args: Any) -> Any:
        given, pairs = iter(args), zip(loop.operands, is_number, strict=True)
        return loop.body(*(x if is_constant else next(given) for x, is_constant in pairs))

    body.meta = getattr(loop.body, "meta", {})  # type: ignore[attr-defined]
    others = [x for x in loop.closed_over if type(x) not in (int, float, bool)]
    return loop._replace(body=body, closed_over=others)


def _never_draw_again() -> None:
    """Makes a checkpoint save a random loop's results. Recomputing would draw other numbers."""
    tracer = current_tracer()
    calls = [] if tracer is None else tracer.graph.find_nodes(op="call_function", target=LOOP)
    if not calls or not graphs.is_random(getattr(tracer.root, calls[-1].args[0].target)):
        return
    for node in calls[-1], *calls[-1].users:
        if "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if is_joint(tracer.graph) and lazy.aot_config.activation_memory_budget < 1:
        raise NotImplementedError(
            "with activation_memory_budget under 1, backward could draw other random numbers than "
            "a compiled loop drew. Pass them to the compiled function, or leave the budget at 1."
        )

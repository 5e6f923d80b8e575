"""Questions to torch's tracers and transforms."""

import operator
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils import _pytree

from torch_tfops._torch import lazy

pytree = _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

is_in_func_transform = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
# These add a check to a traced graph, of sizes and of a tensor. The second never waits for a GPU.
assert_on_sizes = torch._check
assert_on_device = torch._assert_async
# Autograd numbers the nodes that a thread makes.
next_autograd_node = torch._C._autograd._get_sequence_nr
number_of = operator.methodcaller("_sequence_nr")


def is_compiling() -> bool:
    """Whether this thread's code is being traced. Torch's own flag is set in every thread."""
    return torch.compiler.is_compiling() and (
        torch.compiler.is_dynamo_compiling()
        or lazy.TracingContext.try_get() is not None
        or count_dispatch_modes() > 0
    )


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward AD is at work."""
    return is_in_func_transform() or has_dual_level()


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def may_be_differentiated(*tensors: Tensor | None) -> bool:
    """Whether anything could ask for the derivative of a result of `tensors` in them."""
    if is_in_func_transform():
        return True
    return any(
        (tensor.requires_grad and torch.is_grad_enabled())
        or forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
        if tensor is not None
    )


def is_inside_vmap() -> bool:
    levels = _functorch.get_interpreter_stack() or ()
    return any(level.key() == _functorch.TransformType.Vmap for level in levels)


def transform_level(tensor: Tensor) -> int:
    """That of the innermost `torch.func` transform that has wrapped `tensor`, or -1."""
    return _functorch.maybe_get_level(tensor)


def current_level() -> int:
    """That of the innermost `torch.func` transform that is running, or -1."""
    return _functorch.maybe_current_level() or -1


def changes_in_place(tensor: Tensor) -> int:
    """Rises with each change, unless the tensor was made in inference mode."""
    inner = torch.func.debug_unwrap(tensor)
    return 0 if inner.is_inference() else inner._version


def is_static(size: int | torch.SymInt) -> bool:
    """Whether `size` is a Python int. To Dynamo, a symbolic one passes for an `int` too."""
    if not torch.compiler.is_dynamo_compiling():
        return type(size) is int
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return has_static_value(size)


def holds(condition: Any) -> bool:
    """The value of a condition on sizes. One that depends on data is checked as the graph runs."""
    if type(condition) is bool and not torch.compiler.is_dynamo_compiling():
        return condition
    if not may_hold(condition):
        return False
    torch._check(condition)
    return True


def may_hold(condition: Any) -> bool:
    """As `holds`, but one that depends on data is not checked."""
    if type(condition) is bool and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    return guard_or_true(condition)


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes holds for every input that the graph takes. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def larger(first: int, second: int) -> int:
    """The larger size, with no guard. In torch 2.11, Dynamo cannot trace `sym_max` of two ints."""
    if torch.compiler.is_dynamo_compiling():
        return max(first, second)
    return torch.sym_max(first, second)


def without_inner_sizes(result: Any) -> Any:
    """A tracer that records an op whole refuses a size from data that its result does not have."""
    shape_env = getattr(getattr(result, "fake_mode", None), "shape_env", None)
    if shape_env is not None and (pending := shape_env.pending_fresh_unbacked_symbols):
        from torch.fx.experimental.symbolic_shapes import free_symbols

        pending[:] = [symbol for symbol in pending if symbol in free_symbols(result)]
    return result


def current_tracer() -> Any:
    """That of `make_fx`, or None if no graph is being traced."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return None if mode is None else mode.tracer


def values_of(tensor: Tensor) -> tuple[list[Any], bool] | None:
    """The flattened values of every vmap member, and whether there are members. None if traced."""
    if is_compiling() or (count_dispatch_modes() and current_tracer() is not None):
        return None
    inner = torch.func.debug_unwrap(tensor)
    if inner.is_meta or (
        type(inner) is not Tensor and isinstance(inner, (lazy.FakeTensor, lazy.FunctionalTensor))
    ):
        return None
    if inner is tensor and tensor.ndim == 0:
        return [tensor.item()], False
    is_batched = inner.ndim > tensor.ndim
    with torch._C._DisableFuncTorch():
        return inner.flatten().tolist(), is_batched


def call_outside_the_graph(
    reason: str, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    lazy.graph_break(msg=reason)
    return torch.compiler.disable(function)(*args, **kwargs)


def traced_whole_or_not_at_all(function: _Function) -> _Function:
    """After a graph break inside `function`, Python runs all of it. Dynamo would trace pieces."""
    try:
        skip = lazy.FrameAction.SKIP
        lazy.set_frame_strategy(function.__code__, lazy.FrameStrategy(skip, skip))
    except lazy.MissingNameError:  # an op still compiles, since Dynamo never enters its kernel
        return torch.compiler.disable(function)
    return function


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def dynamo_output() -> Any:
    """The graph that Dynamo is building in this thread, or None."""
    return getattr(getattr(lazy.dynamo_state, "current_tx", None), "output", None)


@run_while_tracing
def is_exporting() -> bool:
    """In torch 2.11, Dynamo takes `torch.compiler.is_exporting` to be true under compile too."""
    return torch.compiler.is_exporting()


@run_while_tracing
def is_tracing_a_subgraph() -> bool:
    """Whether Dynamo is in the body of a loop or branch, where outer objects must not change."""
    return not dynamo_output().is_root_tracer()


@run_while_tracing
def warn_if_traced_result_is_dropped(message: str, package: str) -> None:
    """Warns if the call into `package` that Dynamo is tracing is a statement by itself."""
    frame = dynamo_output().current_tx
    while frame is not None and frame.f_globals.get("__package__") == package:
        frame = getattr(frame, "parent", None)
    if frame is not None and frame.next_instruction.opname == "POP_TOP":
        warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.lineno)


@run_while_tracing
def warn_deprecated(message: str) -> None:
    """Warns the caller's caller. Dynamo cannot trace `warnings.warn` itself."""
    warnings.warn(message, DeprecationWarning, stacklevel=3)

"""`while_loop`: its arguments, and the choice between running it and tracing it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import Size, as_size
from torch_tfops._torch import tracing
from torch_tfops._torch.torchscript import refuse_tracing
from torch_tfops.loops import _compiled, _eager, _nest
from torch_tfops.loops._compiler.operator import compile_or_warn
from torch_tfops.loops._copies import take_step, variables
from torch_tfops.loops._nest import State
from torch_tfops.tensor_array._internal import check_integers

_OP = "while_loop"


def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    maximum_iterations: Size | None = None,
) -> Any:
    """Repeats `loop_vars = body(*loop_vars)` while `cond(*loop_vars)` is true.

    Under vmap, each member stops at its own step. Under `torch.compile` and `torch.export`, the
    loop is one node of the graph, and its variables must keep their dtypes and shapes. The body
    gets copies of the variables, so it may change them in place. As in TensorFlow, `x += y`
    rebinds a variable, and leaves its old value as it was.

    Args:
        cond: Returns a bool, or a bool tensor with one element.
        body: Returns the next `loop_vars`. A single variable may be returned by itself.
        loop_vars: A list or tuple of tensors, numbers and TensorArrays, nested in any way.
            Numbers become tensors.
        back_prop: If false, the results have no derivatives.
        maximum_iterations: A limit on the steps. A compiled loop needs one, as an int, to carry
            an array that has `dynamic_size`.
        shape_invariants, parallel_iterations, swap_memory: Accepted for TensorFlow's sake, and
            without effect.

    Returns:
        The last `loop_vars`, in the structure of the first.

    Example:
        >>> squares = tfops.TensorArray(torch.int64, dynamic_size=True)
        >>> _, squares = tfops.while_loop(
        ...     lambda i, squares: i * i < 20,
        ...     lambda i, squares: (i + 1, squares.write(i, i * i)),
        ...     (0, squares),
        ... )
        >>> squares.stack()
        tensor([ 0,  1,  4,  9, 16])
    """
    if not torch.compiler.is_dynamo_compiling():
        refuse_tracing(_OP, "the number of steps")
    _nest.check_options(_OP, parallel_iterations, cond=cond, body=body)
    if not isinstance(loop_vars, (list, tuple)):
        raise TypeError(f"{_OP}: loop_vars must be a list or tuple, got {type(loop_vars).__name__}")
    start = _nest.as_leaves(_OP, "loop_vars", _nest.leaves(loop_vars))
    if not start:
        raise ValueError(f"{_OP}: loop_vars must hold at least one value, got {loop_vars}")
    limit = _as_limit(maximum_iterations)
    is_flat = all(map(_nest.is_leaf, loop_vars))  # then a step need not walk any nest
    kinds = [Tensor if isinstance(leaf, Tensor) else type(leaf) for leaf in start]

    def going(state: State) -> Tensor:
        return _as_predicate(cond(*(state if is_flat else _nest.rebuild(loop_vars, state))))

    def call_body(state: State) -> State:
        result = body(*(state if is_flat else _nest.rebuild(loop_vars, state)))
        is_alike = is_flat and type(result) is tuple and len(result) == len(kinds)
        if is_alike and all(map(isinstance, result, kinds)):
            return [*result]
        if len(loop_vars) == 1 and not _nest.is_like(loop_vars, result):
            result = (result,)
        return _nest.next_state(_OP, "body's result", loop_vars, state, result)

    def step(state: State) -> State:
        return take_step(call_body, state)

    def run() -> State:
        if not tracing.is_compiling():
            return _eager.run_while(going, step, variables(start), limit)
        return compile_or_warn(_OP, trace)

    def trace() -> State:
        if tracing.is_transformed():
            raise NotImplementedError(
                f"{_OP}: torch cannot compile a loop inside vmap, grad or jvp. Run the transform "
                "eagerly, or use scan."
            )
        return _compiled.run_while(_OP, going, step, start, limit)

    return _nest.rebuild(loop_vars, _nest.run_loop(run, back_prop))


def _as_limit(limit: Size | None) -> Any:
    name = "maximum_iterations"
    if isinstance(limit, Tensor):
        check_integers(_OP, name, limit, 0)
        return limit.long()
    count = None if limit is None else as_size(_OP, name, limit)
    if count is not None and not tracing.holds(count >= 0):
        raise ValueError(f"{_OP}: {name} must not be negative, got {count}")
    return count


def _as_predicate(result: Any) -> Tensor:
    if type(result) is Tensor and result.dtype is torch.bool and result.ndim == 0:
        return result
    predicate = _nest.as_leaves(_OP, "cond's result", [result])[0]
    if not isinstance(predicate, Tensor) or predicate.dtype != torch.bool:
        raise TypeError(f"{_OP}: cond must return a bool, got {predicate.dtype}")
    if predicate.numel() != 1:
        raise ValueError(f"{_OP}: cond must return one bool, got shape {list(predicate.shape)}")
    return predicate if predicate.ndim == 0 else predicate.reshape(())

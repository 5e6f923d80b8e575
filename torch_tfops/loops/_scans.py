"""`map_fn`, `scan` and the folds: loops over the first dimension of some tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import as_flag, as_tensor
from torch_tfops._core.dtypes import join
from torch_tfops._torch import tracing
from torch_tfops._torch.torchscript import refuse_tracing
from torch_tfops._torch.tracing import holds, may_hold
from torch_tfops.loops import _compiled, _nest
from torch_tfops.loops._compiled import Slices, Step, Stepped
from torch_tfops.loops._compiler.operator import compile_or_warn
from torch_tfops.loops._copies import copies, take_step, variables
from torch_tfops.loops._nest import State


def map_fn(
    fn: Callable[[Any], Any],
    elems: Any,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    fn_output_signature: Any = None,
) -> Any:
    """Calls `fn` on each slice of `elems` in turn, and stacks the results.

    Args:
        fn: Takes a copy of a slice, with the structure of `elems`, and returns any nest of
            tensors. With no slices, it is called once on zeros, to find the shape of the result.
        elems: A tensor, or a nest of tensors whose first dimensions are equal.
        fn_output_signature: A dtype or a nest of dtypes, which the results must then have.
            `dtype` is its older name.
        back_prop: If false, the results have no derivatives.
        parallel_iterations, swap_memory, infer_shape: Accepted for TensorFlow's sake, and without
            effect.

    Example:
        >>> tfops.map_fn(lambda pair: pair[0] * pair[1], (torch.arange(3), torch.tensor([4, 5, 6])))
        tensor([ 0,  5, 12])
    """
    op = "map_fn"
    _nest.check_options(op, 1 if parallel_iterations is None else parallel_iterations, fn=fn)
    signature = dtype if fn_output_signature is None else fn_output_signature
    elems, xs = _as_elements(op, elems)

    def step(state: State, slices: Slices) -> Stepped:
        result = fn(_nest.rebuild(elems, variables(slices)))
        template = result if signature is None else signature
        values = _nest.as_leaves(
            op, "fn's result", _nest.match(op, "fn's result", template, result), xs
        )
        if signature is not None:
            found, wanted = [value.dtype for value in values], _nest.leaves(signature)
            if found != wanted:
                raise ValueError(f"{op}: fn's result must have dtypes {wanted}, got {found}")
        return state, _nest.rebuild(template, values)

    return _nest.run_loop(lambda: _run(op, step, [], xs, False, True)[1], back_prop)


def scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    *,
    with_outputs: bool = False,
) -> Any:
    """Computes `accumulator = fn(accumulator, slice)` along `elems`, and stacks the accumulators.

    See `map_fn` for `elems` and the options. The result has one row for each slice.

    Args:
        initializer: The first accumulator, any nest of tensors and numbers, which the result
            leaves out. By default the first slice is the first accumulator, and the first row.
        reverse: Whether to start from the last slice. Rows stay in the order of `elems`.
        with_outputs: If true, `fn` returns `(accumulator, outputs)`, and the result is the last
            accumulator and the stacked outputs. `initializer` is then needed, and may hold arrays.

    Example:
        >>> tfops.scan(lambda total, x: total + x, torch.tensor([1, 2, 3]), reverse=True)
        tensor([6, 5, 3])
        >>> tfops.scan(lambda total, x: (total + x, total * x), [1, 2, 3], 0, with_outputs=True)
        (tensor(6), tensor([0, 2, 9]))
    """
    _nest.check_options("scan", parallel_iterations, fn=fn)
    run = _with_outputs if as_flag("scan", "with_outputs", with_outputs) else _accumulate
    return _nest.run_loop(lambda: run("scan", fn, elems, initializer, reverse), back_prop)


def foldl(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
) -> Any:
    """Returns the last accumulator of `scan`, which here may also hold TensorArrays.

    With no slices it returns `initializer`, or raises ValueError if there is none.

    Example:
        >>> tfops.foldl(lambda number, digit: 10 * number + digit, torch.tensor([1, 2, 3]))
        tensor(123)
    """
    _nest.check_options("foldl", parallel_iterations, fn=fn)
    return _nest.run_loop(lambda: _accumulate("foldl", fn, elems, initializer, False), back_prop)


def foldr(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
) -> Any:
    """As `foldl`, from the last slice to the first. `fn` still takes the accumulator first.

    Example:
        >>> tfops.foldr(lambda number, digit: 10 * number + digit, torch.tensor([1, 2, 3]))
        tensor(321)
    """
    _nest.check_options("foldr", parallel_iterations, fn=fn)
    return _nest.run_loop(lambda: _accumulate("foldr", fn, elems, initializer, True), back_prop)


def _as_elements(op: str, elems: Any) -> tuple[Any, list[Tensor]]:
    """The structure of `elems`, and its tensors."""
    if not torch.compiler.is_dynamo_compiling():
        refuse_tracing(op, "the number of steps")
    values = _nest.leaves(elems)
    if isinstance(elems, (list, tuple)) and all(isinstance(v, (int, float)) for v in values):
        elems = as_tensor(op, "elems", elems)  # numbers cannot be sliced, so this is one tensor
        values = [elems]
    xs = _nest.tensors(op, "elems", _nest.as_leaves(op, "elems", values))
    if not xs or not all(x.ndim > 0 and holds(x.shape[0] == xs[0].shape[0]) for x in xs):
        raise ValueError(
            f"{op}: elems must be tensors with equal first dimensions, "
            f"got shapes {[list(x.shape) for x in xs]}"
        )
    return elems, xs


def _accumulate(
    op: str, fn: Callable[[Any, Any], Any], elems: Any, initializer: Any, reverse: bool
) -> Any:
    emits = op == "scan"
    elems, xs = _as_elements(op, elems)
    template = elems if initializer is None else initializer

    def step(state: State, slices: Slices) -> Stepped:
        def call_fn(old: State) -> State:
            result = fn(_nest.rebuild(template, old), _nest.rebuild(elems, variables(slices)))
            return _nest.next_state(op, "fn's result", template, old, result)

        new = take_step(call_fn, state)
        return new, new if emits else []

    state: State
    if initializer is not None:
        state = _first_state(op, initializer, xs)
    elif holds(xs[0].shape[0] > 0):
        first = [x[-1:] if reverse else x[:1] for x in xs]
        state = variables([_only_row(x) if emits else x[0] for x in first])
        xs = [x[:-1] if reverse else x[1:] for x in xs]
    elif emits:
        return _nest.rebuild(elems, [x.clone() for x in xs])
    else:
        raise ValueError(f"{op}: elems is empty, so pass an initializer")

    if not emits:
        return _nest.rebuild(template, _run(op, step, state, xs, reverse, False)[0])
    start = _nest.tensors(op, "initializer", state)
    if may_hold(xs[0].shape[0] > 0):
        rows = _run(op, step, state, xs, reverse, True)[1]
    else:
        rows = [_no_rows(leaf, xs) for leaf in start]
    if initializer is None:
        pairs = zip(first, rows, strict=True)
        rows = [join(torch.cat, [rest, row] if reverse else [row, rest]) for row, rest in pairs]
    return _nest.rebuild(template, rows)


def _with_outputs(
    op: str, fn: Callable[[Any, Any], Any], elems: Any, initializer: Any, reverse: bool
) -> Any:
    if initializer is None:
        raise ValueError(f"{op}: with_outputs needs an initializer, got None")
    elems, xs = _as_elements(op, elems)

    def step(state: State, slices: Slices) -> Stepped:
        emitted: Any = []

        def call_fn(old: State) -> State:
            result = fn(_nest.rebuild(initializer, old), _nest.rebuild(elems, variables(slices)))
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise ValueError(f"{op}: with_outputs needs fn to return (accumulator, outputs)")
            emitted.append(result[1])
            return _nest.next_state(op, "fn's accumulator", initializer, old, result[0])

        return take_step(call_fn, state), emitted[0]

    last, rows = _run(op, step, _first_state(op, initializer, xs), xs, reverse, True)
    return _nest.rebuild(initializer, last), rows


def _first_state(op: str, initializer: Any, xs: list[Tensor]) -> State:
    values = _nest.leaves(initializer)
    return variables([_nest.number_like(op, "initializer", value, xs[0]) for value in values])


def _run(
    op: str, step: Step, state: State, xs: list[Tensor], reverse: bool, emits: bool
) -> Stepped:
    if not may_hold(xs[0].shape[0] > 0):
        if not emits:
            return state, None
        with torch.no_grad():
            sample = step(state, [x.new_zeros(x.shape[1:]) for x in xs])[1]
        return state, _nest.rebuild(sample, [_no_rows(leaf, xs) for leaf in _nest.leaves(sample)])
    # The loop operator has no rules for the transforms, so under one a graph holds every step.
    if tracing.is_compiling() and not tracing.is_transformed():
        return compile_or_warn(op, lambda: _compiled.run_scan(op, step, state, xs, reverse))

    # One unbind has one backward pass, where indexing would fill a whole gradient at each step.
    steps = list(zip(*[x.unbind() for x in xs], strict=True))
    template = None
    rows: list[list[Tensor]] = []
    for slices in reversed(steps) if reverse else steps:
        state, emitted = step(state, list(slices))
        if emits:
            template = emitted if not rows else template
            # Copied now, since a later step may change its accumulator in place.
            leaves = _nest.tensors(
                op, "fn's result", _nest.match(op, "fn's result", template, emitted)
            )
            rows.append(copies(leaves))
    columns = zip(*(reversed(rows) if reverse else rows), strict=True)
    return state, _nest.rebuild(template, [_stack(op, column) for column in columns])


def _only_row(rows: Tensor) -> Tensor:
    """An exported program may be given no rows, although it was traced with some."""
    if tracing.is_compiling() and tracing.is_exporting():
        rows = torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))])
    return rows[0]


def _stack(op: str, rows: tuple[Tensor, ...]) -> Tensor:
    for index, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise ValueError(
                f"{op}: fn's results must have one shape, got {list(rows[0].shape)} for slice 0 "
                f"and {list(row.shape)} for slice {index}"
            )
    return join(torch.stack, rows)


def _no_rows(like: Tensor, xs: list[Tensor]) -> Tensor:
    """An empty stack of `like`, which depends on `xs` so that `backward` has a path to them."""
    rows = like.unsqueeze(0)[:0].clone()
    for x in xs:
        if x.is_floating_point() and like.is_floating_point():
            rows = rows + x.sum().to(like)
    return rows

"""Branches and loops. Each region becomes an inner function, which a helper calls."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from torch_tfops.convert._graph import Node, Region, ancestors, captures, has_effects, walk
from torch_tfops.convert._passes.checks import CHECKS
from torch_tfops.convert._recording import DEVICE, Value, helper, tfops, torch, unpack
from torch_tfops.convert._sizes import as_truth


@helper
def branch(index: Any, branches: list[Callable[..., Any]], dtypes: Any, *operands: Tensor) -> Any:
    """Calls `branches[index]`, or the last one if there is none such. False is 0, and true is 1."""
    if not isinstance(index, Tensor) and tfops.export.is_dynamic(index):
        # An `if` would keep only the example's branch.
        index = torch.full((), index, dtype=torch.int64)
    if not isinstance(index, Tensor):
        for place, function in enumerate(branches[:-1]):
            if index == place if place else not index:  # compiled, a symbolic False is not 0
                return function(*operands)
        return branches[-1](*operands)
    if len(branches) == 1:
        return branches[0](*operands)
    is_first = (index == 0).reshape(())

    def others(*operands: Tensor) -> Any:
        return branch(index.long() - 1, branches[1:], dtypes, *operands)

    if torch.compiler.is_compiling():
        return compiled_branch(is_first, [branches[0], others], dtypes, operands)
    if torch.func.debug_unwrap(is_first).ndim == 0:
        return branches[0](*operands) if is_first else others(*operands)
    # Under vmap both run. No gradient leaves the one that is not taken, since it may be NaN.
    firsts = branches[0](*[torch.where(is_first, x, x.detach()) for x in operands])
    seconds = others(*[torch.where(is_first, x.detach(), x) for x in operands])
    return tuple(torch.where(is_first, x, y) for x, y in zip(firsts, seconds, strict=True))


def compiled_branch(is_first: Tensor, branches: Any, dtypes: Any, operands: Any) -> Any:
    """`torch.cond` differentiates only branches that return fresh floats, with equal strides."""

    def as_floats(x: Tensor) -> Tensor:
        if x.is_floating_point() or x.is_complex():
            return x.clone(memory_format=torch.contiguous_format)
        return torch.stack([x.long() >> 32, x.long() & 0xFFFFFFFF], -1).double()

    def from_floats(x: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point or dtype.is_complex:
            return x
        return (x[..., 0].long() * 2**32 + x[..., 1].long()).to(dtype)

    def run(place: int) -> Any:
        return tuple(as_floats(x) for x in branches[place](*operands))

    operands = [as_floats(x) for x in operands]
    results = torch.cond(is_first, lambda: run(0), lambda: run(1))
    return tuple(from_floats(x, dtype) for x, dtype in zip(results, dtypes, strict=True))


@helper
def as_int(index: Tensor) -> int:
    """For branches that change a variable or return a list, of which just one may run."""
    number: Any = index.long().item() if isinstance(index, Tensor) else index
    if tfops.export.is_dynamic(number):
        raise NotImplementedError(
            "cannot export a branch that changes a variable or returns a list"
        )
    return int(number)


@helper
def scan(
    step: Callable[..., Any], steps: int, state: Any, sequences: Any, blank_rows: Any = None
) -> Any:
    """Repeats `state, row = step(*state, *slices)`. Returns the last state, then all rows.

    `blank_rows` has zeros like one step's rows, if their sizes are fixed. It spares a loop of no
    steps a trial step.
    """
    if blank_rows is not None and not tfops.export.is_dynamic(steps) and steps == 0:
        return *state, *[row.new_zeros((0, *row.shape)) for row in blank_rows]

    def body(old: Any, slices: Any) -> Any:
        results = step(*old, *slices[: len(sequences)])
        return results[: len(old)], results[len(old) :]

    elements = [x.narrow(0, 0, steps) for x in sequences] or [torch.arange(steps)]
    last, rows = tfops.scan(body, elements, list(state), with_outputs=True)
    return *last, *rows


def _finish(node: Node, call: Any) -> list[Any]:
    call.node.meta["is_effect"] = has_effects(node)
    return unpack(call, len(node.types))


def _step(builder: Any, region: Region, results: slice, *arguments: Any) -> Any:
    """Builds what `results` need, and the effects."""
    inner, wanted = set(region.nodes), region.results[results]
    effects = [] if results.stop == 1 else list(filter(has_effects, region.nodes))
    needed = ancestors([x.node for x in wanted] + effects, inner.__contains__)
    builder.inside(region, arguments, [node for node in region.nodes if node in needed])
    return builder.tensors(wanted)


def _branches(builder: Any, node: Node) -> list[Any]:
    values, [index] = builder.values, node.inputs
    known = values[index]
    if isinstance(known, Tensor):
        place = int(known != 0) if node.op == "_If" else int(known)
        taken = node.regions[place if 0 <= place < len(node.regions) else -1]
        builder.inside(taken, [])
        return [values[x] for x in taken.results]

    shared = dict.fromkeys(x for region in node.regions for x in captures(region))
    changes = any(x.is_effect and x.op not in CHECKS for y in node.regions for x in walk(y))
    must_choose = changes or any(x.dtype == "variant" for x in node.types)
    operands = [
        x
        for x in ([] if must_choose else shared)
        if isinstance(values[x], Value) and getattr(x.type.dtype, "is_floating_point", False)
    ]
    outside = builder.tensors(operands)

    def body(region: Region, *arguments: Any) -> Any:
        values.bind(operands, list(arguments))
        builder.inside(region, [])
        return builder.tensors(region.results)

    names = ["if_false", "if_true"] if node.op == "_If" else ["case"] * len(node.regions)
    functions = [
        builder.recorder.define(name, len(operands), functools.partial(body, region))
        for name, region in zip(names, node.regions, strict=True)
    ]
    values.bind(operands, list(outside))
    chosen = (
        as_truth(known.item()) if isinstance(known, np.ndarray) else builder.tensors([index])[0]
    )
    chosen = as_int(chosen) if must_choose else chosen
    dtypes = None if must_choose else [x.dtype for x in node.types]
    return _finish(node, branch(chosen, functions, dtypes, *outside))


def _while(builder: Any, node: Node) -> list[Any]:
    [region], define, count = node.regions, builder.recorder.define, len(node.inputs)
    first = builder.tensors(node.inputs)
    condition = define("condition", count, lambda *xs: _step(builder, region, slice(1), *xs)[0])
    body = define("body", count, functools.partial(_step, builder, region, slice(1, None)))
    limit = {}
    if any(x.node.attrs.get("_grows") for x in node.inputs) and "limit" in node.attrs:
        limit["maximum_iterations"] = node.attrs["limit"]
    return _finish(node, tfops.while_loop(condition, body, first, **limit))


def _scan(builder: Any, node: Node) -> list[Any]:
    [region], count = node.regions, node.attrs["state"]
    steps: Any = (
        None if builder.values[node.inputs[0]] is None else builder.values.numbers(node.inputs[0])
    )
    inputs = builder.tensors(node.inputs[1:])
    body = functools.partial(_step, builder, region, slice(None))
    step = builder.recorder.define("step", len(region.params), body)
    arguments = [step, steps, inputs[:count], inputs[count:]]
    rows: Any = node.types[count:]
    if all(x.shape is not None and None not in x.shape[1:] for x in rows):
        arguments.append(
            [torch.full([*shape[1:]], 0, dtype=dtype, device=DEVICE) for dtype, shape in rows]
        )
    return _finish(node, scan(*arguments))


BUILDERS = {"_If": _branches, "_Case": _branches, "_While": _while, "_Scan": _scan}

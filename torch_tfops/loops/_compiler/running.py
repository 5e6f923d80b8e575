"""Runs the loop from Python: in an exported program, or under a backend that compiles nothing."""

import itertools
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_tfops.loops._compiler import graphs, in_place
from torch_tfops.loops._compiler.call import Loop, isolated_fake_mode, operator
from torch_tfops.loops._compiler.in_place import Plan

_WRITES = re.compile("write|scatter|index_put|unstack")


def run(*args: Any) -> tuple[Tensor, ...]:
    """The operator's kernel. It runs below autograd, so it may overwrite its own carry."""
    loop = Loop.parse(*args)
    if not graphs.cached(loop, "writes", lambda: [_writes(loop.body)])[0]:
        return run_as_written(loop)
    if not loop.body.meta.get(graphs.IS_FUNCTIONAL):
        body = graphs.cached(loop, ("body", graphs.signature(loop)), lambda: _traced(loop))
        loop = loop._replace(body=body)
    with torch._C._DisableAutocast():  # the graph holds its casts
        return _run_in_place(*loop.arguments)


def run_as_written(loop: Loop) -> tuple[Tensor, ...]:
    return _run(loop, Plan(loop.body, [], []), ())


def _writes(body: GraphModule) -> bool:
    """Whether the body may write to an array. Only then is it worth a trace for each shape."""
    inner = [module for module in body.modules() if isinstance(module, GraphModule)]
    return any(_WRITES.search(str(node.target)) for m in inner for node in m.graph.nodes)


def _traced(loop: Loop) -> GraphModule:
    with isolated_fake_mode(loop.operands), torch.no_grad():
        return graphs.trace(loop.body, loop.fake_inputs())


def _run_in_place(*args: Any, owned: Collection[int] = ()) -> tuple[Tensor, ...]:
    loop = Loop.parse(*args)
    substitutes = {operator(): _run_in_place}
    plan = graphs.cached(loop, "plan", lambda: in_place.plan(loop, substitutes))
    return _run(loop, plan, owned)


def _run(loop: Loop, plan: Plan, owned: Collection[int]) -> tuple[Tensor, ...]:
    state = [
        _copy(x) if place in plan.changed and place not in owned else x
        for place, x in enumerate(loop.state)
    ]
    indices: Any = itertools.count() if loop.steps is None else range(loop.steps)
    emitted, sliced = [], [x.contiguous() for x in loop.sliced]
    for index in reversed(indices) if loop.reverse else indices:
        if loop.steps is None and not state[0]:
            break
        arguments = *map(Tensor.contiguous, state), *(x[index] for x in sliced), *loop.closed_over
        results = plan.step(*arguments)
        state = results[: len(state)]
        emitted.append(results[len(state) :])
    state = [
        x if place in plan.changed or place in owned else _copy(x) for place, x in enumerate(state)
    ]
    return *state, *_stacks(loop, emitted)


def _stacks(loop: Loop, emitted: list[Any]) -> list[Tensor]:
    if not emitted:
        emits = len(graphs.outputs_of(loop.body.graph)) > len(loop.state)
        rows = loop.fake_rows() if emits else ()
        return list(loop._replace(state=()).empty_results(rows, int))
    columns = list(zip(*emitted, strict=True))
    stacked, order = len(columns) - loop.joined, -1 if loop.reverse else 1
    with torch._C._DisableAutocast():
        stacks = [torch.stack(column[::order]) for column in columns[:stacked]]
        return [x.contiguous() for x in (*stacks, *map(torch.cat, columns[stacked:]))]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)

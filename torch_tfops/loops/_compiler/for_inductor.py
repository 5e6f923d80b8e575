"""Turns the loop into torch's `while_loop` for Inductor, with a carry that changes in place.

A scan gets a step counter, which picks its slices. The emitted rows go into the blocks of
`stacks.py`, which join the carry. Carries that no step changes become closed-over inputs.
"""

import itertools
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_tfops._torch import lazy, patches
from torch_tfops._torch.rewriting import value
from torch_tfops._torch.tracing import is_known, pytree
from torch_tfops.loops._compiler import in_place, inductor_patches, products
from torch_tfops.loops._compiler.call import NAME, Loop, loop_at, operator
from torch_tfops.loops._compiler.graphs import add_call
from torch_tfops.loops._compiler.stacks import Stacks

aten = torch.ops.aten

IS_BODY = "tfops_is_loop_body"  # in the `meta` of a graph
# What a step computes in place of an op. Each takes the op's arguments.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {}

# The coefficients of x**15 down to x**3 in tanh's series: enough for float32 where |x| < 1/2.
_TANH_SERIES = (
    *(-929569 / 638512875, 21844 / 6081075, -1382 / 155925),
    *(62 / 2835, -17 / 315, 2 / 15, -1 / 3),
)


def install() -> str:
    """Returns "", or why Inductor cannot compile our loops."""
    return _add_pass() or inductor_patches.patch_cond() or inductor_patches.patch_while_loop()


def prepare_graph_of(fake: Tensor) -> None:
    inductor_patches.mark_graph_of(fake)
    if "torch._inductor.compile_fx" in sys.modules:
        install()


@patches.extends("loops in Inductor")
def _add_pass(passes: list[Any]) -> list[Any]:
    """Our pass comes last, since the passes before it need a graph without writes."""
    passes.append(SimpleNamespace(apply=_lower_loops))
    return passes


def _lower_loops(graph: Graph) -> int:
    # An inner loop is lowered with the outer one, whose carry it may then write to.
    if graph.owning_module is not None and graph.owning_module.meta.get(IS_BODY):
        warnings.filterwarnings("ignore", f"Please add support for subgraph args .* {NAME}")
        return 0
    nodes = graph.find_nodes(op="call_function", target=operator())
    if nodes and (reason := install()):
        raise lazy.MissingNameError(reason)
    for node in nodes:
        _lower(node)
    return len(nodes)


def _nodes_of_symbols(user: Node, values: Any) -> list[Node]:
    """For each symbolic size in `values`, a node before `user` whose value is just that symbol."""
    from torch.fx.experimental.symbolic_shapes import free_symbols  # slow to import

    missing, found = set(free_symbols(values)), []
    for node in itertools.takewhile(lambda x: missing and x is not user, list(user.graph.nodes)):
        fake = node.meta.get("val")
        sizes: Any = [(None, None, fake)]
        if isinstance(fake, Tensor):
            sizes = [(aten.sym_size.int, *pair) for pair in enumerate(fake.shape)]
            sizes += [(aten.sym_stride.int, *pair) for pair in enumerate(fake.stride())]
        for op, dim, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr in missing:
                missing.remove(size.node.expr)
                with user.graph.inserting_before(user):
                    found.append(add_call(user.graph, size, op, node, dim) if op else node)
    return found


def _lower(node: Node) -> None:
    from torch.fx.experimental.symbolic_shapes import rebind_unbacked

    loop = loop_at(node)
    assert loop is not None
    given = [x for x in node.args[1:] if isinstance(x, Node)]
    symbols = _nodes_of_symbols(node, [value(x) for x in given])
    used = {user.args[1] for user in node.users}
    results: list[Tensor] = []

    def lowered(*values: Any) -> list[Tensor]:
        found = dict(zip(given, values, strict=False))
        args = torch.fx.node.map_arg(node.args[1:], found.__getitem__)
        results[:] = _as_while(values[len(given) :], loop.body, *args, used=used)
        return results * 2  # or `replace_by_example` would take a list of one for a tensor

    fake_mode = lazy.V.fake_mode
    fake_mode.allow_scalar_outputs = True  # which only fullgraph would set
    with fake_mode, torch.no_grad(), torch._C._DisableAutocast():
        match = lazy.CallFunctionVarArgs(operator()).match(node)
        match.replace_by_example(lowered, given + symbols, run_functional_passes=False)
    rebind_unbacked(fake_mode.shape_env, node, tuple(results))


def _put(base: Tensor, indices: Sequence[Any], rows: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put_`. With one index, it avoids Inductor's slow atomic adds by a read and a write."""
    if accumulate and all(
        x is None or (is_known(x.numel() == 1) and x.dtype != torch.bool) for x in indices
    ):
        rows, accumulate = aten.index(base, indices) + rows, False
    return aten.index_put_(base, indices, rows, accumulate)


def _tanh(x: Tensor) -> Tensor:
    """Within 2 units in the last place. Inductor's own takes as long as an RNN's matrix product."""
    if x.dtype != torch.float32 or not x.is_cpu:
        return x.tanh()
    square, decay = x * x, (-2 * x.abs()).exp()
    series = _TANH_SERIES[0] * square
    for term in _TANH_SERIES[1:]:
        series = (series + term) * square
    far = 1 - 2 * decay / (1 + decay)
    return torch.where(square < 0.25, x * (1 + series), torch.where(x < 0, -far, far))


SUBSTITUTES.update({aten.index_put_.default: _put, aten.tanh.default: _tanh})
SUBSTITUTES.update({aten.mm.default: products.mm, aten.addmm.default: products.addmm})


def _as_while(
    symbols: Sequence[Any], *args: Any, owned: Collection[int] = (), used: Any = None
) -> list[Tensor]:
    loop = Loop.parse(*args)

    def inner_loop(*args: Any, owned: Collection[int] = ()) -> list[Tensor]:
        return _as_while(symbols, *args, owned=owned)

    plan = in_place.plan(loop, {**SUBSTITUTES, operator(): inner_loop})
    count, samples = len(loop.state), loop.fake_rows()
    kept = [place for place in range(len(samples)) if used is None or count + place in used]
    writer = Stacks(loop, samples, kept)
    moving = [place for place in range(count) if place not in plan.unchanged]
    state = {
        place: x if place in owned else x.clone(memory_format=torch.contiguous_format)
        for place, x in enumerate(loop.state)
        if place in moving
    }
    fixed = {place: loop.state[place].contiguous() for place in plan.unchanged}
    # Each carried tensor adds time to every step, so a loop has only the counters that it needs.
    start: dict[str, Any] = {"goes": [], "state": state, "step": [], **writer.start}
    limit = None
    if loop.steps is not None:
        limit = torch.full((), loop.steps, dtype=torch.int64, device="cpu")
        start["goes"] = [limit > 0]
    elif 0 not in moving:
        start["goes"] = [loop.state[0].clone()]
    if limit is not None or samples:
        start["step"] = [torch.zeros((), dtype=torch.int64, device="cpu")]
    outer = fixed, loop.sliced, loop.closed_over, limit, writer.shelf

    def step(old: dict[str, Any], *outer: Any) -> dict[str, Any]:
        fixed, sliced, closed_over, limit, shelf = outer
        [index] = [(limit - 1 - x if loop.reverse else x)[None] for x in old["step"]] or [None]
        rows = [aten._unsafe_index(x, [index.to(x.device)]).squeeze(0).contiguous() for x in sliced]
        results = plan.step(*map((old["state"] | fixed).get, range(count)), *rows, *closed_over)
        done = [x + 1 for x in old["step"]]
        return {
            "goes": old["goes"] if limit is None else [done[0] < limit],
            "state": {place: results[place] for place in moving},
            "step": done,
            **writer.write(old, index, shelf, results[count:]),
        }

    changed = [state[place] for place in plan.changed] + list(writer.start["blocks"].values())
    end = _while(step, start, outer, symbols, changed)
    last = end["state"] | {p: x if p in owned else x.clone() for p, x in fixed.items()}
    return [*map(last.get, range(count)), *writer.finish(end)]


def _while(
    step: Callable[..., Any], start: Any, outer: Any, symbols: Sequence[Any], changed: list[Tensor]
) -> Any:
    """Torch's `while_loop` on pytrees. It runs while the carry's first leaf is true.

    `step` writes to the `changed` tensors in place, so only the other carries are copied.
    """
    state, structure = pytree.tree_flatten(start)
    leaves, nest = pytree.tree_flatten(outer)
    places = [p for p, x in enumerate(leaves) if isinstance(x, (Tensor, torch.SymInt))]
    order = sorted(range(len(state)), key=lambda place: any(state[place] is x for x in changed))
    copied = len(state) - len(changed)

    def as_nest(tensors: Sequence[Tensor]) -> Any:
        return structure.unflatten([tensors[order.index(place)] for place in range(len(order))])

    def body(*args: Any) -> tuple[Tensor, ...]:
        for tensor in args[copied : len(state)]:
            tensor.copy_(tensor)  # the mark that `inductor_patches.py` looks for
        given = dict(zip(places, args[len(state) :], strict=False))
        closed_over = nest.unflatten([given.get(p, x) for p, x in enumerate(leaves)])
        results = structure.flatten_up_to(step(as_nest(args), *closed_over))
        new = [results[place] for place in order]
        copies = [x.clone(memory_format=torch.contiguous_format) for x in new[:copied]]
        return *copies, *new[copied:]

    first = tuple(state[place] for place in order)
    operands = *(leaves[place] for place in places), *symbols
    return as_nest(torch.ops.higher_order.while_loop(lambda goes, *_: goes, body, first, operands))

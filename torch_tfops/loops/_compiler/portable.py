"""The loop on torch's own `while_loop` and `scan`, for a program that must do without us."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_tfops._torch import patches
from torch_tfops._torch.tracing import is_known, is_static
from torch_tfops.loops._compiler import graphs
from torch_tfops.loops._compiler.call import Loop, operator
from torch_tfops.loops._compiler.effects import effects_of_loop

_OPS = torch.ops.higher_order
# Earlier, scan lost the gradient of state that starts without one, or failed on aliases.
_SCAN_DIFFERENTIATES = torch.__version__ >= "2.13"

Tensors = Sequence[Tensor]


def portable(loop: Loop, keeps_gradients: bool) -> tuple[Tensor, ...]:
    _allow_nested_loops_in_onnx()
    if not keeps_gradients:  # or ONNX export would trace torch's derivative, and meet its faults
        loop = loop.on([x.detach() if isinstance(x, Tensor) else x for x in loop.operands])
    dense = [x.contiguous() if isinstance(x, Tensor) else x for x in loop.closed_over]
    closed_over = _without_aliases(dense if keeps_gradients else loop.closed_over)
    loop = loop._replace(body=_with_simple_writes(loop), closed_over=closed_over)
    if loop.steps is None:
        return _while(loop, keeps_gradients)
    if not is_known(loop.steps > 0) or (keeps_gradients and not _scan_differentiates(loop)):
        return _scan_by_while(loop, keeps_gradients)
    if is_static(loop.steps) or keeps_gradients:
        return _scan(loop, keeps_gradients)
    return _scan_unless_empty(loop)


@patches.wraps("nested loops in ONNX")
def _allow_nested_loops_in_onnx(add_imports: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """The exporter makes each subgraph a function, in a domain whose version means nothing.

    It gives that domain one version in a function that holds a loop, and another in one that holds
    only a branch or a scan. It then refuses to inline them together.
    """
    add_imports(model, *args, **kwargs)
    domains = {function.domain for function in model.functions.values()}
    for function in model.functions.values():
        for domain in domains.intersection(function.opset_imports):
            function.opset_imports[domain] = model.opset_imports[domain]


def _with_simple_writes(loop: Loop) -> GraphModule:
    """The body, in a form whose changes in place torch's loops can take.

    They fail on an op that changes a list of tensors. And they get other strides than the body was
    traced with, so a `reshape` that gave it a copy to change might give a view of an input.
    """

    def write_by_copies(name: str, tensors: Tensors, *args: Any, **kwargs: Any) -> None:
        results = getattr(torch.ops.aten, name)(tensors, *args, **kwargs)
        for tensor, result in zip(tensors, results, strict=True):
            tensor.copy_(result)

    graph, copies = graphs.copy_of(loop.body)
    effects = functools.cache(lambda: effects_of_loop(loop))
    for old, node in copies.items():
        if found := re.fullmatch(r"aten\.(_foreach_\w+)_\.\w+", str(node.target)):
            node.target, node.args = write_by_copies, (found[1], *node.args)
        elif re.match(r"aten\.(reshape|flatten|contiguous|ravel)", str(node.target)):
            memory = effects().memory[old]
            if memory in effects().written and memory != effects().memory[old.all_input_nodes[0]]:
                with graph.inserting_before(node):
                    node.update_arg(0, graph.call_function(torch.clone, node.args[:1]))
    return GraphModule(loop.body, graph)


def _scan_differentiates(loop: Loop) -> bool:
    modules = [x for x in loop.body.modules() if isinstance(x, GraphModule)]
    is_outer = any(node.target is operator() for x in modules for node in x.graph.nodes)
    if not _SCAN_DIFFERENTIATES or is_outer or any(map(_is_complex, loop.sliced)):
        return False
    # Scan's derivative cannot save a symbolic size from a step, so `_while` is safer with those.
    # But that refuses a random body, for which scan is the only choice.
    sizes = [n for x in loop.operands for n in (x.shape if isinstance(x, Tensor) else [x])]
    return all(map(is_static, sizes)) or graphs.is_random(loop.body)


def _without_aliases(values: Sequence[Any]) -> list[Any]:
    def shares(x: Any, other: Any) -> bool:
        are_tensors = isinstance(x, Tensor) and isinstance(other, Tensor)
        is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
        return are_tensors and is_alias_of(x.from_functional(), other.from_functional())

    return [x.clone() if any(shares(x, y) for y in values[:p]) else x for p, x in enumerate(values)]


def _copies(tensors: Tensors) -> tuple[Tensor, ...]:
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)


def _with_dense_gradients(values: Sequence[Any]) -> list[Any]:
    """Torch's backward loops and branches need every gradient to have the same strides each time.

    So each value goes through a `select`, whose gradient is a new, contiguous tensor.
    """
    return [
        x.unsqueeze(0).select(0, 0) if isinstance(x, Tensor) and x.is_floating_point() else x
        for x in values
    ]


def _while(loop: Loop, keeps_gradients: bool, source: GraphModule | None = None) -> Any:
    """Calls torch's `while_loop`, and avoids two faults that give wrong results silently.

    It passes no gradient between steps through a carry that starts without one, so `_tied` makes
    each float carry depend on every operand. And if it takes no step, it still differentiates one,
    and AOTInductor reuses the memory of its results. So a `cond` skips such a loop.
    """
    count = len(loop.state)

    def step(*args: Any) -> Tensors:
        return _copies(loop.body(*(_with_dense_gradients(args) if keeps_gradients else args)))

    def run(state: Tensors, closed_over: Sequence[Any]) -> Any:
        return _OPS.while_loop(lambda goes, *_: goes.clone(), step, _copies(state), (*closed_over,))

    if keeps_gradients and any(map(_is_complex, loop.operands)):
        return tuple(_while_on_pairs(loop, source or loop.body))
    if not keeps_gradients or not any(x.is_floating_point() for x in loop.state):
        operands = [x.detach() if isinstance(x, Tensor) else x for x in loop.operands]
        return _OPS.cond(
            loop.state[0],
            lambda *args: tuple(run(args[:count], args[count:])),
            lambda *args: _copies(args[:count]),
            (*_copies(operands[:count]), *operands[count:]),
        )
    if graphs.is_random(source or loop.body):
        raise NotImplementedError(
            "lower: torch cannot differentiate a while_loop that draws random numbers. Pass "
            "differentiable=False."
        )

    def taken(*operands: Any) -> Any:
        dense = _with_dense_gradients(operands)
        return tuple(map(_as_floats, run(_tied(dense[:count], dense), dense[count:])))

    def skipped(*operands: Any) -> Any:
        return tuple(map(_as_floats, _with_dense_gradients(operands[:count])))

    end = _OPS.cond(loop.state[0], taken, skipped, (*_copies(loop.state), *loop.closed_over))
    return tuple(map(_from_floats, end, loop.state))


def _while_on_pairs(loop: Loop, source: GraphModule) -> list[Tensor]:
    """Torch's loop does not differentiate complex numbers."""

    def encode(values: Sequence[Any]) -> list[Any]:
        return [_as_floats(x) if _is_complex(x) else x for x in values]

    def decode(values: Sequence[Any]) -> list[Any]:
        pairs = zip(values, loop.operands, strict=False)
        return [_from_floats(x, like) if _is_complex(like) else x for x, like in pairs]

    on_pairs = loop._replace(body=lambda *args: encode(loop.body(*decode(args))))
    return decode(_while(on_pairs.on(encode(loop.operands)), True, source))


def _is_complex(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def _tied(state: Tensors, operands: Sequence[Any]) -> list[Tensor]:
    """`state` less an empty sum of each operand: the same values, but they require a gradient."""
    floats = [x for x in operands if isinstance(x, Tensor) and x.is_floating_point()]
    zero = sum(x.unsqueeze(0)[:0].sum().to(floats[0]) for x in floats)
    return [x - torch.as_tensor(zero).to(x) if x.is_floating_point() else x for x in state]


def _scan(loop: Loop, keeps_gradients: bool) -> tuple[Tensor, ...]:
    count = len(loop.state)
    encode: Callable[..., Tensor] = _as_floats if keeps_gradients else lambda x: _copies([x])[0]
    decode: Callable[..., Tensor] = _from_floats if keeps_gradients else lambda x, _: x

    # Torch's scan needs some state, and its derivative needs some rows.
    def step(spare: Tensor, *args: Any) -> list[Tensor]:
        given = _with_dense_gradients(args) if keeps_gradients else args
        results = loop.body(*map(decode, given[:count], loop.state), *given[count:])
        return [spare.clone(), *map(encode, results), spare.clone()]

    first = [torch.zeros((), device=loop.sliced[0].device), *map(encode, loop.state)]
    sliced = _copies([x.flip(0) if loop.reverse else x for x in loop.sliced])
    end = _OPS.scan(step, first, list(sliced), tuple(loop.closed_over))[1:-1]
    end = list(map(decode, end, [*loop.state, *loop.fake_rows()]))
    return *end[:count], *(x.flip(0) if loop.reverse else x for x in end[count:])


def _scan_unless_empty(loop: Loop) -> tuple[Tensor, ...]:
    """Torch takes a dynamic length to be positive, and ONNX Runtime's Scan fails if it is not."""
    rows = loop.fake_rows()

    def skipped(*operands: Any) -> Tensors:
        given = loop.on(operands)
        return *_copies(given.state), *(_zero_rows(given.sliced[0], row) for row in rows)

    has_rows = torch.full((), loop.steps, dtype=torch.int64, device="cpu") > 0
    operands = *_copies([*loop.state, *loop.sliced]), *loop.closed_over
    return tuple(_OPS.cond(has_rows, lambda *x: _scan(loop.on(x), False), skipped, operands))


def _zero_rows(sliced: Tensor, row: Tensor) -> Tensor:
    """Zeros like `row`, stacked to the length of `sliced`.

    That length is taken from the tensor, since a symbolic n - 1 is negative where n is 0.
    """
    column = torch.zeros_like(sliced, dtype=torch.float32).unsqueeze(-1)
    column = column.sum(list(range(1, column.ndim)))[(..., *[None] * row.ndim)]
    return (column + column.new_zeros(row.shape)).to(row.device, row.dtype)


def _scan_by_while(loop: Loop, keeps_gradients: bool) -> tuple[Tensor, ...]:
    """The same results from carried buffers, at a cost that is quadratic in the steps."""
    count, device = len(loop.state), loop.sliced[0].device
    stacks = [_zero_rows(loop.sliced[0], row) for row in loop.fake_rows()]
    limit = torch.full((), loop.steps, dtype=torch.int64, device=device)

    def step(_: Tensor, done: Tensor, *args: Any) -> list[Tensor]:
        state, old, (limit, *rest) = args[:count], args[count:split], args[split:]
        index = (limit - 1 - done if loop.reverse else done).unsqueeze(0)
        slices = [x.index_select(0, index).squeeze(0) for x in rest[: len(loop.sliced)]]
        results = loop.body(*state, *slices, *rest[len(loop.sliced) :])
        rows = [row.unsqueeze(0) for row in results[count:]]
        new = [stack.index_put((index,), row) for stack, row in zip(old, rows, strict=True)]
        return [done + 1 < limit, done + 1, *results[:count], *new]

    split = count + len(stacks)
    state = limit > 0, torch.zeros_like(limit), *loop.state, *stacks
    closed_over = limit, *_copies(loop.sliced), *loop.closed_over
    return _while(Loop(step, None, state, (), closed_over), keeps_gradients, loop.body)[2:]


def _as_floats(tensor: Tensor) -> Tensor:
    """An exact copy in floats. Torch cannot differentiate a branch or scan of other dtypes."""
    if tensor.is_floating_point():
        return _copies([tensor])[0]
    if tensor.is_complex():
        return torch.stack([tensor.real, tensor.imag], -1)
    high = tensor.long().div(2**32, rounding_mode="floor")
    return torch.stack([high, tensor.long() - high * 2**32], -1).double()


def _from_floats(floats: Tensor, like: Tensor) -> Tensor:
    if like.is_floating_point():
        return floats
    if like.is_complex():
        return torch.complex(floats[..., 0], floats[..., 1])
    return (floats[..., 0].long() * 2**32 + floats[..., 1].long()).to(like.dtype)

"""Mends the faults of Inductor's that our loops run into, in the graphs that hold one."""

import functools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_tfops._torch import lazy

# A compilation has one shape environment, from Dynamo to the backward graph.
_WITH_OUR_LOOPS: weakref.WeakSet[Any] = weakref.WeakSet()


def mend_graph_of(fake: Tensor) -> None:
    if isinstance(fake, lazy.FakeTensor) and fake.fake_mode.shape_env is not None:
        _WITH_OUR_LOOPS.add(fake.fake_mode.shape_env)
        if "torch._inductor.compile_fx" in sys.modules:
            _install()


@functools.cache
def _install() -> None:
    ops = torch.ops.higher_order
    lazy.lowerings[ops.cond] = functools.partial(_with_traced_strides, lazy.lowerings[ops.cond])
    lazy.lowerings[ops.while_loop] = functools.partial(_with_writes, lazy.lowerings[ops.while_loop])
    scans = lazy.CallFunctionVarArgs(ops.scan)
    lazy.register_graph_pattern(scans, _holds_our_loops, pass_dict=lazy.post_grad_passes[0])(
        _prepare_scan
    )


def _holds_our_loops(*_: Any) -> bool:
    return lazy.V.fake_mode.shape_env in _WITH_OUR_LOOPS


def _with_traced_strides(lower: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    """Inductor may store an operand in another order than the one its branches were built for.

    A transposed loop variable then fails an assertion under `torch.compile`, and is silently
    misread in an AOTInductor package.
    """
    if _holds_our_loops():
        donate_no_buffers()
        restride = functools.partial(lazy.ExternKernel.require_exact_strides, allow_padding=False)
        operands = [
            restride(x, node.meta["val"].stride()) if isinstance(x, lazy.TensorBox) else x
            for x, node in zip(operands, lazy.V.graph.current_node.args[-1], strict=True)
        ]
    return lower(pred, true_fn, false_fn, operands)


def _with_writes(lower: Any, cond: Any, body: Any, state: Any, closed_over: Any) -> Any:
    """Takes the state that our loop writes in place out of what it carries. That is the last.

    Inductor mixes up such state, misses the writes of an inner loop, and may reuse its memory.
    """
    graph, module = lazy.V.graph, body.graph_module
    marks = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    kept = len(state) - sum(mark.args[0] is mark.args[1] for mark in marks)
    if not _holds_our_loops():
        return lower(cond, body, state, closed_over)
    node, end, written = graph.current_node, module.graph.output_node(), state[kept:]
    end.args = (end.args[0][:kept],)
    module.recompile()
    node.args = *node.args[:2], node.args[2][:kept], (*node.args[2][kept:], *node.args[3])
    for tensor in written:
        tensor.realize()
        graph.mark_buffer_mutated(tensor.get_name())  # so that earlier reads come first
    results = lower(cond, body, state[:kept], (*written, *closed_over))
    loop = next(op for op in reversed(graph.operations) if isinstance(op, lazy.ir.WhileLoop))
    # From C++, a loop that takes no step returns the very memory that it was given.
    graph.never_reuse_buffers.update(x.get_name() for x in loop.carried_inputs)
    for tensor, given in zip(written, loop.additional_inputs, strict=False):
        assert given.get_name() == tensor.get_name(), "the loop would write to a copy"
        layout = lazy.ir.NoneLayout(device=tensor.get_device())
        loop.mutation_outputs.append(lazy.ir.MutationOutput(layout, given, loop))
    return [*results, *written]


def _prepare_scan(match: Any, body: Node, init: Any, xs: Any, closed_over: Any) -> None:
    # Inductor's own form of a scan reads its counter with `item`, which only fullgraph allows.
    lazy.V.fake_mode.allow_scalar_outputs = True
    donate_no_buffers()
    _pass_symbols(match, body, init, xs, closed_over)


def _pass_symbols(match: Any, body: Node, init: Any, xs: Any, closed_over: Any) -> None:
    """Inductor allocates a scan's results from the symbols among its arguments.

    `torch.compile` passes them all. Export passes none, and the build would stop with a KeyError.
    """
    scan, module = match.output_node(), getattr(match.graph.owning_module, str(body.target))
    values = [arg.meta["val"] if isinstance(arg, Node) else arg for arg in closed_over]
    given = {_expression(size) for size in [*values, xs[0].meta["val"].shape[0]]}
    for source in nodes_of_symbols(scan, scan.meta["val"][len(init) :]):
        if _expression(size := source.meta["val"]) not in given:
            scan.update_arg(3, (*scan.args[3], source))
            with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
                module.graph.placeholder(f"size_{size}").meta["val"] = size
            module.recompile()


def nodes_of_symbols(user: Node, values: Any) -> list[Node]:
    """For each symbol in `values`, a node before `user` that is just that symbol."""
    from torch.fx.experimental.symbolic_shapes import free_symbols  # slow to import

    missing, found = set(free_symbols(values)), []
    for node in list(user.graph.nodes):
        if node is user or not missing:
            break
        value = node.meta.get("val")
        is_tensor = isinstance(value, Tensor)
        for dim, size in enumerate([*value.shape, *value.stride()] if is_tensor else [value]):
            if _expression(size) in missing:
                missing.remove(_expression(size))
                found.append(_size_of(node, dim, size, user) if is_tensor else node)
    return found


def _size_of(tensor: Node, dim: int, size: Any, user: Node) -> Node:
    """The strides count on from the sizes."""
    is_stride, dim = divmod(dim, tensor.meta["val"].ndim)
    op = torch.ops.aten.sym_stride.int if is_stride else torch.ops.aten.sym_size.int
    with user.graph.inserting_before(user):
        node = user.graph.call_function(op, (tensor, dim))
    node.meta["val"] = size
    return node


def donate_no_buffers() -> None:
    """Inductor applies the positions of a backward graph's donated inputs to its subgraphs too.

    A loop body then overwrites inputs that are still needed, and gradients are silently wrong.
    """
    if torch.__version__ >= "2.15":
        return
    context = lazy.TracingContext.try_get()
    if context is not None and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
        context.fw_metadata.bw_donated_idxs = []


def _expression(value: Any) -> Any:
    return value.node.expr if isinstance(value, torch.SymInt) else None

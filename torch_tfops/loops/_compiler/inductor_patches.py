"""Works around faults in Inductor's lowerings of `cond` and `while_loop`, in graphs with our loops.

Other graphs reach torch's lowerings with their arguments as they came.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch import lazy, patches

# A compilation has one shape environment, from Dynamo to the backward graph.
_WITH_OUR_LOOPS: weakref.WeakSet[Any] = weakref.WeakSet()


def mark_graph_of(fake: Tensor) -> None:
    if isinstance(fake, lazy.FakeTensor) and fake.fake_mode.shape_env is not None:
        _WITH_OUR_LOOPS.add(fake.fake_mode.shape_env)


@patches.wraps("cond strides")
def patch_cond(lower: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor may store an operand with other strides than its branches were traced with.

    A transposed loop variable then fails an assertion under `torch.compile`, and is silently
    misread in an AOTInductor package.
    """
    if lazy.V.fake_mode.shape_env not in _WITH_OUR_LOOPS:
        return lower(*args, **kwargs)
    donate_no_buffers()
    pred, true_fn, false_fn, operands, *rest = args
    operands = [
        lazy.require_exact_strides(x, node.meta["val"].stride(), allow_padding=False)
        if isinstance(x, lazy.TensorBox)
        else x
        for x, node in zip(operands, lazy.V.graph.current_node.args[3], strict=True)
    ]
    return lower(pred, true_fn, false_fn, operands, *rest, **kwargs)


@patches.wraps("while_loop writes")
def patch_while_loop(lower: Any, *args: Any, **kwargs: Any) -> Any:
    """Passes the tensors that our body writes in place as closed-over inputs, and not as carry.

    Inductor would mix such a carry up, miss the writes of an inner loop, and reuse its memory.
    `for_inductor.py` puts those tensors last, and marks each with `x.copy_(x)`.
    """
    if lazy.V.fake_mode.shape_env not in _WITH_OUR_LOOPS:
        return lower(*args, **kwargs)
    donate_no_buffers()
    cond, body, carry, closed_over, *rest = args
    graph, module = lazy.V.graph, body.graph_module
    marks = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    kept = len(carry) - sum(mark.args[0] is mark.args[1] for mark in marks)
    node, end, written = graph.current_node, module.graph.output_node(), carry[kept:]
    end.args = (end.args[0][:kept],)
    module.recompile()
    node.args = *node.args[:2], node.args[2][:kept], (*node.args[2][kept:], *node.args[3])
    for tensor in written:
        tensor.realize()
        graph.mark_buffer_mutated(tensor.get_name())  # so that earlier reads come first
    results = lower(cond, body, carry[:kept], (*written, *closed_over), *rest, **kwargs)
    loop = next(op for op in reversed(graph.operations) if isinstance(op, lazy.WhileLoop))
    # From C++, a loop that takes no step returns the very memory that it was given.
    graph.never_reuse_buffers.update(x.get_name() for x in loop.carried_inputs)
    for tensor, given in zip(written, loop.additional_inputs, strict=False):
        assert given.get_name() == tensor.get_name(), "the loop would write to a copy"
        layout = lazy.NoneLayout(device=tensor.get_device())
        loop.mutation_outputs.append(lazy.MutationOutput(layout, given, loop))
    return [*results, *written]


def donate_no_buffers() -> None:
    """Backward may overwrite the saved tensors that are donated to it, which it knows by position.

    Before torch 2.15, Inductor applies those positions to the inputs of subgraphs too. A loop body
    then overwrites inputs that are still needed, and gradients are silently wrong.
    """
    context = lazy.TracingContext.try_get()
    if torch.__version__ < "2.15" and context is not None and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = context.fw_metadata.bw_donated_idxs and []

"""Compares a call on DTensors with the same call in one process, and counts what ranks send."""

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers.op_table import is_differentiable, outputs, requiring_grad


class Traffic(TorchDispatchMode):
    """Lists the number of elements that this rank gives to each collective."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # to see the ops that it turns into
        if op.namespace in ("_c10d_functional", "_dtensor") and op._opname.startswith(
            ("all_", "reduce_", "broadcast", "shard_dim")
        ):
            self.sizes.append(args[0].numel())
        return op(*args, **(kwargs or {}))


def place(tensor, mesh, placements):
    """`placements` is one or a list, or None to leave the tensor plain."""
    if placements is None:
        return tensor
    placements = placements if isinstance(placements, list) else [placements]
    if placements == [Partial()]:  # two unequal terms with an exact sum
        term = tensor * (2 if mesh.get_local_rank() else -1)
        return DTensor.from_local(term, mesh, placements)
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def ramp(like):
    values = torch.arange(like.numel()) % 7 - 2.0
    return values.reshape(like.shape).to(like.dtype)


def derivatives(function, args, order, upstream=None):
    """The results, their gradients, the gradients of those, and so on."""
    args = requiring_grad(args)
    inputs = list(filter(is_differentiable, args))
    found = [list(outputs(function(*args)))]
    for remaining in reversed(range(order)):
        outs = [out for out in found[-1] if out is not None and out.requires_grad]
        if not outs:
            break
        seeds = [_seed(out, upstream) for out in outs]
        options = {"create_graph": remaining > 0, "allow_unused": True}
        found.append(list(torch.autograd.grad(outs, inputs, seeds, **options)))
    return inputs, found


def _seed(out, placements):
    if not isinstance(out, DTensor):
        return ramp(out)
    own = [Replicate() if x.is_partial() else x for x in out.placements]
    return place(ramp(out), out.device_mesh, placements or own)


def check(mesh, function, args, placements, order=1, upstream=None, sharded=None, **tolerance):
    """`placements` has an entry for each of the first arguments. Returns what this rank sent."""
    pairs = zip(args, [*placements, *[None] * len(args)], strict=False)
    placed = [place(arg, mesh, placement) for arg, placement in pairs]
    with Traffic() as traffic:
        inputs, found = derivatives(sharded or function, placed, order, upstream)
    expected = derivatives(function, args, order)[1]
    for grads in found[1:]:
        for arg, grad in zip(inputs, grads, strict=True):
            assert grad is None or isinstance(grad, DTensor) == isinstance(arg, DTensor)
    found = [[whole(tensor) for tensor in level] for level in found]
    context = f"with placements {placements}: "
    assert_close(found, expected, equal_nan=True, msg=lambda text: context + text, **tolerance)
    return traffic.sizes

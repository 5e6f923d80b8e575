"""The three steps from a public op with a DTensor to a kernel with local tensors.

1. The op makes its local tensors replicated DTensors, since torch's ops refuse a mixture, and adds
   up Partial ones.
2. A primitive moves its arguments to where its rule wants them. Autograd sees that, so backward
   finds the saved tensors in place, and a gradient goes back to the placements of its argument.
3. Below autograd, the rule runs on the local parts.

`torch.func` hides a DTensor in a wrapper, and there the last step moves the arguments by itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from torch_tfops._dtensor.placement import Placed, mesh_of
from torch_tfops._dtensor.rules import COMPOSITES, RULES
from torch_tfops._torch import dtensor, tracing
from torch_tfops._torch.autograd import Op
from torch_tfops._torch.dtensor import Placements
from torch_tfops._torch.tracing import is_in_func_transform


def with_dtensors_only(
    args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    values = [*args, *kwargs.values()]
    if not is_in_func_transform():
        mesh = mesh_of(values)
        # Autograd cannot see that a local tensor changed after the DTensor around it was saved.
        copies = tracing.may_be_differentiated(*(x for x in values if isinstance(x, Tensor)))
        for position, value in enumerate(values):
            if isinstance(value, DTensor):
                if _summed(value) != value.placements:
                    values[position] = _Move.apply(value, mesh, _summed(value))
            elif isinstance(value, Tensor):
                value = value.clone() if copies else value
                values[position] = _Move.apply(value, mesh, _everywhere(mesh))
    return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))


def with_rule_placements(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    if is_in_func_transform():
        return args
    shards, moved = Placed(RULES[op].sharding(*args), args), list(args)
    for position, (arg, names) in enumerate(zip(args, shards.names, strict=True)):
        if isinstance(arg, Tensor) and not dtensor.is_placed(arg, shards.placements(names)):
            moved[position] = _Move.apply(arg, shards.mesh, shards.placements(names))
    return moved


def on_whole_tensors(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Runs `function` on every rank, with local tensors, and returns a replicated DTensor."""
    mesh = mesh_of(tensors)
    out = function(*(_Move.apply(tensor, mesh, None) for tensor in tensors))
    return _Move.apply(out, mesh, _everywhere(mesh))


def _decompose(_: type, op: Op, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
    return COMPOSITES[op](*args, **(kwargs or {}))


def _run(_: type, op: Op, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
    call, sharding, combine = RULES[op]
    shards = Placed(sharding(*args), args)
    parts = [
        shards.part(_as_dtensor(arg, shards.mesh), names) if isinstance(arg, Tensor) else arg
        for arg, names in zip(args, shards.names, strict=True)
    ]
    out = combine(shards, *parts) if combine and shards.mesh_dims() else call(*parts)
    names = iter(shards.layout.results)
    if isinstance(out, Tensor):
        return shards.whole(out, next(names, ()), args[0])
    return tuple(shards.whole(part, next(names, ()), args[0]) for part in out)


class _Move(torch.autograd.Function):
    """Gives a tensor other placements, or with None makes it local. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh, target: Placements | None) -> Tensor:
        ctx.mesh, ctx.source = mesh, _summed(tensor) if isinstance(tensor, DTensor) else None
        local = dtensor.local_part(_as_dtensor(tensor, mesh), target or _everywhere(mesh))
        if target is None:
            return local
        return dtensor.from_part(local, mesh, target, tensor.shape, tensor.stride())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(grad, ctx.mesh, ctx.source), None, None


def _as_dtensor(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    if isinstance(tensor, DTensor):
        return tensor
    if tensor.device.type != mesh.device_type:
        raise ValueError(
            f"torch_tfops: a plain tensor beside a DTensor must be on {mesh.device_type}, as the "
            f"mesh is, got {tensor.device}"
        )
    whole = tensor.detach()
    return dtensor.from_part(whole, mesh, _everywhere(mesh), tensor.shape, tensor.stride())


def _summed(tensor: DTensor) -> Placements:
    return tuple(Replicate() if place.is_partial() else place for place in tensor.placements)


def _everywhere(mesh: DeviceMesh) -> Placements:
    return (Replicate(),) * mesh.ndim


# In inference mode, DTensor sees a composite before the dispatcher takes it apart.
for _op in *RULES, *COMPOSITES:
    torch.library.register_torch_dispatch(_op, DTensor, _run if _op in RULES else _decompose)

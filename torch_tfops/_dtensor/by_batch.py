"""Convolutions, cut by batch. They are not ops, so Dynamo traces this, and it uses public names.

Torch's own rule ignores how its input is cut, and gives wrong shapes and second derivatives.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torch_tfops._torch.tracing import is_compiling, is_in_func_transform

# Earlier, the gradient of `to_local` is silently a constant.
_DIFFERENTIATES_TWICE = torch.__version__ >= "2.13"


def by_batch(
    convolve: Callable[..., Tensor], op: str, input: Any, filters: Any, bias: Any, *args: Any
) -> Any:
    if is_in_func_transform():
        raise NotImplementedError(f"{op}: DTensors are not supported under torch.func")
    mesh = next(x.device_mesh for x in (input, filters, bias) if isinstance(x, DTensor))
    input, filters, bias = (
        x if x is None or isinstance(x, DTensor) else DTensor.from_local(x, mesh)
        for x in (input, filters, bias)
    )
    batch = [Shard(0) if place == Shard(0) else Replicate() for place in input.placements]
    summed = [Partial() if place == Shard(0) else Replicate() for place in batch]
    whole = [Replicate()] * mesh.ndim
    weights = [
        None if x is None else x.redistribute(mesh, whole).to_local(grad_placements=summed)
        for x in (filters, bias)
    ]
    out = convolve(op, input.redistribute(mesh, batch).to_local(), *weights, *args).contiguous()
    if not _DIFFERENTIATES_TWICE and out.requires_grad and not is_compiling():
        out.register_hook(functools.partial(_refuse_a_graph, op))
    shape: Any = (input.shape[0], *out.shape[1:])
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(out.ndim))
    # from_local would move the gradient too, but not differentiably.
    return DTensor.from_local(out, mesh, batch, shape=shape, stride=strides).redistribute(
        mesh, batch
    )


def _refuse_a_graph(op: str, grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{op}: create_graph=True with DTensors needs torch 2.13")

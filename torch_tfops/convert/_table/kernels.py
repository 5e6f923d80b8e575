"""When a layer may run on one of torch's fused kernels, which lack most derivative rules."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import torch


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether no tracer, transform or forward AD sees them, and none is empty."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return False
    return all(
        type(x) in (Tensor, torch.nn.Parameter)
        and torch.func.debug_unwrap(x) is x
        and torch.autograd.forward_ad.unpack_dual(x).tangent is None
        and (x.is_cpu or x.is_cuda)
        and x.numel() > 0
        for x in tensors
    )


def run_fused(fused: Callable[..., Any], unfused: Callable[..., Any], *inputs: Tensor) -> Any:
    """Both return a tuple. A backward pass with `create_graph` goes through `unfused`."""
    results = fused(*inputs)
    if not results[0].requires_grad:
        return results
    return DifferentiableTwice.apply(unfused, len(results), *results, *inputs)


class DifferentiableTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, unfused: Any, count: int, *tensors: Tensor) -> Any:
        ctx.unfused, device = unfused, tensors[0].device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.save_for_backward(*tensors[count:])
        # A kernel's gradient reads its results, which the caller may change in place.
        return tuple(x.clone() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        inputs = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, None, *grads, *[None] * len(inputs)
        inputs = [x.view_as(x) for x in inputs]  # since one tensor may be two of them
        with torch.autocast(*ctx.autocast):
            results = ctx.unfused(*inputs)
        wanted = [x for x in inputs if x.requires_grad]
        found = list(torch.autograd.grad(results, wanted, grads, create_graph=True))
        by_input = [found.pop(0) if x.requires_grad else None for x in inputs]
        return None, None, *[None] * len(grads), *by_input

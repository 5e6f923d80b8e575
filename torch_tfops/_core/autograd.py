"""Derivatives at the dispatcher's Autograd key. The private torch names for them stay here.

`torch.library.register_autograd` gives silent zeros in forward mode, and an `autograd.Function`
around an op does so at second order. Torch's own ops avoid both by applying one formula to each
transform level in turn. A single-level function, run as the op's Autograd kernel, does the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._ops import OpOverload as Op
from torch.nn import Parameter
from torch.overrides import has_torch_function

from torch_tfops._core import sharding
from torch_tfops._core.dtypes import INTEGERS

__all__ = ["Op", "make_autograd_kernel", "make_caller"]

_KEYS_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_BelowAutograd = torch._C._AutoDispatchBelowAutograd
_are_transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_unpack_dual = torch._unpack_dual
# As made by `is_grads_batched=True` and `jacobian(vectorize=True)`.
_is_legacy_batched = _functorch.is_legacy_batchedtensor
_PLAIN_TYPES = (Tensor, Parameter)
# Torch has one forward level; nested jvp calls wrap tensors instead of adding levels.
_DUAL_LEVEL = 0


class _GradModes:
    """Sets reverse and forward grad mode, both of which a Function turns off in its methods."""

    def __init__(self, reverse: bool, forward: bool) -> None:
        self.modes = reverse, forward

    def __enter__(self) -> None:
        previous = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        torch._C._set_grad_enabled(self.modes[0])
        torch._C._set_fwd_grad_enabled(self.modes[1])
        self.modes = previous

    def __exit__(self, *exception: object) -> None:
        self.__enter__()


def _tensor_positions(op: Op) -> list[int]:
    types = [str(argument.type) for argument in op._schema.arguments]
    if any("List" in name and "Tensor" in name for name in types):
        raise TypeError(f"{op}: a Function does not differentiate lists of tensors")
    return [position for position, name in enumerate(types) if "Tensor" in name]


def _is_plain_call(args: Sequence[Any], tensor_positions: list[int]) -> bool:
    """Whether these are ordinary tensors, which nothing traces, transforms or differentiates."""
    if _are_transforms_active() or _count_dispatch_modes():
        return False
    # True in inference mode, and inside a kernel, where asking for a tangent can fail.
    autograd_is_off = _is_excluded(_AUTOGRAD)
    for position in tensor_positions:
        tensor = args[position]
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES or _is_legacy_batched(tensor):
            return False
        if autograd_is_off or tensor.dtype in INTEGERS:
            continue
        if tensor.requires_grad and torch.is_grad_enabled():
            return False
        # Ask the tensor: a compiled graph enters a dual level without telling `forward_ad`.
        if _unpack_dual(tensor, _DUAL_LEVEL)[1] is not None:
            return False
    return True


def make_caller(op: Op) -> Callable[..., Any]:
    """Returns a function that calls `op`, but skips its Python Autograd kernel if it can."""
    run, tensor_positions = op._op, _tensor_positions(op)

    def call(*args: Any) -> Any:
        if has_torch_function(args) or not _is_plain_call(args, tensor_positions):
            if sharding.has_dtensor(args):
                return op(*sharding.rules().with_rule_placements(op, args))
            return op(*args)
        with _BelowAutograd():
            return run(*args)

    return call


def make_autograd_kernel(
    op: Op,
    save: Callable[..., tuple[Any, ...]],
    vjp: Callable[..., tuple[Tensor | None, ...]],
    jvp: Callable[..., Any],
) -> Callable[..., Any]:
    """Returns a kernel, to register with its key set, for the rules that `Primitive` describes."""

    tensor_positions = _tensor_positions(op)

    def run_below_autograd(keys: torch.DispatchKeySet, args: Sequence[Any]) -> Any:
        with _BelowAutograd():
            return op.redispatch(keys & _KEYS_BELOW_AUTOGRAD, *args)

    # The first argument of each method carries the key set and the caller's grad modes.
    def forward(call: tuple[torch.DispatchKeySet, _GradModes], *args: Any) -> Any:
        keys, callers_modes = call
        with callers_modes:  # for the transform levels below this one
            return run_below_autograd(keys, args)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        saved = save(output, *inputs[1:])
        tensors = [item if isinstance(item, Tensor) else None for item in saved]
        ctx.others = [None if isinstance(item, Tensor) else item for item in saved]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    def restore(ctx: Any, tensors: Sequence[Tensor | None]) -> list[Any]:
        pairs = zip(tensors, ctx.others, strict=True)
        return [other if tensor is None else tensor for tensor, other in pairs]

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        given = any(grad is not None for grad in grads)
        found = vjp(restore(ctx, ctx.saved_tensors), needs, *grads) if given else ()
        return None, *found, *[None] * (len(needs) - len(found))

    def forward_derivative(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        # Outer levels must see these ops, but this level must not differentiate its own rule.
        with _GradModes(torch.is_grad_enabled(), True):
            primals = [
                None if tensor is None else _unpack_dual(tensor, _DUAL_LEVEL)[0]
                for tensor in ctx.saved_tensors
            ]
            return jvp(restore(ctx, primals), *tangents)

    methods: dict[str, Callable[..., Any]] = {
        "forward": forward,
        "setup_context": setup_context,
        "backward": backward,
        "jvp": forward_derivative,
    }
    function: Any = type(
        op._opname.title().replace("_", ""),
        (torch.autograd.function._SingleLevelFunction,),
        {name: staticmethod(method) for name, method in methods.items()},
    )

    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        if _is_plain_call(args, tensor_positions):
            return run_below_autograd(keys, args)
        modes = _GradModes(torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled())
        allowed = _functorch.get_single_level_autograd_function_allowed()
        _functorch.set_single_level_autograd_function_allowed(True)
        try:
            return function.apply((keys, modes), *args)
        finally:
            _functorch.set_single_level_autograd_function_allowed(allowed)

    return kernel

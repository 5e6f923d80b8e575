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
from torch_tfops._core.tracing import is_in_func_transform

__all__ = ["Derivatives", "Op"]

_KEYS_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_BelowAutograd = torch._C._AutoDispatchBelowAutograd
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_is_jit_tracing = torch._C._is_tracing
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


def _needs_derivatives(args: Sequence[Any], tensor_positions: list[int]) -> bool | None:
    """None if something transforms or traces the call, or if a tensor is not an ordinary one."""
    if is_in_func_transform() or _count_dispatch_modes():
        return None
    needs_grad, floats = False, []
    for position in tensor_positions:
        if (tensor := args[position]) is not None:
            if type(tensor) not in _PLAIN_TYPES or _is_legacy_batched(tensor):
                return None
            if tensor.dtype not in INTEGERS:
                needs_grad |= tensor.requires_grad
                floats.append(tensor)
    # True in inference mode, and inside a kernel, where asking for a tangent can fail.
    if _is_excluded(_AUTOGRAD):
        return False
    if needs_grad and torch.is_grad_enabled():
        return True
    # Ask the tensors: a compiled graph enters a dual level without telling `forward_ad`.
    for tensor in floats:  # noqa: SIM110, since a generator would cost every call a microsecond
        if _unpack_dual(tensor, _DUAL_LEVEL)[1] is not None:
            return True
    return False


class Derivatives:
    """Applies the rules that `Primitive` describes, whichever way a call comes."""

    def __init__(
        self,
        op: Op,
        save: Callable[..., tuple[Any, ...]],
        vjp: Callable[..., tuple[Tensor | None, ...]],
        jvp: Callable[..., Any],
    ) -> None:
        self._op, self._save, self._vjp, self._jvp = op, save, vjp, jvp
        self._tensor_positions = _tensor_positions(op)
        rules: dict[str, Callable[..., Any]] = {
            "forward": self._forward,
            "backward": self._backward,
            "jvp": self._forward_derivative,
        }
        self._function: Any = type(
            op._opname.title().replace("_", ""),
            (torch.autograd.function._SingleLevelFunction,),
            {name: staticmethod(rule) for name, rule in rules.items()},
        )

    def call(self, *args: Any) -> Any:
        """Calls the op, without a detour through `kernel` if nothing is watching."""
        needed = (
            None if has_torch_function(args) else _needs_derivatives(args, self._tensor_positions)
        )
        if needed is False:
            with _BelowAutograd():
                return self._op._op(*args)
        if needed and not _is_jit_tracing():
            return self._function.apply(None, *args)
        if sharding.has_dtensor(args):
            return self._op(*sharding.rules().with_rule_placements(self._op, args))
        return self._op(*args)

    def kernel(self, keys: torch.DispatchKeySet, *args: Any) -> Any:
        """The op's Autograd kernel, to register with its key set."""
        if _needs_derivatives(args, self._tensor_positions) is False:
            with _BelowAutograd():
                return self._op.redispatch(keys & _KEYS_BELOW_AUTOGRAD, *args)
        modes = _GradModes(torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled())
        allowed = _functorch.get_single_level_autograd_function_allowed()
        _functorch.set_single_level_autograd_function_allowed(True)
        try:
            return self._function.apply((keys, modes), *args)
        finally:
            _functorch.set_single_level_autograd_function_allowed(allowed)

    def _forward(
        self, ctx: Any, dispatch: tuple[torch.DispatchKeySet, _GradModes] | None, *args: Any
    ) -> Any:
        if dispatch is None:
            with _BelowAutograd():
                output = self._op._op(*args)
        else:
            keys, callers_modes = dispatch
            with callers_modes, _BelowAutograd():  # the modes are for the transform levels below
                output = self._op.redispatch(keys & _KEYS_BELOW_AUTOGRAD, *args)
        ctx.others = saved = list(self._save(output, *args))
        tensors: list[Tensor | None] = [None] * len(saved)
        for position, item in enumerate(saved):
            if isinstance(item, Tensor):
                tensors[position], saved[position] = item, None
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        return output

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        given = any(grad is not None for grad in grads)
        found = self._vjp(_restored(ctx, ctx.saved_tensors), needs, *grads) if given else ()
        return None, *found, *[None] * (len(needs) - len(found))

    def _forward_derivative(self, ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        # Outer levels must see these ops, but this level must not differentiate its own rule.
        with _GradModes(torch.is_grad_enabled(), True):
            primals = [
                None if tensor is None else _unpack_dual(tensor, _DUAL_LEVEL)[0]
                for tensor in ctx.saved_tensors
            ]
            return self._jvp(_restored(ctx, primals), *tangents)


def _restored(ctx: Any, tensors: Sequence[Tensor | None]) -> list[Any]:
    pairs = zip(tensors, ctx.others, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]

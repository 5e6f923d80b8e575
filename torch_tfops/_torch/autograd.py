"""Derivatives at the dispatcher's Autograd key.

`torch.library.register_autograd` gives silent zeros in forward mode, and an `autograd.Function`
around an op does so at second order. Torch's own ops avoid both by applying one formula to each
transform level in turn. A single-level function, run as the op's Autograd kernel, does the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn import Parameter
from torch.overrides import has_torch_function

from torch_tfops._torch.tracing import count_dispatch_modes, is_in_func_transform

Op = torch._ops.OpOverload

_KEYS_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_BelowAutograd = torch._C._AutoDispatchBelowAutograd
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


def schema_of(op: Op) -> torch.FunctionSchema:
    return op._schema


def _tensor_positions(op: Op) -> list[int]:
    types = [str(argument.type) for argument in op._schema.arguments]
    if any("List" in name and "Tensor" in name for name in types):
        raise TypeError(f"{op}: a Function does not differentiate lists of tensors")
    return [position for position, name in enumerate(types) if "Tensor" in name]


def _needs_derivatives(args: Sequence[Any], tensor_positions: list[int]) -> bool | None:
    """None if something transforms or traces the call, or if a tensor is not an ordinary one."""
    if is_in_func_transform() or count_dispatch_modes():
        return None
    needs_grad, floats = False, []
    for position in tensor_positions:
        if (tensor := args[position]) is not None:
            if type(tensor) not in _PLAIN_TYPES or _is_legacy_batched(tensor):
                return None
            if tensor.is_floating_point() or tensor.is_complex():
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
    """Applies an op's rules, whichever way a call comes.

    `save(output, args)` returns by name what the rules need. Given those as keywords, `rules`
    returns an object with `vjp` and `jvp`. If it is None, the op's results are constants.
    """

    def __init__(
        self, op: Op, save: Callable[..., dict[str, Any]], rules: Callable[..., Any] | None
    ) -> None:
        self._op, self._save, self._rules = op, save, rules
        self._tensor_positions = _tensor_positions(op)
        methods: dict[str, Any] = {
            "forward": self._forward,
            "backward": self._vjp,
            "jvp": self._jvp,
        }
        self._function: Any = type(
            op._opname.title().replace("_", ""),
            (torch.autograd.function._SingleLevelFunction,),
            {name: staticmethod(method) for name, method in methods.items()},
        )

    def call(self, otherwise: Callable[..., Any], *args: Any) -> Any:
        """Calls the op with no detour through `kernel` if nothing is watching, or `otherwise`."""
        positions = self._tensor_positions
        needed = None if has_torch_function(args) else _needs_derivatives(args, positions)
        if needed is None or (needed and _is_jit_tracing()):
            return otherwise(*args)
        if needed and self._rules:
            return self._function.apply(None, *args)
        with _BelowAutograd():
            return self._op._op(*args)

    def kernel(self, keys: torch.DispatchKeySet, *args: Any) -> Any:
        """The op's Autograd kernel, to register with its key set."""
        if not self._rules or _needs_derivatives(args, self._tensor_positions) is False:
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
        ctx.others = saved = self._save(output, args)
        ctx.names = [name for name, value in saved.items() if isinstance(value, Tensor)]
        tensors = [saved.pop(name) for name in ctx.names]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        return output

    def _vjp(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        given = any(grad is not None for grad in grads)
        found = self._restore(ctx, ctx.saved_tensors).vjp(needs, *grads) if given else ()
        # Autograd refuses a gradient for an argument that was None.
        found = [grad if needed else None for grad, needed in zip(found, needs, strict=False)]
        return None, *found, *[None] * (len(needs) - len(found))

    def _jvp(self, ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        # Outer levels must see these ops, but this level must not differentiate its own rule.
        with _GradModes(torch.is_grad_enabled(), True):
            primals = [_unpack_dual(tensor, _DUAL_LEVEL)[0] for tensor in ctx.saved_tensors]
            return self._restore(ctx, primals).jvp(*tangents)

    def _restore(self, ctx: Any, tensors: Sequence[Tensor]) -> Any:
        assert self._rules is not None
        return self._rules(**ctx.others, **dict(zip(ctx.names, tensors, strict=True)))

"""Derivatives at the dispatcher's Autograd key.

`torch.library.register_autograd` gives silent zeros in forward mode, and an `autograd.Function`
around an op does so at second order. Torch's own ops avoid both by applying one formula to each
transform level in turn. A single-level function, run as the op's Autograd kernel, does the same.
"""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function

from torch_tfops._torch import accelerator
from torch_tfops._torch.torchscript import is_jit_tracing
from torch_tfops._torch.tracing import (
    call_outside_the_graph,
    count_dispatch_modes,
    has_dual_level,
    is_in_func_transform,
)

Op = torch._ops.OpOverload

_KEYS_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_BelowAutograd = torch._C._AutoDispatchBelowAutograd
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_call_boxed = torch._C._dispatch_call_boxed  # which looks for no `__torch_function__`
_is_profiling = torch._C._autograd._profiler_enabled
_unpack_dual = torch._unpack_dual
# As made by `is_grads_batched=True` and `jacobian(vectorize=True)`.
_is_legacy_batched = _functorch.is_legacy_batchedtensor
_PLAIN_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (Tensor, Parameter),
    "List[int]": (list,),
    **{kind.__name__: (kind,) for kind in (int, float, bool, str)},
}
# Torch has one forward level; nested jvp calls wrap tensors instead of adding levels.
_DUAL_LEVEL = 0
_RETYPES_ERRORS = torch.__version__ >= "2.15"  # a kernel's ValueError arrives as a RuntimeError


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


def has_cuda_kernel(op: Op) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CUDA")


def node_name(op: Op) -> str:
    return op._opname.title().replace("_", "")


def is_ordinary(value: Any) -> bool:
    """Whether `value` is a dense tensor that nothing transforms, traces or overrides."""
    if is_dynamo_compiling():
        return False
    if accelerator.MODULE:
        return accelerator.MODULE.is_ordinary(value)
    is_dense = type(value) in _PLAIN_TYPES["Tensor"] and value.layout is torch.strided
    return is_dense and not (has_torch_function((value,)) or _is_watched())


def treat_as_ordinary(subclass: type[Tensor]) -> None:
    """For the one subclass whose ops are Tensor's own: that of a loop's variables."""
    _PLAIN_TYPES["Tensor"] += (subclass,)
    if accelerator.MODULE:
        accelerator.MODULE.set_loop_variable_type(subclass)


def copy_of(tensor: Tensor) -> Tensor:
    """`tensor.clone()`, sooner if it is small."""
    if is_dynamo_compiling() or not accelerator.MODULE:
        return tensor.clone()
    return accelerator.MODULE.copy_of(tensor)


def _is_watched() -> bool:
    return is_in_func_transform() or count_dispatch_modes() > 0 or is_jit_tracing()


def _plain_tensors(kinds: list[str], types: tuple[type, ...]) -> list[int] | None:
    """Where the tensors are, or None unless each argument has the very type of its schema."""
    for kind, given in zip(kinds, types, strict=True):
        inner = re.sub(r"^Optional\[(.*)\]$", r"\1", kind)
        if given not in _PLAIN_TYPES.get(inner, ()) and (given is not NoneType or inner == kind):
            return None
    return [position for position, given in enumerate(types) if issubclass(given, Tensor)]


def _direct(boxed: Callable[..., Any], portable: Callable[..., Any]) -> Callable[..., Any]:
    """The dispatcher would only come back to Python, but a profiler must see the call pass."""

    def call(*args: Any) -> Any:
        is_direct = type(args[0]) is Tensor and args[0].is_cpu and not _is_profiling()
        return portable(*args) if is_direct else boxed(*args)

    return call


class Derivatives:
    """Applies an op's rules, whichever way a call comes.

    `save(output, args)` returns by name what the rules need. Given those as keywords, `rules`
    returns the saved `Primitive`. If it is None, the op's results are constants. `portable` is the
    op's only kernel, if that is written in Python.
    """

    def __init__(
        self,
        op: Op,
        save: Callable[..., dict[str, Any]],
        rules: Callable[..., Any] | None,
        portable: Callable[..., Any] | None = None,
    ) -> None:
        self._op, self._save, self._rules = op, save, rules
        kinds = [str(argument.type) for argument in op._schema.arguments]
        if any("List" in kind and "Tensor" in kind for kind in kinds):
            raise TypeError(f"{op}: a Function does not differentiate lists of tensors")
        self._plain_tensors = functools.cache(functools.partial(_plain_tensors, kinds))
        self._raw: Callable[..., Any] = functools.partial(_call_boxed, op._handle)
        if portable is not None:
            self._raw = _direct(self._raw, portable)

        def backward(*args: Any) -> Any:
            if is_dynamo_compiling():  # as compiled autograd is
                return call_outside_the_graph("torch_tfops: an eager op's rule", self._vjp, *args)
            return self._vjp(*args)

        methods: dict[str, Any] = {
            "forward": self._forward,
            "backward": backward,
            "jvp": self._jvp,
            "_compiled_autograd_key": lambda ctx: (ctx._autograd_function_id,),
        }
        self._function: Any = type(
            node_name(op),
            (torch.autograd.function._SingleLevelFunction,),
            {name: staticmethod(method) for name, method in methods.items()},
        )

    def call(self, otherwise: Callable[..., Any], *args: Any) -> Any:
        """Calls the op with no detour through `kernel` if the call is plain, or `otherwise`."""
        records = None if has_torch_function(args) else self._records(args)
        return otherwise(*args) if records is None else self._run(records, args)

    def attempt(self, on_cuda: bool, dtypes: Collection[torch.dtype], *args: Any) -> Any:
        """Returns None unless the call is plain, and a kernel accepts its arguments."""
        # No compiled graph comes this way, so `forward_ad` knows of any dual level.
        if has_dual_level() or has_torch_function(args):
            return None
        records = self._records(args, may_be_dual=False, on_cuda=on_cuda)
        if records is None or args[0].dtype not in dtypes:
            return None
        try:
            return self._run(records, args)
        except (ValueError, IndexError):
            return None
        except RuntimeError as error:
            is_retyped = _RETYPES_ERRORS and type(error) is RuntimeError
            is_too_large = "Expected a value of type" in str(error)  # an int beyond 64 bits
            if is_too_large or (is_retyped and "memory" not in str(error)):
                return None
            raise

    def _run(self, records: bool, args: tuple[Any, ...]) -> Any:
        if records:
            return self._function.apply(None, *args)
        with _BelowAutograd():
            return self._raw(*args)

    def _records(
        self, args: tuple[Any, ...], may_be_dual: bool = True, on_cuda: bool | None = None
    ) -> bool | None:
        """Whether a plain call needs derivatives, or None for any other call."""
        positions = self._plain_tensors(tuple(map(type, args)))
        if positions is None or _is_watched():
            return None
        needs_grad = False
        for position in positions:
            tensor = args[position]
            if _is_legacy_batched(tensor) or tensor.layout is not torch.strided:
                return None
            if on_cuda is not None and not (tensor.is_cpu or (on_cuda and tensor.is_cuda)):
                return None
            needs_grad |= tensor.requires_grad
        needs_grad = needs_grad and torch.is_grad_enabled()
        # Autograd is off in inference mode, and in a kernel, where asking for a tangent can fail.
        if not (self._rules and (needs_grad or may_be_dual)) or _is_excluded(_AUTOGRAD):
            return False
        # Ask the tensors: a compiled graph enters a dual level without telling `forward_ad`.
        return needs_grad or any(_has_tangent(args[position]) for position in positions)

    def kernel(self, keys: torch.DispatchKeySet, *args: Any) -> Any:
        """The op's Autograd kernel, to register with its key set."""
        if not self._rules or self._records(args) is False:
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
                output = self._raw(*args)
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
        saved = self._restore(ctx, ctx.saved_tensors)
        found = saved.vjp(saved.Arguments(*needs), *grads) if given else ()
        # Autograd refuses a gradient for an argument that was None.
        found = [grad if needed else None for grad, needed in zip(found, needs, strict=False)]
        return None, *found, *[None] * (len(needs) - len(found))

    def _jvp(self, ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        # Outer levels must see these ops, but this level must not differentiate its own rule.
        with _GradModes(torch.is_grad_enabled(), True):
            primals = [_unpack_dual(tensor, _DUAL_LEVEL)[0] for tensor in ctx.saved_tensors]
            return self._restore(ctx, primals)._jvp(*tangents)

    def _restore(self, ctx: Any, tensors: Sequence[Tensor]) -> Any:
        assert self._rules is not None
        return self._rules(**ctx.others, **dict(zip(ctx.names, tensors, strict=True)))


def _has_tangent(tensor: Tensor) -> bool:
    can_have = tensor.is_floating_point() or tensor.is_complex()
    return can_have and _unpack_dual(tensor, _DUAL_LEVEL)[1] is not None

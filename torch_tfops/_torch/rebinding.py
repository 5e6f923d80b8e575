"""Makes `x += y` rebind a loop variable, as it does in TensorFlow, and not change it in place.

Eagerly, a variable has a subclass whose augmented assignments compute a new tensor. Dynamo ignores
those methods, so its handler of operators is wrapped. That knows a variable by the class of a
graph's input, or by a mark on its fake tensor.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torch_tfops._torch import accelerator, lazy
from torch_tfops._torch.tracing import (
    dynamo_output,
    is_compiling,
    is_transformed,
    run_while_tracing,
)

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_BITWISE = "and", "or", "xor", "lshift", "rshift"
# Each augmented operator's plain form.
_OPERATORS = {
    getattr(operator, f"i{name}"): getattr(operator, f"__{name}__")
    for name in _ARITHMETIC + _BITWISE
}
_PLAIN_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def as_variable(tensor: Tensor) -> Tensor:
    """Makes this very object a loop variable, so it must be the loop's own copy."""
    if is_dynamo_compiling():
        _mark_traced_tensor()
        return tensor
    if "torch._dynamo" in sys.modules:
        _prepare_compiler_if_known()
    if type(tensor) is Tensor:
        tensor.__class__ = LoopVariable
    elif is_transformed() or not is_compiling():  # otherwise export hands this fake to Dynamo
        tensor.__class__ = _variable_class(type(tensor))
    return tensor


def as_plain(tensor: Any) -> Tensor:
    """Undoes `as_variable`, for a loop's results."""
    if not is_dynamo_compiling() and isinstance(tensor, _Rebinding):
        tensor.__class__ = tensor._plain_class
    return tensor


def _rebind(function: Callable[..., Any], variable: Tensor, other: Any) -> Tensor:
    result = function(variable, other)
    if result.dtype != variable.dtype and kind_of(result.dtype) == kind_of(variable.dtype):
        result = result.to(variable.dtype)  # as torch's own `+=` would keep it
    return as_variable(result)


def kind_of(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    return dtype == torch.bool, dtype.is_floating_point, dtype.is_complex


class _Rebinding:
    """A body may keep a variable, so it prints, copies and pickles as the plain tensor."""

    __slots__ = ()
    _plain_class: Any

    def _as_plain_class(self: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(as_plain(self), method)(*args, **kwargs)
        finally:
            as_variable(self)


def _augmented_method(function: Callable[..., Any]) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: _rebind(function, self, other)


for _augmented, _function in _OPERATORS.items():
    setattr(_Rebinding, f"__{_augmented.__name__}__", _augmented_method(_function))
for _name in "__repr__", "__format__", "__deepcopy__", "__reduce_ex__":
    setattr(_Rebinding, _name, functools.partialmethod(_Rebinding._as_plain_class, _name))


class LoopVariable(_Rebinding, Tensor):
    _plain_class = Tensor
    __torch_function__ = _PLAIN_TORCH_FUNCTION  # so ops cost no more, and return plain tensors


@functools.cache
def _variable_class(plain: Any) -> Any:
    """For a subclass such as DTensor. Its handlers are bound to it, so its results stay plain."""
    if issubclass(plain, (_Rebinding, lazy.FunctionalTensor)):  # torch checks the latter's type
        return plain
    members = {"_plain_class": plain, "__slots__": ()}
    if (handler := plain.__torch_function__) is not _PLAIN_TORCH_FUNCTION:

        def as_plain_class(cls: Any, func: Any, types: Any, *args: Any) -> Any:
            return handler(func, tuple(getattr(x, "_plain_class", x) for x in types), *args)

        members["__torch_function__"] = classmethod(as_plain_class)
    return type(plain.__name__, (_Rebinding, plain), members)


if accelerator.MODULE:
    accelerator.MODULE.set_loop_variable_type(LoopVariable)


class RebindingMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@run_while_tracing
def _mark_traced_tensor() -> None:
    """Marks the local `tensor` of the function that Dynamo is tracing."""
    _prepare_compiler()
    traced = dynamo_output().current_tx.symbolic_locals["tensor"]
    traced.as_proxy().node.meta["example_value"].is_loop_variable = True


@functools.cache
def _prepare_compiler_if_known() -> None:
    """An eager body may call a compiled function, but must run with any torch."""
    with contextlib.suppress(lazy.MissingNameError):
        _prepare_compiler()


@functools.cache
def _prepare_compiler() -> None:
    # The first run of a compiled function refuses the classes that are not listed here.
    if hasattr(lazy.runtime_wrappers, "HANDLED_TYPES"):
        lazy.runtime_wrappers.HANDLED_TYPES += (LoopVariable,)
    builtin, call = lazy.BuiltinVariable, lazy.call_builtin

    def call_or_rebind(traced: Any, frame: Any, args: Any, kwargs: Any) -> Any:
        if traced.fn not in _OPERATORS or not _is_traced_variable(args[0]):
            return call(traced, frame, args, kwargs)
        rebind = lazy.UserFunctionVariable(_rebind)
        return rebind.call_function(frame, [builtin(_OPERATORS[traced.fn]), *args], {})

    builtin.call_function = call_or_rebind


def _is_traced_variable(traced: Any) -> bool:
    if not isinstance(traced, lazy.TensorVariable):
        return False
    meta = traced.as_proxy().node.meta
    is_input = "grapharg" in meta and isinstance(meta["grapharg"].example, _Rebinding)
    return is_input or hasattr(meta.get("example_value"), "is_loop_variable")

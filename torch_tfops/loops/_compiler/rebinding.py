"""Makes `x += y` rebind a loop variable, as it does in TensorFlow, and not change it in place.

Eagerly, a variable has a subclass whose augmented assignments compute a new tensor. Dynamo ignores
those methods, so its handler of operators is wrapped. The wrapper recognises a variable by its
class, if it is an input of the graph, or else by a mark on its fake tensor.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_tfops._torch import lazy, patches
from torch_tfops._torch.autograd import treat_as_ordinary
from torch_tfops._torch.tracing import (
    dynamo_output,
    is_compiling,
    is_transformed,
    run_while_tracing,
)

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_BITWISE = "and", "or", "xor", "lshift", "rshift"
# Each augmented operator's binary form.
_OPERATORS = {
    getattr(operator, f"i{name}"): getattr(operator, f"__{name}__")
    for name in _ARITHMETIC + _BITWISE
}
_NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def as_variable(tensor: Tensor) -> Tensor:
    """Makes this very object a loop variable, so it must be the loop's own copy."""
    if is_dynamo_compiling():
        _mark_traced_tensor()
        return tensor
    if "torch._dynamo" in sys.modules:
        prepare_compiler()  # since the body may call a compiled function
    if type(tensor) is Tensor:
        tensor.__class__ = LoopVariable
    elif is_transformed() or not is_compiling():  # otherwise export hands this fake to Dynamo
        tensor.__class__ = _variable_class(type(tensor))
    return tensor


def as_base(tensor: Any) -> Tensor:
    """Undoes `as_variable`, for a loop's results."""
    if not is_dynamo_compiling() and isinstance(tensor, _Rebinding):
        tensor.__class__ = tensor._base_class
    return tensor


def _rebind(function: Callable[..., Any], variable: Tensor, other: Any) -> Tensor:
    result = function(variable, other)
    if result.dtype != variable.dtype and kind_of(result.dtype) == kind_of(variable.dtype):
        result = result.to(variable.dtype)  # as torch's own `+=` would keep it
    return as_variable(result)


def kind_of(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    return dtype == torch.bool, dtype.is_floating_point, dtype.is_complex


class _Rebinding:
    """A body may keep a variable, so it prints, copies and pickles as its base class."""

    __slots__ = ()
    _base_class: Any

    def _as_base_class(self: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(as_base(self), method)(*args, **kwargs)
        finally:
            as_variable(self)


def _augmented_method(function: Callable[..., Any]) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: _rebind(function, self, other)


for _augmented, _function in _OPERATORS.items():
    setattr(_Rebinding, f"__{_augmented.__name__}__", _augmented_method(_function))
for _name in "__repr__", "__format__", "__deepcopy__", "__reduce_ex__":
    setattr(_Rebinding, _name, functools.partialmethod(_Rebinding._as_base_class, _name))


class LoopVariable(_Rebinding, Tensor):
    _base_class = Tensor
    __torch_function__ = _NO_TORCH_FUNCTION  # so ops cost no more, and return base tensors


@functools.cache
def _variable_class(base: Any) -> Any:
    """For a subclass such as DTensor. Its handlers stay bound to it, and so do its results."""
    if issubclass(base, (_Rebinding, lazy.FunctionalTensor)):  # torch checks the latter's type
        return base
    members = {"_base_class": base, "__slots__": ()}
    if (handler := base.__torch_function__) is not _NO_TORCH_FUNCTION:

        def as_base_class(cls: Any, func: Any, types: Any, *args: Any) -> Any:
            return handler(func, tuple(getattr(x, "_base_class", x) for x in types), *args)

        members["__torch_function__"] = classmethod(as_base_class)
    return type(base.__name__, (_Rebinding, base), members)


treat_as_ordinary(LoopVariable)


@run_while_tracing
def _mark_traced_tensor() -> None:
    """Marks the local `tensor` of the function that Dynamo is tracing."""
    prepare_compiler()
    traced = dynamo_output().current_tx.symbolic_locals["tensor"]
    traced.as_proxy().node.meta["example_value"].is_loop_variable = True


def prepare_compiler() -> str:
    """Returns "", or why Dynamo cannot rebind variables."""
    _accept_as_input()
    return _rebind_in_dynamo()


@patches.extends("loop variables as inputs")
def _accept_as_input(classes: tuple[type, ...]) -> tuple[type, ...]:
    """The first run of a compiled function refuses the classes that are not listed."""
    return *classes, LoopVariable


@patches.wraps("rebinding")
def _rebind_in_dynamo(
    call: Any, builtin: Any, frame: Any, args: Any, *rest: Any, **more: Any
) -> Any:
    if builtin.fn not in _OPERATORS or not _is_traced_variable(args[0]):
        return call(builtin, frame, args, *rest, **more)
    function = type(builtin)(_OPERATORS[builtin.fn])
    return lazy.UserFunctionVariable(_rebind).call_function(frame, [function, *args], {})


def _is_traced_variable(traced: Any) -> bool:
    if not isinstance(traced, lazy.TensorVariable):
        return False
    meta = traced.as_proxy().node.meta
    is_input = "grapharg" in meta and isinstance(meta["grapharg"].example, _Rebinding)
    return is_input or hasattr(meta.get("example_value"), "is_loop_variable")

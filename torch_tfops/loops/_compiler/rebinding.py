"""Makes `x += y` rebind a loop variable, as it does in TensorFlow, and not change it in place.

Eagerly, a variable has a subclass whose augmented assignments compute a new tensor. Dynamo ignores
those methods, so there a variable's fake tensor is marked, and a function mode catches them.
"""

import dis
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torch_tfops._torch import lazy
from torch_tfops._torch.autograd import treat_as_ordinary
from torch_tfops._torch.tracing import (
    dynamo_output,
    is_compiling,
    is_transformed,
    run_while_tracing,
)

# Each operator's name, and the method that a function mode may see for its augmented form.
_METHODS = {
    **{name: f"{name}_" for name in ("add", "sub", "mul", "pow")},
    **{name: f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift")},
    **{"truediv": "div_", "floordiv": "floor_divide_", "mod": "remainder_"},
}
_OPERATORS = {
    spelling: getattr(operator, f"__{name}__")
    for name, method in _METHODS.items()
    for spelling in (method, f"__i{name}__", f"i{name}")
}
_NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def as_variable(tensor: Tensor) -> Tensor:
    """Makes this very object a loop variable, so it must be the loop's own copy."""
    if is_dynamo_compiling():
        _mark_traced_tensor()
    elif type(tensor) is Tensor:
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


def _augmented_method(name: str) -> Callable[[Tensor, Any], Tensor]:
    function = _OPERATORS[name]
    return lambda self, other: _rebind(function, self, other)


for _name in (f"__i{name}__" for name in _METHODS):
    setattr(_Rebinding, _name, _augmented_method(_name))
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


class RebindingMode(TorchFunctionMode):
    """Dynamo's counterpart of `LoopVariable`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = _OPERATORS.get(getattr(func, "__name__", ""))
        if function is not None and is_dynamo_compiling() and _augments_a_variable():
            return _rebind(function, *args)
        return func(*args, **(kwargs or {}))


@run_while_tracing
def _mark_traced_tensor() -> None:
    """Marks the local `tensor` of the function that Dynamo is tracing."""
    _fake_of(dynamo_output().current_tx.symbolic_locals["tensor"]).is_loop_variable = True


@run_while_tracing
def _augments_a_variable() -> bool:
    """A mode sees `x += y` as `x.add_(y)`, so only the user's instruction tells them apart."""
    frame = dynamo_output().current_tx
    target = frame.symbolic_locals["args"].items[0].realize()
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.parent
    name, which = frame.current_instruction.opname, frame.current_instruction.arg
    is_augmented = name.startswith("INPLACE_") or (
        name == "BINARY_OP" and dis._nb_ops[which][0].startswith("NB_INPLACE_")  # type: ignore[attr-defined]
    )
    return is_augmented and hasattr(_fake_of(target), "is_loop_variable")


def _fake_of(traced: Any) -> Any:
    return traced.as_proxy().node.meta["example_value"]

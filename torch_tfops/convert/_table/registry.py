"""The table of graph ops.

An entry takes the op's inputs by position, and its attributes by keyword. Annotations say what form
an input takes: `Tensor`, `Operand`, `Index`, or Python's `int`, `float`, `bool` and lists of them,
which may be symbolic. `Literal` lists the values of an attribute that are implemented.

An entry runs once, on stand-ins, and its calls become the written source. Whatever must look at a
real tensor belongs in a `helper`.
"""

import inspect
import typing
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A scalar that is known without a tensor comes as a number. Of an op's operands, one is a tensor.
Operand = Tensor | float
Index = Tensor | int
Numbers = int | list[int]

# These choose among TensorFlow's kernels, ask for checks, or seed its generator.
HINTS = {
    *("grad_a", "grad_b", "grad_x", "grad_y", "a_is_sparse", "b_is_sparse", "use_cudnn_on_gpu"),
    *("use_locking", "validate_indices", "validate_shape", "seed", "seed2"),
}


class Entry(NamedTuple):
    function: Callable[..., Any]
    inputs: list[Any]  # their annotations
    attributes: dict[str, Any]
    takes_any_attribute: bool
    is_built_in: bool

    def refusal(self, attrs: dict[str, Any], chosen: list[str]) -> str | None:
        """Names an attribute that the function does not implement."""
        for key in [] if self.takes_any_attribute else chosen:
            if key not in self.attributes and key not in HINTS:
                return f"{key}={attrs[key]!r}"
        for key, kind in self.attributes.items():
            is_limited = typing.get_origin(kind) is Literal and key in attrs
            if is_limited and attrs[key] not in typing.get_args(kind):
                return f"{key}={attrs[key]!r}"
        return None


TABLE: dict[str, Entry] = {}


def _annotations(function: Callable[..., Any], *kinds: Any) -> dict[str, Any]:
    original = inspect.unwrap(function)
    hints = typing.get_type_hints(original)
    parameters = inspect.signature(original).parameters.values()
    return {x.name: hints.get(x.name, Any) for x in parameters if x.kind in kinds}


def add(name: str, function: Callable[..., Any], is_built_in: bool, inputs_as: Any = None) -> None:
    kinds = inspect.Parameter
    inputs = _annotations(inputs_as or function, kinds.POSITIONAL_ONLY, kinds.POSITIONAL_OR_KEYWORD)
    attributes = _annotations(function, kinds.KEYWORD_ONLY)
    takes_any = bool(_annotations(function, kinds.VAR_KEYWORD))
    TABLE[name] = Entry(function, list(inputs.values()), attributes, takes_any, is_built_in)


def op(*names: str, inputs_as: Any = None) -> Callable[[_Function], _Function]:
    """A wrapper takes the annotations of its inputs from the function `inputs_as`."""

    def decorate(function: _Function) -> _Function:
        for name in names:
            add(name, function, True, inputs_as)
        return function

    return decorate


def unary(**functions: Callable[[Tensor], Tensor]) -> None:
    for name, function in functions.items():
        TABLE[name] = Entry(function, [Tensor], {}, False, True)


def binary(kind: Any, **functions: Callable[[Any, Any], Tensor]) -> None:
    for name, function in functions.items():
        TABLE[name] = Entry(function, [kind, kind], {}, False, True)


def is_built_in(name: str) -> bool:
    return name in TABLE and TABLE[name].is_built_in


def wants_list(entry: Entry) -> bool:
    """Whether the function may be given a TensorList."""
    return not entry.is_built_in or str(entry.function.__module__).endswith(".lists")

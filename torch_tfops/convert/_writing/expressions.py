"""Spells a node's call. Text from the graph appears only as an escaped literal."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_tfops.convert._state import identifier
from torch_tfops.convert._writing.copying import Preamble

_INFIX = {
    **{operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/"},
    **{operator.floordiv: "//", operator.mod: "%", operator.pow: "**", operator.matmul: "@"},
    **{operator.and_: "&", operator.or_: "|", operator.xor: "^", operator.lshift: "<<"},
    **{operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="},
    **{operator.eq: "==", operator.ne: "!="},
}
_PREFIX = {operator.neg: "-", operator.invert: "~"}


class Speller:
    """`named` gives a node's variable or attribute, or None if it is to be spelled in place."""

    def __init__(
        self, preamble: Preamble, named: Callable[[fx.Node], str | None], dtype: torch.dtype
    ) -> None:
        self.preamble, self.named, self.dtype = preamble, named, dtype
        self.moving: dict[str, str] = {"dtype": "dtype", "device": "device"}  # their variables
        self.used: set[str] = set()
        # Spells a keyword's value in another way, such as an attribute of the layer, or declines.
        self.option: Callable[[str, Any], str | None] = lambda key, value: None

    def call(self, node: fx.Node) -> str:
        target: Any = node.target
        args: Any = node.args
        if node.op == "call_method":
            return f"{self._operand(args[0])}.{target}({self._arguments(args[1:], node.kwargs)})"
        if target in _INFIX:
            return f"{self._operand(args[0])} {_INFIX[target]} {self._operand(args[1])}"
        if target in _PREFIX:
            return _PREFIX[target] + self._operand(args[0])
        if target is operator.getitem:
            items = args[1] if isinstance(args[1], tuple) and len(args[1]) > 1 else args[1:]
            return f"{self._operand(args[0])}[{', '.join(map(self._index, items))}]"
        if target is getattr:
            return f"{self._operand(args[0])}.{args[1]}"
        name = getattr(target, "spelling", None) or target.__name__
        return f"{name}({self._arguments(args, node.kwargs)})"

    def value(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self.named(value) or self.call(value)
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.value(k)}: {self.value(x)}' for k, x in value.items())}}}"
        # A shape whose sizes are fixed, but for that of the batch.
        is_shape = isinstance(value, list) and len(value) > 1 and _is_size(value[0])
        if is_shape and (sizes := self.option("shape", value[1:])):
            return f"[{self.value(value[0])}, *{sizes}]"
        if isinstance(value, (list, tuple)):
            items = ", ".join(map(self.value, value))
            if hasattr(value, "_fields"):
                return f"{self._named_tuple(value)}({items})"
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if value is self.dtype or isinstance(value, torch.device):
            self.used.add(kind := "dtype" if value is self.dtype else "device")
            return self.moving[kind]
        return literal(value)

    def _operand(self, value: Any) -> str:
        text = self.value(value)
        is_open = isinstance(value, fx.Node) and not self.named(value)
        is_open = is_open and (value.target in _INFIX or value.target in _PREFIX)
        return f"({text})" if is_open or text.startswith("-") else text

    def _index(self, item: Any) -> str:
        if not isinstance(item, slice):
            return self.value(item)
        parts = [item.start, item.stop, *[item.step] * (item.step is not None)]
        return ":".join("" if part is None else self.value(part) for part in parts)

    def _arguments(self, args: Any, kwargs: Any) -> str:
        keywords = [
            f"{key}={self.option(key, x) or self.value(x)}"
            for key, x in kwargs.items()
            if key == identifier(key)
        ]
        if odd := {key: x for key, x in kwargs.items() if key != identifier(key)}:
            keywords.append(f"**{self.value(odd)}")
        return ", ".join([*map(self.value, args), *keywords])

    def _named_tuple(self, value: Any) -> str:
        tuples = self.preamble.tuples
        if type(value) not in tuples:
            name = tuples[type(value)] = f"_Result{len(tuples) or ''}"
            title = literal(identifier(type(value).__name__))
            fields = literal(list(value._fields))
            self.preamble.need("collections")
            self.preamble.definitions[name] = f"{name} = collections.namedtuple({title}, {fields})"
        return tuples[type(value)]


def _is_size(value: Any) -> bool:
    return isinstance(value, fx.Node) and value.target == "size"


def literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else "-" * (value < 0) + "torch.inf"
    if value is Ellipsis:
        return "..."
    if isinstance(value, str) and not {"'", '"'} & set(value):
        return f'"{ascii(value)[1:-1]}"'
    if value is None or isinstance(value, (str, int, float, torch.dtype, torch.memory_format)):
        return ascii(value)
    raise TypeError(f"convert: a {type(value).__name__} cannot be written as source")

"""The parameters and buffers of a converted module, and their names."""

import keyword
import re
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tfops.convert._graph import Names

ANCHOR = "anchor"  # an empty buffer, whose device and dtype follow `.to()`
_RESERVED = {*dir(torch.nn.Module()), ANCHOR, "source", "observe"}
_LARGEST_LITERAL = 16


def identifier(text: str) -> str:
    """ASCII that can be nothing but a name."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")
    if not name or name[0].isdigit():
        return f"x{name}"
    return f"{name}_" if keyword.iskeyword(name) else name


class Item(NamedTuple):
    value: Tensor
    is_parameter: bool
    is_literal: bool  # so it stands in the source, and not in the state_dict


class State:
    def __init__(self) -> None:
        self.items: dict[str, Item] = {}
        self.modules: dict[tuple[str, ...], str] = {(): ""}  # paths, by TensorFlow's scopes
        self.names: dict[str, Names] = {}

    def add_variable(self, name: str, value: Tensor, is_trainable: bool) -> str:
        is_parameter = is_trainable and (value.is_floating_point() or value.is_complex())
        return self._add(name.split("/"), Item(value, is_parameter, False))

    def add_constant(self, name: str, value: Tensor) -> str:
        is_literal = 0 < value.numel() <= _LARGEST_LITERAL and not value.is_complex()
        own = value.clone(memory_format=torch.contiguous_format)
        return self._add(
            ["constants", "_".join(name.split("/")[-3:])], Item(own, False, is_literal)
        )

    def _add(self, parts: list[str], item: Item) -> str:
        for depth in range(1, len(parts)):
            if (scope := tuple(parts[:depth])) not in self.modules:
                self.modules[scope] = self._child(self.modules[scope[:-1]], scope[-1])
        path = self._child(self.modules[tuple(parts[:-1])], parts[-1])
        self.items[path] = item
        return path

    def _child(self, parent: str, text: str) -> str:
        name = identifier(text)
        name = self.names.setdefault(parent, Names()).fresh(name + "_" * (name in _RESERVED))
        return f"{parent}.{name}" if parent else name

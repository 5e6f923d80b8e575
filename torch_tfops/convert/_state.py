"""The parameters and buffers of a converted module, and their names."""

import keyword
import re
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tfops.convert._graph import Names

ANCHOR = "anchor"  # an empty buffer, whose device and dtype follow `.to()`
LOSS_METHOD, CONSTRAINTS_METHOD = "regularization_loss", "apply_constraints"
_RESERVED = {*dir(torch.nn.Module()), ANCHOR, "source", "observe", LOSS_METHOD, CONSTRAINTS_METHOD}
_LARGEST_LITERAL = 16


def identifier(text: str) -> str:
    """ASCII that can be nothing but a name."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")
    if not name or name[0].isdigit():
        return f"x{name}"
    return f"{name}_" if keyword.iskeyword(name) else name


def is_uniform(value: Tensor) -> bool:
    return (
        value.numel() > 0 and not value.is_complex() and bool((value == value.flatten()[0]).all())
    )


class Item(NamedTuple):
    value: Tensor
    is_parameter: bool
    is_literal: bool  # so it stands in the source, and not in the state_dict
    # For a literal that never changes, a name for the copy that each of its users holds.
    label: str | None = None


class State:
    """Several graphs may share one: those of both modes, the regularisers and the constraints."""

    def __init__(self) -> None:
        self.items: dict[str, Item] = {}
        self.modules: dict[tuple[str, ...], str] = {(): ""}  # paths, by TensorFlow's scopes
        self.names: dict[str, Names] = {}
        self.variables: dict[int, str] = {}  # paths, by the `id` of a value
        self.filters: set[int] = set()  # the `id` of each value that a convolution takes
        self.constants: list[tuple[str, str]] = []  # the node's name and the path of each
        self.inherited: list[tuple[str, str]] | None = None  # those of the graphs before this one

    def start_next_graph(self) -> None:
        self.inherited = list(self.constants)

    def add_variable(self, name: str, value: Tensor, is_trainable: bool) -> str:
        if id(value) not in self.variables:
            is_parameter = is_trainable and (value.is_floating_point() or value.is_complex())
            self.variables[id(value)] = self._add(name.split("/"), Item(value, is_parameter, False))
        return self.variables[id(value)]

    def add_seed(self, name: str, value: Tensor) -> str:
        """A seed advances, but stays out of the state_dict, as torch's own generator does."""
        if id(value) not in self.variables:
            parts = ["seeds", "_".join(name.split("/")[-2:])]
            self.variables[id(value)] = self._add(parts, Item(value, False, True))
        return self.variables[id(value)]

    def add_constant(self, name: str, value: Tensor) -> str:
        is_literal = 0 < value.numel() <= _LARGEST_LITERAL and not value.is_complex()
        if not is_literal and self.inherited is not None:
            if (path := self._inherited_path(name, value)) is not None:
                return path
            is_literal = is_uniform(value)
        parts, own = name.split("/"), value.clone(memory_format=torch.contiguous_format)
        label = "_".join(parts[-2:] if len(parts[-1]) < 3 else parts[-1:]).lower()
        item = Item(own, False, is_literal, label if is_literal else None)
        self.constants.append((name, self._add(["constants", "_".join(parts[-3:])], item)))
        return self.constants[-1][1]

    def child(self, parent: str, text: str) -> str:
        """A new path below `parent`."""
        name = identifier(text)
        name = self.names.setdefault(parent, Names()).fresh(name + "_" * (name in _RESERVED))
        return f"{parent}.{name}" if parent else name

    def _inherited_path(self, name: str, value: Tensor) -> str | None:
        for _, path in sorted(self.inherited or (), key=lambda pair: pair[0] != name):
            other = self.items[path].value
            if other.dtype == value.dtype and torch.equal(other, value):
                return path
        return None

    def _add(self, parts: list[str], item: Item) -> str:
        for depth in range(1, len(parts)):
            if (scope := tuple(parts[:depth])) not in self.modules:
                self.modules[scope] = self.child(self.modules[scope[:-1]], scope[-1])
        path = self.child(self.modules[tuple(parts[:-1])], parts[-1])
        self.items[path] = item
        return path

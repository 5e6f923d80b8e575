"""What one layer holds besides its sublayers: weights, constants and options."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops.convert._state import ANCHOR, Item, State, is_uniform
from torch_tfops.convert._values import as_numbers
from torch_tfops.convert._writing.copying import Preamble
from torch_tfops.convert._writing.expressions import literal
from torch_tfops.convert._writing.layers import Layer

# These become arguments of the constructor, so that many layers share one class.
_OPTIONS = "strides", "padding", "dilations", "rate", "shape"


class Attributes:
    """Collects them while the layer's methods are written. `dtype` is the module's float dtype."""

    def __init__(
        self,
        layer: Layer,
        weights: dict[str, Item],
        state: State,
        preamble: Preamble,
        dtype: torch.dtype,
    ) -> None:
        self.layer, self.weights, self.state = layer, weights, state
        self.preamble, self.dtype = preamble, dtype
        self.constants: dict[str, str] = {}  # names, by the source of each value
        self.options: dict[str, str] = {}
        self.has_anchor = False

    def is_copied(self, path: str) -> bool:
        """Whether it is a small constant, of which each layer has its own copy."""
        return path in self.state.items and self.state.items[path].label is not None

    def spelled(self, path: str) -> str:
        if not self.is_copied(path):
            return f"self.{self._relative(path)}"
        item = self.state.items[path]
        if (source := _as_source(item.value)) not in self.constants:
            self.constants[source] = self.fresh(str(item.label))
        return f"self.{self.constants[source]}"

    def option(self, key: str, value: Any) -> str | None:
        if key not in _OPTIONS or not self.layer.is_simple or not _is_plain(value):
            return None
        if key not in self.options and self.fresh(key) == key:
            self.options[key] = literal(value)
        return f"self.{key}" if self.options.get(key) == literal(value) else None

    def anchor(self) -> str:
        """A tensor whose device and float dtype follow `.to()`."""
        for name, item in self.weights.items() if self.layer.path else ():
            if item.value.dtype == self.dtype:
                return f"self.{name}"
        self.has_anchor = True
        return f"self.{ANCHOR}"

    def fresh(self, name: str) -> str:
        return self._relative(self.state.child(self.layer.path, name))

    def constructor(self) -> tuple[dict[str, str], list[str]]:
        """Its arguments, with their values for this layer, and its statements."""
        arguments, lines = {}, []
        is_leaf = bool(self.layer.calls) and not self.layer.children  # whose class may be shared
        if self.has_anchor and not self.layer.path:
            lines.append("# `.to()` moves an empty anchor, which gives the device and float dtype.")
        if self.has_anchor:
            lines.append(_literal_buffer(ANCHOR, f"torch.zeros(0, dtype={self.dtype})"))
        for name, (value, is_parameter, is_literal, _) in self.weights.items():
            if is_literal:
                lines.append(_literal_buffer(name, _as_source(value)))
                continue
            shape = literal(list(value.shape))
            if is_leaf and name not in ("self", "super", "torch", "tfops"):
                arguments[name], shape = shape, name
            zeros = f"torch.zeros({shape}, dtype={value.dtype})"
            if id(value) in self.state.filters:
                self.preamble.need("tfops")
                zeros = f"tfops.arrange_filters({zeros})"
            lines.append(
                f"self.{name} = torch.nn.{'Parameter' if is_parameter else 'Buffer'}({zeros})"
            )
        lines += [_literal_buffer(name, source) for source, name in self.constants.items()]
        lines += [f"self.{name} = {name}" for name in self.options]
        return arguments | self.options, lines

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self.layer.path}.") if self.layer.path else path


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value))
        if isinstance(value, list)
        else isinstance(value, (int, float, str))
    )


def _literal_buffer(name: str, source: str) -> str:
    return f"self.{name} = torch.nn.Buffer({source}, persistent=False)"


def _as_source(value: Tensor) -> str:
    if value.numel() > 4 and is_uniform(value):
        number = literal(as_numbers(value.flatten()[0]))
        return f"torch.full({list(value.shape)}, {number}, dtype={value.dtype})"
    return f"torch.tensor({literal(as_numbers(value))}, dtype={value.dtype})"

"""Writes the whole file: imports, the model, its layers, and the helpers that they call."""

import builtins
import re
import sys
import textwrap
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from torch_tfops.convert._graph import Names
from torch_tfops.convert._state import CONSTRAINTS_METHOD, LOSS_METHOD, Item, State, identifier
from torch_tfops.convert._writing.attributes import Attributes
from torch_tfops.convert._writing.copying import Preamble
from torch_tfops.convert._writing.expressions import literal
from torch_tfops.convert._writing.functions import RETURN_LOSS, drop_dead_nodes
from torch_tfops.convert._writing.layers import Call, Layer, Tree, all_nodes
from torch_tfops.convert._writing.methods import body, layer_methods
from torch_tfops.convert._writing.standard import standard_layer
from torch_tfops.convert._writing.wrapping import INDENT, wrapped

_HEADER = '''\
"""A model converted from TensorFlow. Layers have their names from there, and start as zeros:

    model = Model()
    model.load_state_dict(torch.load("state_dict.pt"))
"""

from __future__ import annotations
'''
_TITLES = {
    **{op: op for op in ("Conv2D", "Conv3D")},
    **{op: "BatchNormalization" for op in ("FusedBatchNorm", "FusedBatchNormV3", "_Normalize")},
    "DepthwiseConv2dNative": "DepthwiseConv2D",
    "Conv2DBackpropInput": "Conv2DTranspose",
    "Conv3DBackpropInputV2": "Conv3DTranspose",
    "_LayerNorm": "LayerNormalization",
    "_Product": "Dense",
}
_ACTIVATION = re.compile(
    r"return (?:[\w.]+\.|(?=relu_))(\w*(?:lu6?|swish|sigmoid|tanh|soft\w+))_?\("
)
_DOCSTRINGS = {
    LOSS_METHOD: "The sum of the loss terms that depend on the weights alone.",
    CONSTRAINTS_METHOD: "Constrains the weights in place. Call it after each optimiser step.",
}


@dataclass
class Program:
    """All that is to be written."""

    state: State
    forward: dict[bool, fx.Graph]  # by the value of `training`; the module starts in the first
    methods: dict[str, fx.Graph] = field(default_factory=dict)
    warnings: dict[bool, str] = field(default_factory=dict)  # for each mode that it lacks
    layer_types: dict[str, str] = field(default_factory=dict)
    is_flat: bool = False  # so all of the code is in the model's own methods
    missing: dict[str, str] = field(default_factory=dict)  # why, for each method that it lacks


def write(program: Program) -> tuple[str, dict[str, Tensor]]:
    """The source of a class `Model`, and its state_dict."""
    file = _File(program)
    classes = [file.model(), *file.classes.values()]
    preamble = file.preamble
    imports = sorted(preamble.imports.values(), key=_import_order)
    # A function's defaults may name a constant, so those come first.
    helpers = sorted(preamble.definitions.values(), key=lambda x: x.startswith(("def ", "class ")))
    source = "\n\n\n".join(["\n".join([_HEADER, *imports]), *classes, *helpers]) + "\n"
    return source, {path: item.value for path, item in file.items.items() if not item.is_literal}


def _import_order(line: str) -> tuple[bool, bool, str]:
    package = line.split()[1].partition(".")[0]
    return package not in sys.stdlib_module_names, line.startswith("from"), line


class _File:
    def __init__(self, program: Program) -> None:
        self.program, self.state, self.preamble = program, program.state, Preamble()
        self.has_both_modes = len(program.forward) == 2
        graphs = [*program.forward.values(), *program.methods.values()]
        for graph in graphs:
            drop_dead_nodes(graph)
        used = {node.target for x in graphs for node in all_nodes(x) if node.op == "get_attr"}
        self.items = {path: item for path, item in self.state.items.items() if path in used}
        floats = {x.value.dtype for x in self.items.values() if x.value.is_floating_point()}
        has_one_dtype = len(floats) == 1 and any(x.is_parameter for x in self.items.values())
        self.dtype = floats.pop() if has_one_dtype else torch.float32

        # Training goes first, since it has all of the layers in their order.
        tree = self.tree = Tree(self.state, program.layer_types)
        self.forward = {
            mode: tree.cut(program.forward[mode], mode, program.is_flat)
            for mode in sorted(program.forward, reverse=True)
        }
        self.methods = {name: tree.cut(x, False, True) for name, x in program.methods.items()}
        self.weights: dict[str, dict[str, Item]] = {path: {} for path in tree.layers}
        for path, item in self.items.items():
            if item.label is None:
                parent, _, name = path.rpartition(".")
                self.weights[parent][name] = item
        self.standard = {
            path: standard_layer(layer, self.weights[path], self.state, self.has_both_modes)
            for path, layer in tree.layers.items()
        }
        for call in *self.forward.values(), *self.methods.values():
            self._import_for(call)
        if program.warnings:
            self.preamble.need("warnings")
        taken = *self.preamble.imports, *self.preamble.definitions, *dir(builtins), "Model"
        self.class_names = Names(taken)
        self.class_of: dict[tuple[str, ...], str] = {}  # by their lines
        self.classes: dict[str, str] = {}

    def model(self) -> str:
        root = self.tree.layers[""]
        children, attributes = self._children(root), self._attributes(root)
        params, lines = body(self.forward, attributes)
        if LOSS_METHOD in (*self.methods, *self.program.missing):
            params += ["*", f"{RETURN_LOSS}=False"]
        methods = [_method("forward", params, lines)]
        for name, call in self.methods.items():
            lines = [x for x in body({False: call}, attributes)[1] if x != "return None"]
            if name == LOSS_METHOD and not lines:
                lines = [f"return {attributes.anchor()}.new_zeros(())"]
            methods.append(_method(name, [], [f'"""{_DOCSTRINGS[name]}"""', *lines]))
        for name, reason in self.program.missing.items():
            methods.append(_method(name, [], _call("raise NotImplementedError", reason)))
        is_training = next(iter(self.program.forward))
        start = [] if is_training else ["self.eval()"]
        if self.program.warnings:
            methods.append(_method("train", ["mode=True"], _warning(self.program.warnings)))
            start = [] if is_training else ["super().train(False)"]
        lines = ["super().__init__()", *attributes.constructor()[1], *children, *start]
        return _class("Model", _joined([_method("__init__", [], lines), *methods]))

    def _import_for(self, call: Call) -> None:
        if (standard := self.standard[call.layer.path]) is not None:
            return self.preamble.need(standard)
        for step in call.steps:
            if isinstance(step, Call):
                self._import_for(step)
                continue
            for node in all_nodes([step]):
                if (spelling := getattr(node.target, "spelling", "")) is None:
                    self.preamble.copy(node.target)
                else:
                    self.preamble.need(spelling)

    def _attributes(self, layer: Layer) -> Attributes:
        return Attributes(layer, self.weights[layer.path], self.state, self.preamble, self.dtype)

    def _children(self, layer: Layer) -> list[str]:
        return [f"self.{name} = {self._layer(child)}" for name, child in layer.children.items()]

    def _layer(self, layer: Layer) -> str:
        """The call of its constructor. Layers with the same code share a class."""
        if (standard := self.standard[layer.path]) is not None:
            for call in (x for calls in layer.calls.values() for x in calls):
                call.params = call.params[:1]  # the others are constants that it has itself
            return standard
        children, attributes = self._children(layer), self._attributes(layer)
        methods = layer_methods(attributes, self.has_both_modes)
        arguments, lines = attributes.constructor()
        if lines or children:
            lines = ["super().__init__()", *lines, *children]
            methods.insert(0, _method("__init__", list(arguments), lines))
        title, code = self._title(layer), _joined(methods)
        key = title, *code
        if key not in self.class_of:
            name = self.class_of[key] = self._class_name(title, code)
            self.classes[name] = _class(name, code)
        return f"{self.class_of[key]}({', '.join(f'{k}={x}' for k, x in arguments.items())})"

    def _title(self, layer: Layer) -> str:
        """Keras's class, or the one that its main op suggests, or else its name."""
        steps = [step for calls in layer.calls.values() for step in calls[0].steps]
        ops = {str(x.meta["op"]).removeprefix("_Biased") for x in steps if isinstance(x, fx.Node)}
        titles = {_TITLES[op] for op in ops & _TITLES.keys()}
        is_clear = len(titles) == 1 and layer.is_simple and self.weights[layer.path]
        guess = titles.pop() if is_clear else _as_title(layer.scope)
        return self.tree.kind(layer.scope) or guess

    def _class_name(self, title: str, code: list[str]) -> str:
        """A second `Dense` that ends in a ReLU is a `DenseRelu`."""
        title = identifier(title)
        title = title[0].upper() + title[1:]
        ending = _ACTIVATION.search(code[-1])
        if ending and ending[1].replace("_", "") not in title.lower():
            title += _as_title(ending[1]).removeprefix(title.capitalize()).removeprefix("X")
        return self.class_names.fresh(title)


def _as_title(scope: str) -> str:
    words = [word for word in identifier(scope).split("_") if word and not word.isdigit()]
    return "".join(word[0].upper() + word[1:] for word in words) or "Layer"


def _warning(messages: dict[bool, str]) -> list[str]:
    lines = []
    for mode, message in messages.items():
        call = _call("warnings.warn", message, "stacklevel=2,")
        lines += ["if mode:" if mode else "if not mode:", *(INDENT + line for line in call)]
    return [*lines, "return super().train(mode)"]


def _call(function: str, message: str, *others: str) -> list[str]:
    *first, last = textwrap.wrap(message, 76, drop_whitespace=False)
    lines = [*map(literal, first), f"{literal(last)},", *others]
    return [f"{function}(", *(INDENT + line for line in lines), ")"]


def _method(name: str, params: list[str], lines: list[str]) -> list[str]:
    return [f"def {name}({', '.join(['self', *params])}):", *(INDENT + line for line in lines)]


def _joined(methods: list[list[str]]) -> list[str]:
    return [line for method in methods for line in ["", *method]][1:]


def _class(name: str, code: list[str]) -> str:
    lines = [part for line in code for part in wrapped((INDENT + line).rstrip())]
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(lines))
    return f"class {name}(torch.nn.Module):\n{text}"

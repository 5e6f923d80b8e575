"""Writes the whole file: imports, the class, and the helpers that it calls."""

from collections.abc import Iterator

import torch
from torch import Tensor, fx

from torch_tfops.convert._state import ANCHOR, Item, State
from torch_tfops.convert._values import as_numbers
from torch_tfops.convert._writing.copying import Preamble
from torch_tfops.convert._writing.expressions import literal
from torch_tfops.convert._writing.functions import all_nodes, drop_dead_nodes, write_forward

_HEADER = '''\
"""A model converted from TensorFlow. Each comment names the node that a line came from.

    model = Model()
    model.load_state_dict(torch.load("state_dict.pt"))
"""

from __future__ import annotations
'''


def write(graph: fx.Graph, state: State) -> tuple[str, dict[str, Tensor]]:
    """The source of a class `Model`, and its state_dict."""
    drop_dead_nodes(graph)
    used = {node.target for node in all_nodes(graph) if node.op == "get_attr"}
    items = {path: item for path, item in state.items.items() if path in used}
    preamble = Preamble()
    floats = {x.value.dtype for x in items.values() if x.value.is_floating_point()}
    is_uniform = len(floats) == 1 and any(x.is_parameter for x in items.values())
    dtype = floats.pop() if is_uniform else torch.float32
    forward = write_forward(graph, preamble, dtype)
    init = ["def __init__(self):", *(f"    {line}" for line in _initialize(items, dtype))]
    body = "\n".join(f"    {line}".rstrip() for line in [*init, "", *forward])
    while "\n\n\n" in body:
        body = body.replace("\n\n\n", "\n\n")
    imports = sorted(preamble.imports.values(), key=lambda line: (line.split()[1], line))
    parts = [f"class Model(torch.nn.Module):\n{body}", *_constants_first(preamble)]
    source = "\n\n\n".join(["\n".join([_HEADER, *imports]), *parts]) + "\n"
    return source, {path: item.value for path, item in items.items() if not item.is_literal}


def _constants_first(preamble: Preamble) -> list[str]:
    """A function's defaults may name them."""
    return sorted(preamble.definitions.values(), key=lambda x: x.startswith(("def ", "class ")))


def _initialize(items: dict[str, Item], dtype: torch.dtype) -> Iterator[str]:
    yield "super().__init__()"
    yield "# `.to()` moves this empty tensor, and forward takes its device and float dtype."
    yield f"self.{ANCHOR} = torch.nn.Buffer(torch.zeros(0, dtype={dtype}), persistent=False)"
    modules = set()
    for path, (value, is_parameter, is_literal) in items.items():
        parts = path.split(".")
        for module in (".".join(parts[:depth]) for depth in range(1, len(parts))):
            if module not in modules:
                modules.add(module)
                yield f"self.{module} = torch.nn.Module()"
        if is_literal:
            tensor = f"torch.tensor({literal(as_numbers(value))}, dtype={value.dtype})"
            yield f"self.{path} = torch.nn.Buffer({tensor}, persistent=False)"
        else:
            kind = "Parameter" if is_parameter else "Buffer"
            zeros = f"torch.zeros({list(value.shape)}, dtype={value.dtype})"
            yield f"self.{path} = torch.nn.{kind}({zeros})"

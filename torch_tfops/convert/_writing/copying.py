"""Copies the source of helpers, with whatever they use, so that a converted model stands alone."""

import ast
import dis
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch_tfops.convert._recording import Namespace

_PACKAGE = "torch_tfops.convert."
IMPORTS = {
    "math": "import math",
    "torch": "import torch",
    "functional": "from torch.nn import functional",
    "tfops": "import torch_tfops as tfops",
    "collections": "import collections",
    "warnings": "import warnings",
}


class Preamble:
    """Imports and definitions, by the global name that each binds."""

    def __init__(self) -> None:
        self.imports: dict[str, str] = {"torch": IMPORTS["torch"]}
        self.definitions: dict[str, str] = {}
        self.copied: set[Any] = set()
        self.tuples: dict[type, str] = {}  # the names of the results' named tuples

    def __contains__(self, name: str) -> bool:
        return name in self.imports or name in self.definitions

    def need(self, spelling: str) -> None:
        if (name := spelling.partition(".")[0]) in IMPORTS:
            self._bind(self.imports, name, IMPORTS[name])

    def copy(self, item: Any) -> None:
        """Adds a function or a class."""
        item = inspect.unwrap(item)
        if item in self.copied:
            return
        self.copied.add(item)
        text, tree = _source_of(item)
        self._bind(self.definitions, item.__name__, text)
        scope = vars(sys.modules[item.__module__]) if inspect.isclass(item) else item.__globals__
        if inspect.isfunction(item):
            cells = zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
            scope = scope | {name: cell.cell_contents for name, cell in cells}
        for name in dict.fromkeys(_global_names(compile(tree, "", "exec", dont_inherit=True))):
            if name in scope and name != "__name__":
                self._provide(name, scope[name], item)

    def _provide(self, name: str, value: Any, user: Any) -> None:
        home, own = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if isinstance(value, Namespace):
            self.need(name)
        elif inspect.ismodule(value):
            line = f"import {own}" + f" as {name}" * (own != name)
            self._bind(self.imports, name, IMPORTS[name] if _is_usual(name, value) else line)
        elif own == name and home is not None and (home == user.__module__ or _PACKAGE in home):
            self.copy(value)
        elif home and own and home != "__main__" and getattr(sys.modules[home], own, None) is value:
            self._bind(
                self.imports, name, f"from {home} import {own}" + f" as {name}" * (own != name)
            )
        elif _is_literal(value):
            self._bind(self.definitions, name, f"{name} = {value!r}")
        else:
            raise TypeError(
                f"convert: {user.__name__} uses {name}, a {type(value).__name__}, which cannot be "
                "written into the model's source. Make it inside the function."
            )

    def _bind(self, table: dict[str, str], name: str, text: str) -> None:
        if (self.imports | self.definitions).get(name, text) != text:
            raise ValueError(
                f"convert: the model's source needs two things named {name!r}. Rename the one "
                "that your registered function uses."
            )
        table[name] = text


def _is_usual(name: str, module: Any) -> bool:
    usual = {"functional": "torch.nn.functional", "tfops": "torch_tfops"}
    return usual.get(name) == module.__name__


def _source_of(item: Any) -> tuple[str, ast.Module]:
    """Without its decorators."""
    try:
        text = textwrap.dedent(inspect.getsource(item))
        tree = ast.parse(text)
    except (OSError, TypeError, SyntaxError):
        tree = None
    if tree is None or not isinstance(tree.body[0], (ast.FunctionDef, ast.ClassDef)):
        raise TypeError(
            f"convert: the source of {item!r} cannot be read. Write it with def, in a file or a "
            "notebook."
        )
    if tree.body[0].name != item.__name__:
        raise ValueError(f"convert: the file of {item!r} has changed since it was imported")
    tree.body[0].decorator_list = []
    return "\n".join(text.splitlines()[tree.body[0].lineno - 1 :]), tree


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False

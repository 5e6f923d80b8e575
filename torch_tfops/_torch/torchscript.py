"""Makes TorchScript refuse, with a way forward, whatever it would get wrong or cannot compile."""

import functools
import inspect
import sys
from typing import Any, NoReturn

import torch

is_jit_tracing = torch._C._is_tracing

_INSTEAD = "Use torch.export.export, and torch_tfops.export.lower to do without this package."


def refuse_tracing(op: str, what: str = "it") -> None:
    if torch.jit.is_tracing():  # which Dynamo can trace, unlike the quicker one
        raise NotImplementedError(
            f"{op}: torch.jit.trace would fix {what} at the example's sizes and values. {_INSTEAD}"
        )


def record_in_trace(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """In a trace, a size from a shape is a tensor. An op's schema would make it a constant."""
    schema = op._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    for argument in schema.arguments:
        values = given.get(argument.name)
        values = values if isinstance(values, (list, tuple)) else [values]
        if "Tensor" not in str(argument.type) and any(map(torch.is_tensor, values)):
            refuse_tracing(schema.name.removeprefix("tfops::"), argument.name)
    return op(*args, **kwargs)


def refuse_scripting(module_name: str) -> None:
    """Marks the module's public functions and classes."""
    module = sys.modules[module_name]
    for name in module.__all__:
        item, refuse = getattr(module, name), functools.partial(_refuse_scripting, name)
        if inspect.isfunction(item) or inspect.isclass(item):
            item.__prepare_scriptable__ = refuse  # type: ignore[union-attr]
        if inspect.isclass(item) and not issubclass(item, torch.nn.Module):
            item._jit_override_qualname = _WhenNamed()  # type: ignore[attr-defined]


def _refuse_scripting(name: str) -> NoReturn:
    raise NotImplementedError(f"{name}: torch.jit.script cannot compile it. {_INSTEAD}")


class _WhenNamed:
    """Scripted code prepares no class that it uses, but it does ask for its name."""

    def __get__(self, instance: Any, owner: Any) -> NoReturn:
        if sys._getframe(1).f_code.co_name == "_qualified_name":
            owner.__prepare_scriptable__()
        raise AttributeError("_jit_override_qualname")

"""The module that the loaders return: the written source, run."""

import hashlib
import linecache
import sys
from types import ModuleType
from typing import Any

import torch


class ConvertedModule(torch.nn.Module):
    """A converted model. `source` is the Python that it runs, as the command line writes it.

    A pickle holds that source, the tensors, and the few layers of `tfops.nn` that it uses.
    Called with a source, the class runs it, and makes a module whose state is zeros.

    Example:
        >>> source = "import torch; Model = torch.nn.Identity"
        >>> convert.ConvertedModule(source).source == source
        True
    """

    __module__ = "torch_tfops.convert"
    source: str

    def __new__(cls, source: str | None = None) -> "ConvertedModule":
        # Torch makes replicas from the class of an instance, with no arguments.
        return super().__new__(cls if source is None else _run(source)._Converted)

    def __init__(self, source: str) -> None:
        super().__init__()

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedModule, (self.source,), self.__getstate__()

    @staticmethod
    def _empty_layer(source: str, name: str) -> Any:
        """Pickles name this, to rebuild a layer whose class is in the source."""
        layer_class = getattr(_run(source), name)
        return layer_class.__new__(layer_class)

    _empty_layer.__func__.__module__ = __module__  # type: ignore[attr-defined]


def _reduce_layer(layer: Any) -> tuple[Any, ...]:
    kind, state = type(layer), layer.__getstate__()
    converted = getattr(sys.modules.get(kind.__module__), "_Converted", None)
    if converted is None:  # the user's own subclass
        return object.__new__, (kind,), state
    return ConvertedModule._empty_layer, (converted.source, kind.__name__), state


def _run(source: str) -> Any:
    # Dynamo imports a function's module by name, and tracebacks read its lines.
    name = f"converted_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module, file = ModuleType(name), f"<{name}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec"), vars(module))
        for item in vars(module).values():
            is_layer = isinstance(item, type) and issubclass(item, torch.nn.Module)
            if is_layer and item.__module__ == name:
                item.__reduce__ = _reduce_layer
        members = {"source": source, "__module__": ConvertedModule.__module__}
        vars(module)["_Converted"] = type(
            "ConvertedModule", (ConvertedModule, module.Model), members
        )
        sys.modules[name] = module
    return sys.modules[name]

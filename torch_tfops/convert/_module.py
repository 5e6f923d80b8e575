"""The module that the loaders return: the written source, run."""

import hashlib
import linecache
import sys
from types import ModuleType
from typing import Any

import torch


class ConvertedModule(torch.nn.Module):
    """A converted model. `source` is the Python that it runs, as the command line writes it.

    A pickle holds that source and the tensors, and names nothing else of ours but this class.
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
        return super().__new__(cls if source is None else _class_of(source))

    def __init__(self, source: str) -> None:
        super().__init__()

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedModule, (self.source,), self.__getstate__()


def _class_of(source: str) -> Any:
    # Dynamo imports a function's module by name, and tracebacks read its lines.
    name = f"converted_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module, file = ModuleType(name), f"<{name}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec"), vars(module))
        members = {"source": source, "__module__": ConvertedModule.__module__}
        vars(module)["_Converted"] = type(
            "ConvertedModule", (ConvertedModule, module.Model), members
        )
        sys.modules[name] = module
    return sys.modules[name]._Converted

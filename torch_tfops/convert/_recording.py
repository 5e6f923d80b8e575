"""Records calls into a torch.fx graph.

The table's functions use `torch`, `functional` and `tfops` from here. While a graph is recorded, a
call through those adds a node under its public name. At other times it is the real call, which
folds constants.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import torch as real_torch
from torch import fx

import torch_tfops
from torch_tfops.convert._graph import Type

__all__ = ["DEVICE", "functional", "helper", "tfops", "torch", "unpack"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The written code takes this device, and its usual float dtype, from the module, for `.to()`.
DEVICE = real_torch.device("cpu")


class Value(fx.Proxy):
    """A tensor or a size. What TensorFlow knows of a tensor's type is answered at once."""

    static = Type()

    def __getattr__(self, name: str) -> Any:
        dtype, shape = self.static
        if name.startswith("__"):  # NumPy asks, of the sizes that it holds
            raise AttributeError(name)
        if name == "dtype" and dtype is not None:
            return dtype
        if name == "ndim" and shape is not None:
            return len(shape)
        if name == "shape" and shape is not None:
            return tuple(self.size(dim) if n is None else n for dim, n in enumerate(shape))
        return super().__getattr__(name)

    def __len__(self) -> int:
        raise fx.proxy.TraceError("the length is not known")


class Recorder(fx.proxy.GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.origin: str | None = None  # the name of the TensorFlow node at work
        self.op: str | None = None  # and its op

    def proxy(self, node: fx.Node) -> Value:
        return Value(node, self)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any) -> fx.Node:
        node = self.graph.create_node(kind, target, args, kwargs, "node")
        node.meta |= {"origin": self.origin, "op": self.op}
        return node

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy("call_function", function, args, kwargs)

    def parameter(self, name: str = "x") -> Any:
        return self.create_proxy("placeholder", name, (), {})

    def attribute(self, path: str) -> Any:
        return self.create_proxy("get_attr", path, (), {})

    def output(self, value: Any) -> fx.Node:
        return self.create_node("output", "output", (self.create_arg(value),), {})

    def define(self, name: str, count: int, body: Callable[..., Any]) -> Any:
        """An inner function of `count` parameters. Its graph may use nodes of the outer ones."""
        outer, origin = self.graph, self.origin
        inner = self.graph = fx.Graph()
        self.output(body(*[self.parameter() for _ in range(count)]))
        self.graph, self.origin = outer, origin
        function = self.call(define, name)
        function.node.meta["graph"] = inner
        return function


def unpack(value: Any, count: int) -> list[Any]:
    """As `a, b = value`."""
    if isinstance(value, fx.Proxy):
        value.node.meta["count"] = count
    return [value[place] for place in range(count)]


def define(name: str) -> None:
    """The target of a node that stands for an inner function."""


_RECORDER: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar(
    "recorder", default=None
)


@contextlib.contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    token = _RECORDER.set(recorder)
    try:
        yield
    finally:
        _RECORDER.reset(token)


def recorded(function: _Function, spelling: str | None = None) -> _Function:
    """Makes one node of each call. Without a `spelling`, the function's source is copied."""

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        recorder = _RECORDER.get()
        return recorder.call(call, *args, **kwargs) if recorder else function(*args, **kwargs)

    result: Any = call
    result.spelling = spelling
    return result


def helper(function: _Function) -> _Function:
    """For code that needs real tensors. It is copied into the written source, and runs there."""
    return recorded(function)


class Namespace:
    def __init__(self, module: ModuleType, spelling: str) -> None:
        self.__module, self.__spelling = module, spelling

    def __getattr__(self, name: str) -> Any:
        value, spelling = getattr(self.__module, name), f"{self.__spelling}.{name}"
        if inspect.ismodule(value):
            value = Namespace(value, spelling)
        elif callable(value) and (not inspect.isclass(value) or name == "TensorArray"):
            value = recorded(value, spelling)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import torch
    from torch.nn import functional

    import torch_tfops as tfops
else:
    torch = Namespace(real_torch, "torch")
    functional = Namespace(real_torch.nn.functional, "functional")
    tfops = Namespace(torch_tfops, "tfops")

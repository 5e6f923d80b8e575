"""Lets `torch.fx.symbolic_trace` record a function as one node, under its public name."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.fx import Proxy

_Function = TypeVar("_Function", bound=Callable[..., Any])


def fx_leaf(function: _Function) -> _Function:
    """`torch.fx.wrap` would miss callers that have imported the function by name."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, Proxy):
                return value.tracer.create_proxy("call_function", call, args, kwargs)
        return function(*args, **kwargs)

    # Dynamo limits recompilation for each code object, so no two functions may share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    vars(call)["__prepare_scriptable__"] = lambda: function
    return cast(_Function, functools.update_wrapper(call, function))

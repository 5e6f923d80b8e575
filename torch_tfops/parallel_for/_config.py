"""The `pfor_config` of a loop body, through which it reduces across the iterations."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import TensorLike, as_tensor
from torch_tfops._core.composite import composite
from torch_tfops._core.traceable import truncated_quotient
from torch_tfops.parallel_for._iterations import NeedsAllIterations
from torch_tfops.parallel_for._primitives import AllIterations

# Dynamo must meet an op before it reaches a primitive. Exported programs name this, so it lasts.
_CONCAT = composite("pfor_reduce_concat(Tensor x, Tensor index) -> Tensor", AllIterations.op)


class PForConfig:
    """Every iteration gets the same result from each of these methods."""

    def __init__(self, index: Tensor, iters: int) -> None:
        self._index, self._iters = index, iters

    def reduce(self, fn: Callable[..., Any], *args: TensorLike) -> Any:
        """Calls `fn` on the `reduce_concat` of each of `args`."""
        return fn(*[self.reduce_concat(arg) for arg in args])

    def reduce_concat(self, x: TensorLike) -> Tensor:
        """Stacks the `x` of all iterations along a new first dimension."""
        stack = _CONCAT(as_tensor("pfor_config", "x", x, self._index.device), self._index)
        if stack.shape[0] < self._iters:
            raise NeedsAllIterations(
                f"pfor: a reduction needs all {self._iters} iterations at once, but "
                f"parallel_iterations is {stack.shape[0]}"
            )
        return stack

    def reduce_sum(self, x: TensorLike) -> Tensor:
        """The sum of the `x` of all iterations, in its dtype."""
        stack = self._numbers("reduce_sum", x)
        return stack.sum(0).to(stack.dtype)

    def reduce_mean(self, x: TensorLike) -> Tensor:
        """The mean of the `x` of all iterations. That of integers is rounded toward zero."""
        stack = self._numbers("reduce_mean", x)
        if stack.is_floating_point() or stack.is_complex():
            return stack.mean(0)
        return truncated_quotient(stack.sum(0), max(self._iters, 1)).to(stack.dtype)

    def _numbers(self, op: str, x: TensorLike) -> Tensor:
        stack = self.reduce_concat(x)
        if stack.dtype == torch.bool:
            raise ValueError(f"pfor_config.{op}: x must hold numbers, got {stack.dtype}")
        return stack


def with_config(loop_fn: Callable[..., Any], iters: int) -> Callable[[Tensor], Any]:
    """Passes `pfor_config` to a function that has a parameter of that name."""
    if not _takes_config(loop_fn):
        return loop_fn
    return lambda index: loop_fn(index, pfor_config=PForConfig(index, iters))


def _takes_config(function: Any) -> bool:
    """Dynamo cannot trace `inspect.signature` of an inner function."""
    if isinstance(function, functools.partial):
        return "pfor_config" not in function.keywords and _takes_config(function.func)
    if isinstance(function, torch.nn.Module):
        return _takes_config(function.forward)
    if hasattr(function, "__wrapped__"):
        return _takes_config(function.__wrapped__)
    if not isinstance(function, (FunctionType, MethodType)):
        return isinstance(function.__call__, MethodType) and _takes_config(function.__call__)
    code = function.__code__
    return "pfor_config" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

"""Shape arithmetic, on NumPy arrays that hold plain and symbolic numbers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, fx

from torch_tfops.convert import _recording
from torch_tfops.convert._graph import Node
from torch_tfops.convert._recording import helper, recorded, tfops

Sizes = npt.NDArray[np.object_]

LARGEST = 64  # anything with more elements is a tensor


def _folding(function: Callable[..., Any], spelling: str) -> Callable[..., Any]:
    symbolic = recorded(function, spelling)

    def call(*args: Any) -> Any:
        return symbolic(*args) if any(map(is_symbolic, args)) else function(*args)

    return call


def is_symbolic(value: Any) -> bool:
    return isinstance(value, fx.Proxy)


def _multiply(x: Any, y: Any) -> Any:
    return y if type(x) is int and x == 1 else x if type(y) is int and y == 1 else x * y


def _add(x: Any, y: Any) -> Any:
    return y if type(x) is int and x == 0 else x if type(y) is int and y == 0 else x + y


def is_natural(x: Any) -> bool:
    """Whether a number is surely not negative."""
    x = x.node if is_symbolic(x) else x
    if not isinstance(x, fx.Node):
        return isinstance(x, int) and x >= 0
    keeps_sign = x.target in (operator.add, operator.mul, operator.floordiv, operator.mod)
    return x.target in ("size", "numel") or (keeps_sign and all(map(is_natural, x.args)))


def _floor_divide(x: Any, y: Any) -> Any:
    """ONNX export truncates a quotient of sizes, so a negative one must leave no remainder."""
    return x // y if is_natural(x) and is_natural(y) else (x - x % y) // y


def choose(condition: Any, x: Any, y: Any) -> Any:
    if not is_symbolic(condition):
        return x if condition else y
    if (type(x), type(y)) == (int, int):
        return _recording.torch.sym_ite(condition, x, y)
    # `sym_ite` cannot choose between a plain number and a symbolic one.
    return y + (x - y) * _recording.torch.sym_ite(condition, 1, 0)


_max, _min = _folding(max, "max"), _folding(min, "min")
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": _add,
    "AddV2": _add,
    "Sub": operator.sub,
    "Mul": _multiply,
    "Neg": operator.neg,
    "Abs": operator.abs,
    "FloorDiv": _floor_divide,
    "FloorMod": operator.mod,
    "RealDiv": operator.truediv,
    "Maximum": _max,
    "Minimum": _min,
    "Floor": _folding(math.floor, "math.floor"),
    "Ceil": _folding(math.ceil, "math.ceil"),
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "LogicalNot": _folding(torch.sym_not, "torch.sym_not"),
    "Select": choose,
    "SelectV2": choose,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Prod": _multiply,
    "Sum": _add,
    "Max": _max,
    "Min": _min,
    "All": operator.and_,
    "Any": operator.or_,
}
# Ops that only move elements, with the inputs that hold those. The others must be constants.
_REARRANGING = {
    **dict.fromkeys(["StridedSlice", "Slice", "Gather", "GatherV2", "Unpack", "SplitV"], slice(1)),
    **dict.fromkeys(["Reshape", "ExpandDims", "Squeeze", "Transpose", "Tile"], slice(1)),
    **dict.fromkeys(["ReverseV2", "BroadcastTo", "StopGradient", "EnsureShape"], slice(1)),
    **dict.fromkeys(["Split", "Fill", "Concat"], slice(1, None)),
    "ConcatV2": slice(-1),
    "Pack": slice(None),
}
_COMPARISONS: dict[Any, str] = {
    **{operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="},
    **{operator.eq: "==", operator.ne: "!="},
}
_truncate = _folding(torch.sym_int, "torch.sym_int")


def as_sizes(value: Any) -> Sizes:
    """Of a number, a nested list of numbers, or a constant."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Tensor):
        return np.array(value.tolist(), dtype=object).reshape(value.shape)
    return np.array(value, dtype=object)


def settled(sizes: Sizes, dtype: torch.dtype) -> Sizes | Tensor:
    """A constant, if no element is symbolic."""
    if any(map(is_symbolic, sizes.flat)):
        return sizes
    return torch.tensor(sizes.tolist(), dtype=dtype).reshape(sizes.shape)


def compute(
    node: Node, inputs: Sequence[Any], fold: Callable[[list[Tensor]], list[Tensor]]
) -> list[Sizes] | None:
    """None if the op needs tensors. `fold` runs it on constants."""
    if any(math.prod(x.shape) > LARGEST for x in inputs):
        return None
    if node.op in _REARRANGING:
        return _rearrange(list(inputs), _REARRANGING[node.op], fold)
    arrays = [as_sizes(x) for x in inputs]
    if node.op == "Cast":
        return _cast(arrays[0], node.inputs[0].type.dtype, node.attrs["DstT"])
    if not _is_exact(node, inputs):
        return None
    if node.op in _ELEMENTWISE and (node.op != "Select" or arrays[0].shape == arrays[1].shape):
        return [as_sizes(np.frompyfunc(_ELEMENTWISE[node.op], len(arrays), 1)(*arrays))]
    is_whole = node.op in _REDUCTIONS and arrays[0].ndim == arrays[1].size <= 1
    if is_whole and arrays[0].size:
        total = as_sizes(functools.reduce(_REDUCTIONS[node.op], arrays[0].flat))
        return [total.reshape([1] * arrays[0].ndim) if node.attrs["keep_dims"] else total]
    return None


def _rearrange(
    inputs: list[Any], data: slice, fold: Callable[[list[Tensor]], list[Tensor]]
) -> list[Sizes] | None:
    """Runs the op on the numbers of the elements."""
    elements: list[Any] = []
    for place in range(len(inputs))[data]:
        array = as_sizes(inputs[place])
        inputs[place] = torch.arange(array.size).reshape(array.shape) + len(elements)
        elements += array.flat
    if not all(isinstance(x, Tensor) for x in inputs):
        return None
    pool = as_sizes(elements)
    return [pool[x.flatten().numpy()].reshape(x.shape) for x in fold(inputs)]


def _cast(array: Sizes, source: torch.dtype, target: torch.dtype) -> list[Sizes] | None:
    integers, floats = (torch.int32, torch.int64), (torch.float32, torch.float64)
    if source == target or (source in integers and target in integers + floats):
        return [array]
    if source in floats and target in integers:
        return [as_sizes(np.frompyfunc(_truncate, 1, 1)(array))]
    return None


def _is_exact(node: Node, inputs: Sequence[Any]) -> bool:
    """Whether Python's floats give what float32 would, for any likely size."""
    dtype = node.inputs[-1].type.dtype
    if node.op in ("Select", "SelectV2"):
        return dtype in (torch.int32, torch.int64) or isinstance(inputs[0], Tensor)
    if dtype == torch.bool:  # Dynamo finds a symbolic truth equal to nothing
        return node.op not in ("Equal", "NotEqual")
    if dtype != torch.float32 or node.attrs.get("_is_rounded"):
        return dtype in (torch.int32, torch.int64, torch.float32, torch.float64)
    if node.op == "RealDiv":
        return isinstance(inputs[1], Tensor) and bool((inputs[1].frexp()[0].abs() == 0.5).all())
    constants = [x for x in inputs if isinstance(x, Tensor)]
    return all(bool((x.frexp()[0] * 256 % 1 == 0).all()) for x in constants)


def _operands(number: Any) -> list[Any]:
    return [number.tracer.proxy(x) if isinstance(x, fx.Node) else x for x in number.node.args]


def is_maximum(sizes: Any) -> bool:
    """Export takes `max(n, 1)` for `n`, so a maximum that meets a tensor is taken of tensors."""
    is_scalar = isinstance(sizes, np.ndarray) and sizes.ndim == 0 and is_symbolic(sizes.item())
    return is_scalar and getattr(sizes.item().node.target, "spelling", None) == "max"


def as_truth(condition: Any) -> Any:
    """A condition on sizes, recorded again so that an exported program decides it as it runs.

    Export takes a comparison for settled if it follows from what torch has assumed, such as that no
    size is 0 or 1. One of tensors is never settled. Elsewhere the result is Python's own.
    """
    if not is_symbolic(condition) or condition.static.dtype is not None:  # a tensor already
        return condition
    target, operands = condition.node.target, _operands(condition)
    if target in _COMPARISONS:
        return compare_sizes(operands[0], _COMPARISONS[target], operands[1])
    if target in (operator.and_, operator.or_):
        return target(*map(as_truth, operands))
    if getattr(target, "spelling", None) == "torch.sym_not":
        return negated(as_truth(operands[0]))
    return condition


@helper
def compare_sizes(x: Any, how: str, y: Any) -> Any:
    if tfops.export.is_dynamic(x) or tfops.export.is_dynamic(y):
        x, y = torch.full((), x, dtype=torch.float64), torch.full((), y, dtype=torch.float64)
    if how in ("==", "!="):
        return x == y if how == "==" else x != y
    x, y = (x, y) if how[0] == "<" else (y, x)
    return x <= y if how[-1] == "=" else x < y


@helper
def negated(truth: Any) -> Any:
    return ~truth if isinstance(truth, Tensor) else not truth


@helper
def stacked_truths(truths: list[Any], shape: list[int], device: torch.device) -> Tensor:
    tensors = [x if isinstance(x, Tensor) else torch.full((), bool(x)) for x in truths]
    return torch.stack(tensors).reshape(shape).to(device)


def as_tensor(sizes: Sizes, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return stacked_truths([*map(as_truth, sizes.flat)], [*sizes.shape], _recording.DEVICE)
    if is_maximum(sizes):
        first, second = (as_tensor(as_sizes(x), dtype) for x in _operands(sizes.item()))
        return first.maximum(second)
    options: Any = {"dtype": dtype, "device": _recording.DEVICE}
    if sizes.ndim == 0:
        return _recording.torch.full((), sizes.item(), **options)
    return _recording.torch.tensor(sizes.tolist(), **options)

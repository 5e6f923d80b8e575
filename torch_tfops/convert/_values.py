"""Holds the value of each output, and gives it in the form that an entry asks for.

A value is a constant `Tensor`, an array of `Sizes`, or a `Value` that stands for a tensor.
"""

import math
import typing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tfops.convert import _sizes
from torch_tfops.convert._graph import Output, Type
from torch_tfops.convert._recording import Recorder, Value
from torch_tfops.convert._state import State
from torch_tfops.convert._table.registry import Index, Numbers, Operand

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def as_numbers(tensor: Tensor) -> Any:
    """As `tolist`, with the shortest spelling of a float32: 0.001, not 0.0010000000474974513."""
    if tensor.dtype != torch.float32:
        return tensor.tolist()
    if tensor.ndim:
        return [as_numbers(row) for row in tensor]
    short = float(str(tensor.numpy()[()]))
    # That of the largest float32 lies above it, and torch would refuse it.
    is_exact = abs(short) <= _LARGEST_FLOAT32 and float(np.float32(short)) == tensor.item()
    return short if is_exact else tensor.item()


def wants_numbers(kind: Any) -> bool:
    is_list = typing.get_origin(kind) is list
    return (
        wants_numbers(typing.get_args(kind)[0])
        if is_list
        else kind in (int, float, bool, int | None, Numbers)
    )


class Values:
    def __init__(self, recorder: Recorder, state: State | None = None) -> None:
        self.recorder, self.state = recorder, state or State()
        self.known: dict[Output, Any] = {}
        self.paths: dict[Output, str] = {}

    def __getitem__(self, output: Output) -> Any:
        node = output.node
        if node.op == "_Variable" and output not in self.known:
            name, value, is_trainable = node.attrs["variable"]
            if output not in self.paths:
                self.paths[output] = (
                    self.state.add_seed(name, value)
                    if node.attrs.get("is_seed")
                    else self.state.add_variable(name, value, is_trainable)
                )
            return self.typed(self.recorder.attribute(self.paths[output]), output.type)
        return self.known.get(output, output.constant)

    def typed(self, value: Any, type: Type) -> Value:
        result = Value(value.node, self.recorder)
        result.static = type
        return result

    def bind(self, outputs: list[Output], values: list[Any]) -> None:
        for output, value in zip(outputs, values, strict=True):
            if isinstance(value, np.ndarray):
                value = _sizes.settled(value, output.type.dtype)
            elif _sizes.is_symbolic(value):
                value = self.typed(value, output.type)
            self.known[output] = value

    def tensor(self, output: Output) -> Any:
        value = self[output]
        if isinstance(value, Value):
            return value
        type = Type(output.type.dtype, tuple(value.shape))
        if isinstance(value, np.ndarray):
            return self.typed(_sizes.as_tensor(value, type.dtype), type)
        if output not in self.paths:
            self.paths[output] = self.state.add_constant(output.node.name, value)
        stored = self.recorder.attribute(self.paths[output])
        if value.ndim == 0:
            stored.node.meta["constant"] = as_numbers(value)
        return self.typed(stored, type)

    def numbers(self, output: Output) -> Any:
        """A number or a nested list. Reading a tensor makes the graph depend on data."""
        value, shape = self[output], output.type.shape
        if isinstance(value, Tensor):
            return as_numbers(value)
        if isinstance(value, np.ndarray):
            return value.tolist()
        if output.node.op == "Pack" and output.node.attrs["axis"] == 0:  # keep what is known
            return [self.numbers(x) for x in output.node.inputs]
        if shape == ():
            number = value.item()
            number.node.meta["tensor"] = value
            return number
        listed = value.tolist()
        if shape is None or None in shape or math.prod(shape) > _sizes.LARGEST:  # type: ignore[arg-type]
            return listed
        return _spelled_out(listed, shape)

    def arguments(self, kinds: list[Any], groups: list[Any], folds: bool) -> list[Any]:
        """`groups` has an output, or a list of them, for each of the op's inputs."""
        kinds = kinds + [Any] * (len(groups) - len(kinds))
        pairs = list(zip(kinds, groups, strict=False))
        operands = [x for kind, x in pairs if kind == Operand]
        scalars = [x for x in operands if not folds and self._is_number(x)]
        scalars = [x for x in scalars if x.type.dtype != torch.bool]
        scalars = scalars[1:] if len(scalars) == len(operands) > 1 else scalars

        def argument(kind: Any, output: Any) -> Any:
            if isinstance(output, list):
                return [argument((*typing.get_args(kind), Any)[0], x) for x in output]
            is_scalar = output in scalars if kind == Operand else kind == Index
            if wants_numbers(kind) or (is_scalar and self._is_number(output)):
                return _with_depth(self.numbers(output), kind)
            return self[output] if folds else self.tensor(output)

        return [argument(*pair) for pair in pairs]

    def _is_number(self, output: Output) -> bool:
        value = self[output]
        is_plain = output.type.dtype not in (torch.complex64, torch.complex128)
        if not is_plain or isinstance(value, Value) or value.ndim or _sizes.is_maximum(value):
            return False
        # ONNX export rounds a Python float to float32, even beside a float64 tensor.
        is_wide = isinstance(value, Tensor) and value.dtype == torch.float64
        return not is_wide or bool(value.float() == value)


def _spelled_out(listed: Any, shape: Any) -> Any:
    return [_spelled_out(listed[i], shape[1:]) for i in range(shape[0])] if shape else listed


def _with_depth(numbers: Any, kind: Any) -> Any:
    """TensorFlow takes a scalar for a list of one, and in some ops the reverse."""
    if kind == list[int] and not isinstance(numbers, list) and not _is_listed(numbers):
        return [numbers]
    return numbers[0] if kind is int and isinstance(numbers, list) else numbers


def _is_listed(numbers: Any) -> bool:
    return isinstance(numbers, Value) and numbers.node.target == "tolist"

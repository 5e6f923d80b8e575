"""Turns TensorFlow's dtypes, tensors, attributes and op definitions into plain values."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from torch import Tensor

from torch_tfops.convert._graph import Node, Shape, Type
from torch_tfops.convert._values import as_numbers

_DTYPES = (
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
_HARMLESS_WITH_REFERENCES = "RefIdentity", "RefSwitch", "RefEnter", "IsVariableInitialized"
_EFFECTS_WITH_OUTPUTS = "CheckNumerics", "CheckNumericsV2", "RngReadAndSkip"


def as_dtype(dtype: Any) -> torch.dtype | str:
    name = tf.as_dtype(dtype).base_dtype.name
    return getattr(torch, name) if name in _DTYPES else name


def as_tensorflow_dtype(dtype: torch.dtype | str) -> Any:
    return tf.as_dtype(str(dtype).removeprefix("torch."))


def as_shape(shape: Any) -> Shape | None:
    shape = tf.TensorShape(shape)
    return None if shape.rank is None else tuple(shape.as_list())


def as_torch(array: Any) -> Any:
    """A copy. Strings stay in NumPy."""
    array = np.array(array, order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array) if array.dtype.name in _DTYPES else array


def as_tensorflow(tensor: Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        return tf.cast(tensor.float().numpy(force=True), tf.bfloat16)
    return tf.constant(tensor.numpy(force=True))


_READERS = {
    "s": lambda text: text.decode(errors="replace"),
    "i": int,
    "f": lambda number: as_numbers(torch.tensor(number, dtype=torch.float32, device="cpu")),
    "b": bool,
    "type": as_dtype,
    "shape": as_shape,
    "tensor": lambda proto: as_torch(tf.make_ndarray(proto)),
    "func": lambda function: function.name,
}


def as_value(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    if kind in _READERS:
        return _READERS[kind](getattr(attribute, kind))
    return [read(x) for kind, read in _READERS.items() for x in getattr(attribute.list, kind)]


@functools.cache
def _empty_graph() -> Any:
    return tf.Graph()


def definition(op: str) -> Any:
    """None for an op that this TensorFlow does not have."""
    try:
        return None if op.startswith("_") else _empty_graph().op_def_for_type(op)
    except RuntimeError:
        return None


def defaults(op_def: Any) -> dict[str, Any]:
    return {x.name: as_value(x.default_value) for x in op_def.attr if x.HasField("default_value")}


def dtypes_of(argument: Any, attrs: dict[str, Any]) -> list[Any]:
    """One for each tensor of an op's input or output, which may be a list."""
    if argument.type_list_attr:
        return list(attrs[argument.type_list_attr])
    dtype = attrs[argument.type_attr] if argument.type_attr else as_dtype(argument.type)
    return [dtype] * (attrs[argument.number_attr] if argument.number_attr else 1)


def grouped(node: Node, values: list[Any]) -> list[Any]:
    """Gathers the values of a node's inputs into a list, where the op takes one."""
    if (op_def := definition(node.op)) is None:
        return values
    groups, rest = [], iter(values)
    for argument in op_def.input_arg:
        if argument.number_attr or argument.type_list_attr:
            groups.append([next(rest) for _ in dtypes_of(argument, node.attrs)])
        else:
            groups.append(next(rest))
    return groups


def as_node(proto: Any, name: str, op_def: Any) -> Node:
    """A node with all its attributes, and no inputs yet."""
    attrs = {key: as_value(value) for key, value in proto.attr.items()}
    if op_def is None:
        return Node(name, proto.op, [], attrs, is_effect=True)
    attrs = defaults(op_def) | attrs
    if missing := [x.name for x in op_def.attr if x.name not in attrs]:
        raise ValueError(f"convert: the {proto.op} node {name!r} lacks the attributes {missing}")
    types = [Type(dtype) for x in op_def.output_arg for dtype in dtypes_of(x, attrs)]
    takes_reference = any(x.is_ref for x in op_def.input_arg)
    acts = not types or "PyFunc" in proto.op or proto.op in _EFFECTS_WITH_OUTPUTS
    is_effect = (op_def.is_stateful and acts) or (
        takes_reference and proto.op not in _HARMLESS_WITH_REFERENCES
    )
    return Node(name, proto.op, [], attrs, types, is_effect=is_effect)


def implied_attributes(op_def: Any) -> set[str]:
    """Those that the dtypes and counts of the inputs tell."""
    return {
        name for x in op_def.input_arg for name in (x.type_attr, x.number_attr, x.type_list_attr)
    }


def chosen_attributes(node: Node) -> list[str]:
    """Those that say something: not defaults, not notes, and not what the inputs tell anyway."""
    implied, usual = set(), {}
    if (op_def := definition(node.op)) is not None:
        implied, usual = implied_attributes(op_def), defaults(op_def)
    return [
        key
        for key, value in node.attrs.items()
        if not (key.startswith("_") or key in implied or (key in usual and usual[key] == value))
    ]

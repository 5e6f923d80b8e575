"""Calls TensorFlow's own op for a node: in a scratch graph for its shapes, or for its values."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from torch import Tensor

from torch_tfops.convert._graph import Node
from torch_tfops.convert._reading import protos


@functools.cache
def _raw_op(op: str) -> tuple[Callable[..., Any], list[str], dict[str, Any]]:
    """The function, the names of its inputs, and the attribute that each other argument sets.

    They are matched by position, since Python renames some: `squeeze_dims` is `axis`.
    """
    function, op_def = getattr(tf.raw_ops, op), protos.definition(op)
    names, count = list(inspect.signature(function).parameters)[:-1], len(op_def.input_arg)
    given = [x for x in op_def.attr if x.name not in protos.implied_attributes(op_def)]
    given.sort(key=lambda x: x.HasField("default_value"))
    return function, names[:count], dict(zip(names[count:], given, strict=True))


def has_raw_op(op: str) -> bool:
    return not op.startswith("_") and hasattr(tf.raw_ops, op)


def call(node: Node, inputs: list[Any]) -> list[Any]:
    function, names, attributes = _raw_op(node.op)
    arguments = dict(zip(names, protos.grouped(node, inputs), strict=False))
    for name, attr in attributes.items():
        if attr.name in node.attrs:
            arguments[name] = _as_attribute(attr.type, node.attrs[attr.name])
    return [x for x in tf.nest.flatten(function(**arguments)) if isinstance(x, tf.Tensor)]


def _as_attribute(kind: str, value: Any) -> Any:
    if kind.startswith("list("):
        return [_as_attribute(kind[5:-1], item) for item in value]
    if kind == "shape":
        return tf.TensorShape(value)
    return protos.as_tensorflow_dtype(value) if kind == "type" else value


def constant(value: Any) -> Any:
    return protos.as_tensorflow(value) if isinstance(value, Tensor) else tf.constant(value)

"""Calls TensorFlow's own op for a node: in a scratch graph for its shapes, or for its values."""

import functools
import inspect
import keyword
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from torch import Tensor

from torch_tfops.convert._graph import Node
from torch_tfops.convert._reading import protos


@functools.cache
def _raw_op(op: str) -> tuple[Callable[..., Any], list[str]]:
    function = getattr(tf.raw_ops, op)
    return function, list(inspect.signature(function).parameters)


def has_raw_op(op: str) -> bool:
    return not op.startswith("_") and hasattr(tf.raw_ops, op)


def call(node: Node, inputs: list[Any]) -> list[Any]:
    function, names = _raw_op(node.op)
    arguments = dict(zip(names, protos.grouped(node, inputs), strict=False))
    for attr in protos.definition(node.op).attr:
        name = attr.name + "_" * keyword.iskeyword(attr.name)
        if name in names and attr.name in node.attrs:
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

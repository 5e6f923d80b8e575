"""Asks TensorFlow for the rank and the fixed sizes of every value, in a graph that never runs."""

from typing import Any

import tensorflow as tf

from torch_tfops.convert._graph import Node, Output, Region, Type, walk
from torch_tfops.convert._reading import kernels, protos
from torch_tfops.convert._table.registry import is_built_in

_LARGEST_SIZES = 64  # a larger constant is not a shape, and its value tells nothing
_PASSING = "ReadVariableOp", "_OwnGradient", "_Input"
_FROM_DIAGONAL = "MatrixDiagV2", "MatrixDiagV3"


def infer(root: Region) -> None:
    with tf.Graph().as_default():
        _Inference().region(root)


def _common(first: Type, second: Type) -> Type:
    shape = tf.TensorShape(first.shape).most_specific_compatible_shape(tf.TensorShape(second.shape))
    return Type(first.dtype, protos.as_shape(shape))


class _Inference:
    def __init__(self) -> None:
        self.tensors: dict[Output, Any] = {}

    def region(self, region: Region) -> None:
        for node in region.nodes:
            self.tensors.update(zip(node.outputs, self._node(node), strict=False))

    def _tensor(self, output: Output) -> Any:
        if self.tensors.get(output) is None:
            value, (dtype, shape) = output.constant, output.type
            if value is not None and value.numel() <= _LARGEST_SIZES:
                self.tensors[output] = kernels.constant(value)
            else:
                dtype = protos.as_tensorflow_dtype(dtype)
                self.tensors[output] = tf.raw_ops.Placeholder(dtype=dtype, shape=shape)
        return self.tensors[output]

    def _node(self, node: Node) -> list[Any]:
        """Sets the node's types. Returns its tensors, if their values may tell later shapes."""
        if node.op == "Const":
            node.types = [Type(node.types[0].dtype, tuple(node.attrs["value"].shape))]
        elif node.op in _PASSING:
            node.types = [node.inputs[0].type]
        elif node.op == "_Lookup":
            keys, (dtype, rows) = node.inputs[0].type.shape, node.inputs[2].type
            node.types = [Type(dtype, None if keys is None else keys + (rows or ())[1:])]
        elif node.op == "_While":
            self._loop(node)
        elif node.regions:
            for branch in node.regions:
                self.region(branch)
            node.types = [x.type for x in node.regions[0].results]
            for branch in node.regions[1:]:
                node.types = list(map(_common, node.types, (x.type for x in branch.results)))
        elif kernels.has_raw_op(node.op):
            return self._op(node)
        return []

    def _op(self, node: Node) -> list[Any]:
        try:
            tensors = kernels.call(node, [self._tensor(x) for x in node.inputs])
        except (TypeError, ValueError, NotImplementedError):  # an unknown input, or a removed op
            return []
        node.types = [Type(protos.as_dtype(x.dtype), protos.as_shape(x.shape)) for x in tensors]
        diagonal = node.inputs[0].type.shape if node.op in _FROM_DIAGONAL else None
        if diagonal and diagonal[-1] is None:  # TensorFlow computes with that as if it were -1
            node.types = [Type(node.types[0].dtype, (*diagonal, None))]
            return []
        # The graph may have been told a rank by `set_shape`, which leaves no op.
        for port, noted in enumerate(node.attrs.get("_output_shapes", [])[: len(tensors)]):
            if node.types[port].shape is None and noted is not None:
                node.types[port] = Type(node.types[port].dtype, (None,) * len(noted))
                tensors[port] = None
        # TensorFlow evaluates what a shape depends on, and must never do so with file access.
        return tensors if is_built_in(node.op) else []

    def _loop(self, node: Node) -> None:
        [body] = node.regions
        declared = [param.types[0] for param in body.params]
        types = [
            first.type if given.shape is None or first.type.dtype != given.dtype else given
            for given, first in zip(declared, node.inputs, strict=True)
        ]
        while True:
            for param, type in zip(body.params, types, strict=True):
                param.types = [type]
            for output in (x for inner in (*body.params, *walk(body)) for x in inner.outputs):
                self.tensors.pop(output, None)
            self.region(body)
            node.types = [
                _common(type, result.type) if given.shape is None else type
                for given, type, result in zip(declared, types, body.results[1:], strict=True)
            ]
            if node.types == types:
                return
            types = node.types

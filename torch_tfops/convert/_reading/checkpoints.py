"""Finds each variable's value in a checkpoint, from the graph's restore op, which is never run."""

import math
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from torch_tfops.convert._graph import Node, Variable, split_tensor_name, walk
from torch_tfops.convert._passes.plumbing import simplify
from torch_tfops.convert._reading.parsing import Parser
from torch_tfops.convert._reading.protos import as_torch

VARIABLE_OPS = "VarHandleOp", "VariableV2", "Variable"
_OBJECTS = "_CHECKPOINTABLE_OBJECT_GRAPH"


class Checkpoint:
    def __init__(self, meta_graph: Any, prefix: str | None) -> None:
        self.meta_graph, self.prefix = meta_graph, prefix
        self.reader: Any = None

    def value_of(self, node: Node) -> Variable | None:
        if node.op not in VARIABLE_OPS or self.prefix is None:
            return None
        try:
            if self.reader is None:
                self._open()
            key, part = self.keys.get(node.name, (node.name, ""))
            if not self.reader.has_tensor(key):
                return None
            value = as_torch(self.reader.get_tensor(key)[_as_slices(part)])
        except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"convert: the checkpoint {self.prefix!r} is missing or damaged: {error}"
            ) from None
        shape = node.attrs["shape"]
        if shape and None not in shape and math.prod(shape) and tuple(value.shape) != shape:
            raise ValueError(
                f"convert: the variable {node.name!r} has shape {list(shape)}, but the checkpoint "
                f"{self.prefix!r} gives it {list(value.shape)}"
            )
        name, is_trainable = self.objects.get(key) or (node.name, self._is_trainable(node.name))
        return Variable(name or node.name, value, is_trainable)

    def _open(self) -> None:
        self.reader = tf.train.load_checkpoint(self.prefix)
        self.keys = _restored_keys(self.meta_graph)
        self.objects = self._saved_objects()
        collections = self.meta_graph.collection_def
        self.trainable = None
        if "variables" in collections:
            found = collections.get("trainable_variables")
            variables = map(VariableDef.FromString, found.bytes_list.value if found else ())
            self.trainable = {split_tensor_name(x.variable_name)[0] for x in variables}

    def _saved_objects(self) -> dict[str, tuple[str, bool]]:
        """TF2 numbers its objects alike in the checkpoint and in the model."""
        if not self.reader.has_tensor(_OBJECTS):
            return {}
        stored = TrackableObjectGraph.FromString(self.reader.get_tensor(_OBJECTS))
        pairs = zip(stored.nodes, self.meta_graph.object_graph_def.nodes, strict=False)
        return {
            attribute.checkpoint_key: (saved.variable.name, saved.variable.trainable)
            for entry, saved in pairs
            if saved.HasField("variable")
            for attribute in entry.attributes
        }

    def _is_trainable(self, name: str) -> bool:
        """A bare GraphDef does not say, so there only the usual names of statistics are known."""
        return "moving_" not in name if self.trainable is None else name in self.trainable


def _restored_keys(meta_graph: Any) -> dict[str, tuple[str, str]]:
    if not (restore := meta_graph.saver_def.restore_op_name):
        return {}
    region = Parser(meta_graph.graph_def).region([], [restore])
    simplify(region)
    keys = {}
    for node in walk(region):
        if node.op == "AssignVariableOp" and node.inputs[1].node.op == "RestoreV2":
            variable, (source, port) = node.inputs
            key, part = (x.node.attrs["value"][port].decode() for x in source.inputs[1:])
            keys[variable.node.name] = key, part
    return keys


def _as_slices(part: str) -> tuple[slice, ...]:
    """A partitioned variable's part reads as `10 4 5,5:-`: the whole shape, then start,length."""
    extents = [x.split(",") for x in part.split()[-1].split(":")] if part else []
    return tuple(
        slice(None) if x == ["-"] else slice(int(x[0]), int(x[0]) + int(x[1])) for x in extents
    )

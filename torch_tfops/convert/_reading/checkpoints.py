"""Finds each variable's value in a checkpoint, under the key that the graph's Saver gives it."""

import math
import os
import re
import shutil
import tempfile
import weakref
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from torch_tfops.convert._graph import Node, Variable, split_tensor_name, walk
from torch_tfops.convert._passes.plumbing import simplify
from torch_tfops.convert._reading.parsing import Parser
from torch_tfops.convert._reading.protos import as_torch
from torch_tfops.convert._reading.restoring import cudnn_parameters

VARIABLE_OPS = "VarHandleOp", "VariableV2", "Variable"
PART = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_OBJECTS = "_CHECKPOINTABLE_OBJECT_GRAPH"
_WILDCARDS = re.compile(r"[][*?\\]")
_RESTORES = "RestoreV2", "RestoreSlice", "Restore"


def as_prefix(given: str | os.PathLike[str]) -> str:
    """Of a checkpoint's folder, or of one of its files."""
    path = os.path.expanduser(given)
    if not Path(path).is_dir():
        return PART.sub("", path)
    if (prefix := latest(Path(path))) is None:
        known = sorted(x.name for x in Path(path).glob("*.index"))
        raise ValueError(f"convert: name one checkpoint in {path!r}, which has {known or 'none'}")
    return prefix


def latest(folder: Path) -> str | None:
    """The folder's only checkpoint, or that which its file `checkpoint` names."""
    if (state := folder / "checkpoint").is_file():
        # The path is that of the machine which trained the model, so only its end counts.
        text = state.read_text(encoding="utf-8", errors="replace")
        name = re.search(r'^model_checkpoint_path: "(?:.*[/\\])?(.*)"', text, re.MULTILINE)
        if name and any((folder / f"{name[1]}{end}").is_file() for end in (".index", "")):
            return os.path.join(folder, name[1])
    indices = list(folder.glob("*.index"))
    return PART.sub("", str(indices[0])) if len(indices) == 1 else None


def without_wildcards(prefix: str, folder: str) -> str:
    """TensorFlow reads a prefix as a glob pattern, so one with `[1]` is linked into `folder`."""
    if not _WILDCARDS.search(prefix):
        return prefix
    source, name = os.path.split(os.path.abspath(f"{prefix}.index"))
    name = name.removesuffix(".index")
    for file in Path(source).iterdir() if Path(source).is_dir() else ():
        if PART.sub("", file.name) == name:
            Path(folder, "checkpoint" + file.name[len(name) :]).symlink_to(file)
    return os.path.join(folder, "checkpoint")


class Checkpoint:
    def __init__(self, meta_graph: Any, prefix: str | None) -> None:
        self.meta_graph, self.prefix = meta_graph, prefix
        self.reader: Any = None
        self.objects: dict[str, tuple[str, bool]] = {}
        self.keys: dict[str, list[tuple[str, str]]] = {}

    @cached_property
    def path(self) -> str:
        """The prefix, as TensorFlow must be given it."""
        folder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return without_wildcards(str(self.prefix), folder)

    def read(self, variable: str) -> Any:
        """The array for a variable's node, or None."""
        if self.prefix is None:
            return None
        try:
            if self.reader is None:
                self._open()
            keys = [x for x in self._keys_of(variable) if self.reader.has_tensor(x[0])]
            values = [np.asarray(self.reader.get_tensor(x))[_as_slices(part)] for x, part in keys]
        except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"convert: the checkpoint {self.prefix!r} is missing or damaged: {error}"
            ) from None
        if any(not np.array_equal(x, values[0]) for x in values[1:]):
            raise ValueError(
                f"convert: the graph's Savers restore {variable!r} from any of "
                f"{[key for key, _ in keys]}. To choose, convert `saver.export_meta_graph()`."
            )
        return values[0] if values else self._packed.get(variable)

    @cached_property
    def _packed(self) -> dict[str, Any]:
        return cudnn_parameters(self.meta_graph, self.path)

    def value_of(self, node: Node, array: Any = None) -> Variable | None:
        """`array` replaces the stored value."""
        if node.op not in VARIABLE_OPS:
            return None
        stored = self.read(node.name)
        if array is None and stored is None:
            return None
        value = as_torch(stored if array is None else array)
        shape = node.attrs["shape"]
        if shape and None not in shape and math.prod(shape) and tuple(value.shape) != shape:
            raise ValueError(
                f"convert: the variable {node.name!r} has shape {list(shape)}, but the checkpoint "
                f"{self.prefix!r} gives it {list(value.shape)}"
            )
        key, _ = self._keys_of(node.name)[0]
        own = node.name, stored is not None and self._is_trainable(node.name)
        name, is_trainable = self.objects.get(key, own)
        return Variable(name or node.name, value, is_trainable)

    def _keys_of(self, variable: str) -> list[tuple[str, str]]:
        return self.keys.get(variable, [(variable, "")])

    def _open(self) -> None:
        self.reader = tf.compat.v1.train.NewCheckpointReader(self.path)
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


def _restored_keys(meta_graph: Any) -> dict[str, list[tuple[str, str]]]:
    """By variable, its keys and parts. Without a SaverDef, every Saver in the graph is asked."""
    restores = [meta_graph.saver_def.restore_op_name]
    if not restores[0]:
        restores = [x.name for x in meta_graph.graph_def.node if x.name.endswith("/restore_all")]
    region = Parser(meta_graph.graph_def).region([], restores)
    simplify(region)
    keys: dict[str, list[tuple[str, str]]] = {}
    for node in walk(region):
        if node.op == "AssignVariableOp" and node.inputs[1].node.op in _RESTORES:
            variable, (source, port) = node.inputs
            key, *part = (x.node.attrs["value"].flat[port].decode() for x in source.inputs[1:])
            known = keys.setdefault(variable.node.name, [])
            if (entry := (key, "".join(part))) not in known:
                known.append(entry)
    return keys


def _as_slices(part: str) -> tuple[slice, ...]:
    """A partitioned variable's part reads as `10 4 5,5:-`: the whole shape, then start,length."""
    extents = [x.split(",") for x in part.split()[-1].split(":")] if part else []
    return tuple(
        slice(None) if x == ["-"] else slice(int(x[0]), int(x[0]) + int(x[1])) for x in extents
    )

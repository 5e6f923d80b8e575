"""Finds the entries of lookup tables: in a graph's initialisers or checkpoint, or in a live one."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from torch_tfops.convert._graph import Node, Region
from torch_tfops.convert._passes.plumbing import simplify
from torch_tfops.convert._reading import kernels, protos
from torch_tfops.convert._reading.parsing import Parser
from torch_tfops.convert._reading.restoring import evaluate

Entries = tuple[Any, Any]  # keys and values, as tensors, or NumPy arrays of strings

_FROM_TENSORS = "LookupTableImport", "InitializeTable"
_FROM_FILE = "InitializeTableFromTextFile"


def of_captures(captured: Mapping[str, Any]) -> Callable[[Node, Any, Any], Entries | None]:
    """For the tables that a function captured, by the names of their placeholders."""

    def table_of(node: Node, key_dtype: Any, value_dtype: Any) -> Entries | None:
        if node.name not in captured or key_dtype is None:
            return None
        try:
            return _export(captured[node.name], key_dtype, value_dtype)
        except tf.errors.OpError:  # it was never initialised
            return None

    return table_of


def _export(handle: Any, key_dtype: Any, value_dtype: Any) -> Entries | None:
    dtypes = {"Tkeys": key_dtype, "Tvalues": value_dtype}
    dtypes = {key: protos.as_tensorflow_dtype(dtype) for key, dtype in dtypes.items()}
    keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, **dtypes)
    # A DenseHashTable exports its buckets as a matrix, and does not say which are empty.
    return None if keys.ndim != 1 else (protos.as_torch(keys), protos.as_torch(values))


class GraphTables:
    """The tables of a MetaGraph. No file is read but its checkpoint and its assets.

    `init_ops` name the ops that run when it is loaded, and `assets` has a path for each tensor that
    is fed one.
    """

    def __init__(
        self,
        meta_graph: Any,
        prefix: str | None,
        init_ops: Sequence[str],
        assets: Mapping[str, str | os.PathLike[str]],
    ) -> None:
        self.meta_graph, self.prefix, self.init_ops = meta_graph, prefix, init_ops
        self.assets = {name.removesuffix(":0"): os.fspath(path) for name, path in assets.items()}

    def table_of(self, table: Node, key_dtype: Any, value_dtype: Any) -> Entries | None:
        if table.op.startswith("MutableDense"):
            return None
        for node in self._region.nodes:
            kind = node.op.removesuffix("V2")
            if kind not in (*_FROM_TENSORS, _FROM_FILE) or not _are_same(
                node.inputs[0].node, table
            ):
                continue
            if kind == _FROM_FILE:
                return self._read_asset(node, key_dtype, value_dtype)
            keys, values = (evaluate(self._region, x, self.prefix) for x in node.inputs[1:])
            if keys is not None and values is not None:
                return protos.as_torch(keys), protos.as_torch(values)
        return None

    @functools.cached_property
    def _region(self) -> Region:
        """A frozen graph names no init op, so every initialiser that it still holds counts."""
        graph_def, restore = self.meta_graph.graph_def, self.meta_graph.saver_def.restore_op_name
        kinds = *_FROM_TENSORS, _FROM_FILE
        targets = [node.name for node in graph_def.node if node.op.removesuffix("V2") in kinds]
        targets += [*self.init_ops, *([restore] if restore and self.prefix else [])]
        region = Parser(graph_def).region([], targets)
        simplify(region)
        return region

    def _read_asset(self, node: Node, key_dtype: Any, value_dtype: Any) -> Entries | None:
        if (path := self._asset_path(node.inputs[1].node)) is None:
            return None
        dtypes = map(protos.as_tensorflow_dtype, (key_dtype, value_dtype))
        handle = tf.raw_ops.AnonymousHashTable(key_dtype=next(dtypes), value_dtype=next(dtypes))
        initializer = Node(node.name, f"{_FROM_FILE}V2", attrs=node.attrs)
        try:
            kernels.call(initializer, [handle, tf.constant(path)])
        except tf.errors.OpError as error:
            raise ValueError(
                f"convert: the vocabulary {path!r} is missing or damaged: {error.message}"
            ) from None
        return _export(handle, key_dtype, value_dtype)

    def _asset_path(self, source: Node) -> str | None:
        """TF2 copies an asset's path to a variable, from which the initialiser reads it."""
        if source.op == "ReadVariableOp":
            for node in self._region.nodes:
                if node.op == "AssignVariableOp" and node.inputs[0] == source.inputs[0]:
                    return self.assets.get(node.inputs[1].node.name)
        return self.assets.get(source.name)


def _are_same(first: Node, second: Node) -> bool:
    """Nodes with one `shared_name` stand for one table."""
    shared = first.attrs.get("shared_name")
    return first.name == second.name or bool(shared and shared == second.attrs.get("shared_name"))

"""Runs a stored graph in TensorFlow, from the state that its checkpoint and init op give it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import function_deserialization

from torch_tfops.convert._graph import Names, Node, Variable
from torch_tfops.convert._reading import initializers, tables
from torch_tfops.convert._reading.checkpoints import VARIABLE_OPS, Checkpoint
from torch_tfops.convert._reading.subgraphs import Index, with_port

v1 = tf.compat.v1
_RESTORING = {"RestoreV2", "RestoreSlice", "Restore"}


class StoredGraph:
    """Each run has a new session, so no run sees the state that another left."""

    def __init__(
        self, meta_graph: Any, prefix: str | None, inputs: list[str], results: list[str]
    ) -> None:
        self.meta_graph, self.prefix = meta_graph, prefix
        self.inputs, self.results = list(map(with_port, inputs)), list(map(with_port, results))
        self.checkpoint = Checkpoint(meta_graph, prefix)
        is_saved_model = prefix is not None and Path(prefix).parts[-2:] == ("variables",) * 2
        self.assets = Path(str(prefix)).parents[1] / "assets" if is_saved_model else None
        self.asset_feeds = initializers.asset_feeds(meta_graph, self.assets)

    def value_of(self, node: Node) -> Variable | None:
        if node.op not in VARIABLE_OPS:
            return None
        return self.checkpoint.value_of(node, self._initialized.get(node.name))

    def table_of(self, table: Node, key_dtype: Any, value_dtype: Any) -> Any:
        return self._tables.table_of(table, key_dtype, value_dtype)

    def run(self, values: Sequence[Any]) -> list[Any]:
        with self._imported(self.results, values) as (graph, fed), self._session(graph) as session:
            return session.run(self.results, fed)

    def gradients(
        self, inputs: Sequence[Any], upstream: Mapping[int, Any], is_wanted: Callable[[Any], bool]
    ) -> list[tuple[Any, Any]]:
        """The value and gradient of each wanted input or weight.

        `upstream` has the gradients of the results, by their places.
        """
        used = self.index.upstream(self.results, self.inputs)
        if any(node.op in ("Enter", "Switch", "RefSwitch") for node in used):
            raise NotImplementedError("an imported graph lacks the contexts of TF1's control flow")
        with self._imported(self.results, inputs, is_differentiable=True) as (graph, fed):
            weights = [x.name for x in used if x.op in ("Const", *VARIABLE_OPS)]
            sources = [*fed, *(graph.get_tensor_by_name(f"{name}:0") for name in weights)]
            reads = {x: _read(x) for x in sources if _read(x).dtype.is_floating}
            with self._session(graph) as session:
                values = dict(zip(reads, session.run(list(reads.values()), fed), strict=True))
            sources = [x for x, value in values.items() if is_wanted(value)]
            results = [graph.get_tensor_by_name(self.results[place]) for place in upstream]
            grads = tf.gradients(results, sources, list(map(tf.constant, upstream.values())))
            pairs = [(x, y) for x, y in zip(sources, grads, strict=True) if y is not None]
            fetches = [tf.convert_to_tensor(grad) for _, grad in pairs]
            # Differentiating a loop changes its op, which a session that is open would not see.
            with self._session(graph) as session:
                found = dict(zip((x for x, _ in pairs), session.run(fetches, fed), strict=True))
        return [(values[x], found.get(x)) for x in sources]

    @cached_property
    def index(self) -> Index:
        return Index(self.meta_graph.graph_def)

    @cached_property
    def init_steps(self) -> list[str]:
        return initializers.steps(self.meta_graph, self.index, self.asset_feeds)

    @cached_property
    def restore_op(self) -> str | None:
        """None if the graph has none, or if it does more than read a checkpoint."""
        name = self.meta_graph.saver_def.restore_op_name
        outside = self.index.reaching_outside(self.index.upstream([name]))
        return name if name and self.prefix is not None and outside <= _RESTORING else None

    @cached_property
    def _tables(self) -> tables.GraphTables:
        path = None if self.prefix is None else self.checkpoint.path
        return tables.GraphTables(self.meta_graph, path, self.init_steps, self.asset_feeds)

    @cached_property
    def _initialized(self) -> dict[str, Any]:
        """The variables that the init op uses, as it leaves them."""
        if not initializers.assigns_variables(self.init_steps, self.index):
            return {}
        names = [x.name for x in self.index.upstream(self.init_steps) if x.op in VARIABLE_OPS]
        try:
            with self._imported([], []) as (graph, _), self._session(graph) as session:
                return session.run({x: _read(graph.get_tensor_by_name(f"{x}:0")) for x in names})
        except tf.errors.OpError as error:
            raise ValueError(f"convert: the model's init op fails: {error.message}") from None

    @contextlib.contextmanager
    def _imported(
        self, results: list[str], values: Sequence[Any], is_differentiable: bool = False
    ) -> Iterator[tuple[Any, dict[Any, Any]]]:
        """A graph with a new placeholder for each input, and the feeds for those."""
        inputs = dict(zip(self.inputs, map(np.asarray, values), strict=False))
        if outside := self.index.reaching_outside(self.index.upstream(results, inputs)):
            raise NotImplementedError(f"the graph holds {sorted(outside)}, which are never run")
        targets = [*results, *self.init_steps, self.restore_op or ""]
        part = self.index.extract(self.index.upstream(targets, inputs))
        names = Names(self.index.nodes)
        stand_ins = {name: names.fresh("input") for name in inputs}
        for node in part.node:
            node.input[:] = [stand_ins.get(with_port(x), x) for x in node.input]
            if node.op == "Placeholder" and f"{node.name}:0" in inputs:  # kept by a control edge
                node.CopyFrom(v1.NodeDef(name=node.name, op="NoOp"))
        present = {node.name for node in part.node}
        for name, value in inputs.items():
            dtype = tf.string if value.dtype.kind in "OSU" else tf.as_dtype(value.dtype)
            node = part.node.add(name=stand_ins[name], op="Placeholder")
            node.attr["dtype"].type = dtype.as_datatype_enum
            if is_differentiable:  # some gradient functions need ranks
                node.attr["shape"].shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
            if name in results and name.endswith(":0") and name[:-2] not in present:
                result = part.node.add(name=name[:-2], op="Identity", input=[node.name])
                result.attr["T"].type = dtype.as_datatype_enum
        with tf.Graph().as_default() as graph:
            if is_differentiable:
                _import_with_gradients(part, graph)
            else:
                tf.import_graph_def(part, name="")
            fed = {graph.get_tensor_by_name(f"{stand_ins[x]}:0"): y for x, y in inputs.items()}
            yield graph, fed

    @contextlib.contextmanager
    def _session(self, graph: Any) -> Iterator[Any]:
        config = v1.ConfigProto(device_count={"GPU": 0})  # where TF32 would round products
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with v1.Session(graph=graph, config=config) as session:
            names = {tensor.name for op in graph.get_operations() for tensor in op.outputs}
            assets = {x: path for x, path in self.asset_feeds.items() if x in names}
            self._restore(session, assets)
            session.run([graph.get_operation_by_name(x) for x in self.init_steps], assets)
            yield session

    def _restore(self, session: Any, assets: dict[str, str]) -> None:
        if self.restore_op is not None:
            file = {self.meta_graph.saver_def.filename_tensor_name: self.checkpoint.path}
            # It fails on a checkpoint that was stripped of the optimiser's variables.
            with contextlib.suppress(tf.errors.NotFoundError):
                return session.run(self.restore_op, assets | file)
        fed, assignments = {}, []
        for op in session.graph.get_operations():
            if op.type in VARIABLE_OPS and (value := self.checkpoint.read(op.name)) is not None:
                fed[given := v1.placeholder(op.get_attr("dtype"))] = value
                if op.type == "VarHandleOp":
                    assign = tf.raw_ops.AssignVariableOp(resource=op.outputs[0], value=given)
                else:
                    assign = tf.raw_ops.Assign(ref=op.outputs[0], value=given, validate_shape=False)
                assignments.append(assign)
        return session.run(assignments, fed)


def _read(tensor: Any) -> Any:
    if tensor.op.type != "VarHandleOp":
        return tensor
    return tf.raw_ops.ReadVariableOp(resource=tensor, dtype=tensor.op.get_attr("dtype"))


def _import_with_gradients(graph_def: Any, graph: Any) -> None:
    """As `tf.saved_model.load` does. A function that is only imported cannot be differentiated."""
    functions = function_deserialization.load_function_def_library(graph_def.library)
    for node in graph_def.node:
        function_deserialization.fix_node_def(node, functions, "")
    tf.import_graph_def(graph_def, name="")
    renamed = {tf.compat.as_bytes(function.name): function for function in functions.values()}
    function_deserialization._restore_gradient_functions(graph, renamed, {})

"""Models from SavedModels and GraphDefs. No saved Python object is revived."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from torch_tfops.convert._model import Model, Sparse
from torch_tfops.convert._reading import checkpoints, endpoints, kinds
from torch_tfops.convert._reading.sessions import StoredGraph
from torch_tfops.convert._reading.subgraphs import Index
from torch_tfops.convert._reading.switches import switches

v1 = tf.compat.v1
Names = str | Sequence[str] | Mapping[str, str]
DEFAULT_SIGNATURE = "serving_default"
_LAST_WITHOUT_SCALAR_PLACEHOLDERS = 21  # a GraphDef version


def meta_graphs(file: Path) -> list[Any]:
    """Those of a SavedModel, with the one for inference first. TF Hub gives that one no tags."""
    proto = kinds.read_proto(file)
    if not isinstance(proto, SavedModel):
        raise ValueError(f"convert: {str(file)!r} is damaged, or is not a SavedModel")
    order = {("serve",): 0, (): 1}
    return sorted(proto.meta_graphs, key=lambda x: order.get(tuple(x.meta_info_def.tags), 2))


def signatures(graphs: list[Any]) -> list[str]:
    return sorted({x for graph in graphs for x in graph.signature_def if not x.startswith("__")})


def variables_prefix(file: Path) -> str:
    return str(file.absolute().parent / "variables" / "variables")


def saved_model(file: Path, graphs: list[Any], signature: str) -> Model:
    known = signatures(graphs)
    if signature == DEFAULT_SIGNATURE and signature not in known:
        signature = known[0] if len(known) == 1 else "default" if "default" in known else signature
    if signature not in known:
        raise ValueError(
            f"convert: {str(file.parent)!r} has no signature {signature!r}; "
            + (f"it has {known}" if known else "it was saved without any")
        )
    meta_graph = next(x for x in graphs if signature in x.signature_def)
    inputs: list[str] = []
    results: list[str] = []
    definition = meta_graph.signature_def[signature]
    arguments = {key: _places(x, inputs) for key, x in sorted(definition.inputs.items())}
    structure = {key: _places(x, results) for key, x in sorted(definition.outputs.items())}
    _restore_originals(meta_graph)
    _open_old_placeholders(meta_graph.graph_def)
    return graph_model(meta_graph, variables_prefix(file), inputs, results, arguments, structure)


def _restore_originals(meta_graph: Any) -> None:
    """Given a Keras 3 model, `tf.saved_model.save` restores only copies of its variables."""
    nodes = {node.name: node for node in meta_graph.graph_def.node}
    restore = nodes.get(meta_graph.saver_def.restore_op_name)
    for place, name in enumerate(restore.input if restore else ()):
        read = nodes.get(f"{name}/Initializer/ReadVariableOp")
        if restore and read and read.input[0] not in restore.input:
            restore.input[place] = read.input[0]


def graph_def(
    source: Any,
    inputs: Names | None,
    outputs: Names | None,
    checkpoint: str | os.PathLike[str] | None,
    updates: Sequence[str],
) -> Model:
    """`source` is a proto, a Graph, or the Path of a graph's file."""
    meta_graph = _as_meta_graph(source)
    _open_old_placeholders(meta_graph.graph_def)
    index = Index(meta_graph.graph_def)
    outputs = endpoints.sole_sink(index) if outputs is None else outputs
    results, updates = _as_names("outputs", outputs), _as_names("updates", updates)
    if not results:
        raise ValueError("convert: outputs must name at least one tensor")
    if inputs is None:
        left_out = switches(meta_graph.graph_def)  # these follow `train()` and `eval()`
        inputs = endpoints.inputs_for(index, results + updates, left_out)
    fed = _as_names("inputs", inputs)
    keys = inputs if isinstance(inputs, Mapping) else [x.removesuffix(":0") for x in fed]
    structure: Any = 0 if isinstance(outputs, str) else tuple(range(len(results)))
    if isinstance(outputs, Mapping):
        structure = dict(zip(outputs, structure, strict=True))
    arguments = {key: place for place, key in enumerate(keys)}
    prefix = _own_checkpoint(source) if checkpoint is None else checkpoints.as_prefix(checkpoint)
    model = graph_model(meta_graph, prefix, fed, results, arguments, structure)
    model.updates = updates
    return model


def graph_model(
    meta_graph: Any,
    prefix: str | None,
    inputs: list[str],
    results: list[str],
    arguments: dict[str, Any],
    structure: Any,
) -> Model:
    stored = StoredGraph(meta_graph, prefix, inputs, results)
    model = Model(meta_graph.graph_def, inputs, results, arguments, structure, stored.value_of)
    model.run, model.reference, model.table_of = stored.run, stored, stored.table_of
    return model


def _own_checkpoint(source: Any) -> str | None:
    """A Saver writes `x.meta` beside the checkpoint `x`."""
    if not (isinstance(source, Path) and source.name.endswith(".meta")):
        return None
    prefix = checkpoints.as_prefix(source)
    return prefix if any(os.path.isfile(prefix + end) for end in (".index", "")) else None


def _open_old_placeholders(graph_def: Any) -> None:
    """Early versions wrote an unknown shape as a scalar's."""
    if graph_def.versions.producer <= _LAST_WITHOUT_SCALAR_PLACEHOLDERS:
        for node in graph_def.node:
            if node.op == "Placeholder" and not node.attr["shape"].shape.dim:
                node.attr["shape"].shape.unknown_rank = True


def _as_names(argument: str, given: Any) -> list[str]:
    names = given.values() if isinstance(given, Mapping) else given
    names = [names] if isinstance(names, str) or not hasattr(names, "__len__") else list(names)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"convert: {argument} must be names, such as 'logits:0', got {given!r}")
    return names


def _as_meta_graph(source: Any) -> Any:
    """Never the caller's own proto, since we edit it."""
    if isinstance(source, Path):
        source = kinds.read_proto(source)
    if isinstance(source, tf.Graph):
        with source.as_default():
            return v1.train.export_meta_graph()
    if isinstance(source, v1.GraphDef):
        return v1.MetaGraphDef(graph_def=source)
    if not isinstance(source, v1.MetaGraphDef):
        raise TypeError(
            "convert: graph_def must be a GraphDef, a MetaGraphDef, a Graph or a path, got "
            f"{type(source).__name__}"
        )
    copy = v1.MetaGraphDef()
    copy.CopyFrom(source)
    return copy


def _places(info: Any, names: list[str]) -> Any:
    """Adds the names of a signature's tensor, or of its parts."""

    def place(name: str) -> int:
        names.append(name)
        return len(names) - 1

    if info.HasField("coo_sparse"):
        parts = (getattr(info.coo_sparse, f"{x}_tensor_name") for x in Sparse._fields)
        return Sparse(*map(place, parts))
    if info.HasField("composite_tensor"):
        return tuple(place(part.name) for part in info.composite_tensor.components)
    return place(info.name)

"""Models from SavedModels and GraphDefs. No saved Python object is revived."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from torch_tfops.convert._model import Model, Sparse
from torch_tfops.convert._reading.checkpoints import Checkpoint

_OTHER_FILES = {
    ".keras": "Load it with Keras, and pass it to from_keras",
    ".h5": "Load it with Keras, and pass it to from_keras",
    ".pb": "For a frozen graph, use from_graph_def",
}


def saved_model(path: str | os.PathLike[str], signature: str) -> Model:
    folder = Path(path)
    if not folder.exists():
        raise FileNotFoundError(f"convert: there is no SavedModel at {str(folder)!r}")
    folder = folder.parent if folder.stem == "saved_model" and folder.is_file() else folder
    if folder.is_file():
        advice = _OTHER_FILES.get(folder.suffix, "A SavedModel is a folder")
        raise ValueError(f"convert: {str(folder)!r} is a file, and not a SavedModel. {advice}.")
    files = [x for x in (folder / "saved_model.pb", folder / "saved_model.pbtxt") if x.is_file()]
    if not files:
        raise FileNotFoundError(f"convert: the folder {str(folder)!r} has no saved_model.pb")
    graphs = _read(files[0], SavedModel(), lambda proto: proto.meta_graphs).meta_graphs
    graphs = sorted(graphs, key=lambda graph: list(graph.meta_info_def.tags) != ["serve"])
    found = [x for x in graphs if signature in x.signature_def and not signature.startswith("__")]
    if not found:
        known = sorted({x for graph in graphs for x in graph.signature_def if x[:2] != "__"})
        raise ValueError(
            f"convert: {str(folder)!r} has no signature {signature!r}; "
            + (f"it has {known}" if known else "it was saved without any")
        )
    inputs: list[str] = []
    results: list[str] = []
    definition = found[0].signature_def[signature]
    arguments = {key: _places(x, inputs) for key, x in sorted(definition.inputs.items())}
    structure = {key: _places(x, results) for key, x in sorted(definition.outputs.items())}
    prefix = str(folder / "variables" / "variables")
    _restore_originals(found[0])
    return _model(found[0], prefix, inputs, results, arguments, structure)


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
    inputs: str | Sequence[str] | Mapping[str, str],
    outputs: str | Sequence[str] | Mapping[str, str],
    checkpoint: str | os.PathLike[str] | None,
    updates: Sequence[str],
) -> Model:
    fed, results = _as_names("inputs", inputs), _as_names("outputs", outputs)
    if not results:
        raise ValueError("convert: outputs must name at least one tensor")
    keys = inputs if isinstance(inputs, Mapping) else [x.removesuffix(":0") for x in fed]
    structure: Any = 0 if isinstance(outputs, str) else tuple(range(len(results)))
    if isinstance(outputs, Mapping):
        structure = dict(zip(outputs, structure, strict=True))
    arguments = {key: place for place, key in enumerate(keys)}
    prefix = None if checkpoint is None else _as_prefix(os.fspath(checkpoint))
    model = _model(_as_meta_graph(source), prefix, fed, results, arguments, structure)
    model.updates = _as_names("updates", updates)
    return model


def _as_prefix(path: str) -> str:
    """Of a checkpoint's folder, or of one of its files."""
    latest = tf.train.latest_checkpoint(path) if Path(path).is_dir() else None
    return latest or re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)


def _as_names(argument: str, given: Any) -> list[str]:
    names = given.values() if isinstance(given, Mapping) else given
    names = [names] if isinstance(names, str) or not hasattr(names, "__len__") else list(names)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"convert: {argument} must be names, such as 'logits:0', got {given!r}")
    return names


def _as_meta_graph(source: Any) -> Any:
    v1 = tf.compat.v1
    if isinstance(source, (str, os.PathLike)):
        path = Path(source)
        if not path.is_file():
            raise FileNotFoundError(f"convert: there is no file {str(path)!r}")
        if path.suffix == ".meta":
            return _read(path, v1.MetaGraphDef(), lambda proto: proto.graph_def.node)
        source = _read(path, v1.GraphDef(), lambda proto: proto.node)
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
    return source


def _read(path: Path, proto: Any, content: Callable[[Any], Any]) -> Any:
    kind = type(proto).__name__
    try:
        if path.suffix == ".pbtxt":
            text_format.Parse(path.read_text(encoding="utf-8"), proto)
        else:
            proto.ParseFromString(path.read_bytes())
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError):
        raise ValueError(f"convert: {str(path)!r} is truncated, or is not a {kind}") from None
    if not content(proto):
        raise ValueError(f"convert: {str(path)!r} is empty, or is not a {kind}")
    return proto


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


def _model(
    meta_graph: Any, prefix: str | None, inputs: list[str], results: list[str], *nests: Any
) -> Model:
    saver = meta_graph.saver_def

    def run(values: list[Any]) -> Any:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(meta_graph.graph_def, name="")
            if prefix is not None and saver.restore_op_name:
                session.run(saver.restore_op_name, {saver.filename_tensor_name: prefix})
            fed = zip(map(_with_port, inputs), (value.numpy() for value in values), strict=True)
            return session.run(list(map(_with_port, results)), dict(fed))

    can_run = prefix is None or saver.restore_op_name
    value_of = Checkpoint(meta_graph, prefix).value_of
    arguments, structure = nests
    graph = meta_graph.graph_def
    return Model(graph, inputs, results, arguments, structure, value_of, run if can_run else None)


def _with_port(name: str) -> str:
    return name if ":" in name else f"{name}:0"

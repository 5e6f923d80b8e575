"""Tells a file's kind by its content, and finds the model in a folder or an archive."""

import contextlib
import enum
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import tensorflow as tf
from google.protobuf import empty_pb2, message, text_format, unknown_fields
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from torch_tfops.convert._reading import archives, checkpoints

_HEAD = 512
_DEEPEST = 8  # folders below the one that was named
_KERAS_PARTS = {"config.json", "model.weights.h5"}
_TEXT_START = re.compile(
    rb"(\xef\xbb\xbf)?\s*(#|(node|library|versions|meta_info_def|graph_def|meta_graphs"
    rb"|saved_model_schema_version)\b)"
)
_BINARY_STARTS = b"\x08", b"\x0a", b"\x12", b"\x22"  # the tags of those protos' first fields
_CHECKPOINT_END = bytes.fromhex("57fb808b247547db")  # of an index, or a whole checkpoint of TF 0.x
_ONNX_FIELDS = {(1, 0), (7, 2)}  # numbers and wire types, of `ir_version` and `graph`


class Kind(enum.Enum):
    SAVED_MODEL = "a SavedModel"
    GRAPH = "a graph"
    KERAS = "a Keras model"
    WEIGHTS = "a file of weights alone"


class Found(NamedTuple):
    kind: Kind
    path: Path  # a file, but for the folder of an unzipped Keras model


@contextlib.contextmanager
def opened(given: str | os.PathLike[str]) -> Iterator[Found]:
    """The model at a path. What is unpacked from an archive lasts until the block ends."""
    path = Path(given).expanduser()
    # `models.zip/small` names a model inside an archive.
    outer = next(x for x in (path, *path.parents) if x.exists())
    if not (outer.is_file() and archives.is_archive(_head(outer))) or _is_keras_zip(outer):
        yield _find(path, str(given))
        return
    with tempfile.TemporaryDirectory() as folder:
        archives.unpack(outer, Path(folder))
        yield _find(folder / path.relative_to(outer), str(given))


def read_proto(path: Path) -> Any:
    """A SavedModel, GraphDef or MetaGraphDef, stored as binary or text. None for any other file."""
    head = _head(path)
    is_text, is_binary = _TEXT_START.match(head), head.startswith(_BINARY_STARTS)
    if not (is_text or is_binary):
        return None
    data = path.read_bytes()
    for kind in SavedModel, tf.compat.v1.GraphDef, tf.compat.v1.MetaGraphDef:
        # A text may start with a newline, which is a binary tag too.
        with contextlib.suppress(message.DecodeError, UnicodeDecodeError):
            if is_binary and _holds_a_graph(proto := kind.FromString(data)):
                return proto
        with contextlib.suppress(text_format.ParseError, UnicodeDecodeError):
            if is_text and _holds_a_graph(
                proto := text_format.Parse(data.decode("utf-8-sig"), kind())
            ):
                return proto
    return None


def _holds_a_graph(proto: Any) -> bool:
    """Almost any proto parses as any other, so the fields must make sense too."""
    if isinstance(proto, SavedModel):
        return any(map(_holds_a_graph, proto.meta_graphs))
    nodes = getattr(proto, "graph_def", proto).node
    return bool(nodes) and all(x.name and re.fullmatch(r"[\w>.-]+", x.op) for x in nodes)


def _find(path: Path, shown: str) -> Found:
    if path.is_dir():
        return _choose(path, shown)
    # The prefix of a checkpoint stands for its graph, or else for its weights.
    names = [path, Path(f"{path}.meta"), Path(f"{path}.index")]
    file = next((x for x in names if x.is_file()), None)
    if file is None:
        raise FileNotFoundError(f"convert: there is no SavedModel or other model at {shown!r}")
    if checkpoints.PART.search(file.name) or _is_checkpoint(file):
        prefix = checkpoints.as_prefix(file)
        names = [Path(f"{prefix}.meta"), Path(f"{prefix}.index"), file]
        file = next(x for x in names if x.is_file())
    if (kind := _kind_of(file)) is None:
        raise ValueError(f"convert: {shown!r} {_describe(file)}.")
    return Found(kind, file)


def _choose(folder: Path, shown: str) -> Found:
    found = list(_search(folder, _DEEPEST))
    found = [x for x in found if x.kind is not Kind.WEIGHTS] or found
    if not found:
        files = [x for x in folder.iterdir() if x.is_file()]
        why = f": {files[0].name!r} {_describe(files[0])}" if len(files) == 1 else ""
        raise FileNotFoundError(f"convert: {shown!r} has no saved_model.pb or other model{why}")
    # TensorFlow Serving keeps versions in numbered folders, and takes the highest.
    versions = {x.path.parent for x in found if x.path.parent.name.isdecimal()}
    if len(versions) == len(found) and len({x.parent for x in versions}) == 1:
        return max(found, key=lambda x: int(x.path.parent.name))
    if len(found) > 1:
        names = [str(Path(shown, x.path.relative_to(folder))) for x in found]
        raise ValueError(f"convert: {shown!r} holds several models. Name one of {names}.")
    return found[0]


def _search(folder: Path, depth: int) -> Iterator[Found]:
    if all((folder / name).is_file() for name in _KERAS_PARTS):
        yield Found(Kind.KERAS, folder)
        return
    for name in "saved_model.pb", "saved_model.pbtxt":
        if (folder / name).is_file():
            yield Found(Kind.SAVED_MODEL, folder / name)
            return
    entries = sorted(x for x in folder.iterdir() if not x.name.startswith(("._", "__MACOSX")))
    found = []
    for file in filter(Path.is_file, entries):
        with contextlib.suppress(ValueError, PermissionError):  # a folder holds other files too
            found += [Found(kind, file)] if (kind := _kind_of(file)) else []
    # A training run leaves a graph beside each checkpoint, and one more for TensorBoard.
    latest = checkpoints.latest(folder)
    if latest is not None and (graph := Found(Kind.GRAPH, Path(f"{latest}.meta"))) in found:
        found = [x for x in found if not x.path.name.endswith((".meta", ".pbtxt"))] + [graph]
    yield from found
    for entry in entries if depth else ():
        if entry.is_dir():
            yield from _search(entry, depth - 1)


def _kind_of(file: Path) -> Kind | None:
    if _is_keras_zip(file):
        return Kind.KERAS
    if h5py.is_hdf5(file):
        with contextlib.suppress(OSError), h5py.File(file) as content:
            if "model_config" in content.attrs:
                return Kind.KERAS
            if "layer_names" in content.attrs or {"model_weights", "vars", "layers"} & {*content}:
                return Kind.WEIGHTS
        return None
    if _is_checkpoint(file):
        return Kind.WEIGHTS
    if (proto := read_proto(file)) is None:
        return None
    return Kind.SAVED_MODEL if isinstance(proto, SavedModel) else Kind.GRAPH


def _describe(file: Path) -> str:
    """Completes a sentence about a file that is not a model that we read."""
    head, original = _head(file), "Convert the TensorFlow or Keras model that it was made from"
    if not head:
        return "is empty, and so is not a model"
    if head[4:8] == b"TFL3":
        return f"is a TFLite model. {original}"
    if head.startswith(b"\x08") and _fields_of(file) >= _ONNX_FIELDS:
        return f"is an ONNX model. {original}"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer. Fetch the model with `git lfs pull`"
    if archives.is_archive(head):
        return "is an archive inside a folder or another archive. Pass its own path"
    if head.lstrip().startswith(b"{") and b'"class_name"' in head:
        return (
            "is a Keras architecture in JSON, without weights. Pass the file of weights, with a "
            "`build_model()` in --code that returns `model_from_json(...)`"
        )
    if h5py.is_hdf5(file):
        return "is damaged, or is an HDF5 file that Keras did not write"
    return "is damaged, or is not a SavedModel, a Keras model, a graph or an archive of one"


def _fields_of(file: Path) -> set[tuple[int, int]]:
    try:
        proto = empty_pb2.Empty.FromString(file.read_bytes())
    except message.DecodeError:
        return set()
    return {(x.field_number, x.wire_type) for x in unknown_fields.UnknownFieldSet(proto)}


def _is_keras_zip(file: Path) -> bool:
    return _head(file).startswith(b"PK\x03\x04") and {*archives.names_in_zip(file)} >= _KERAS_PARTS


def _is_checkpoint(file: Path) -> bool:
    with file.open("rb") as content:
        content.seek(max(file.stat().st_size - len(_CHECKPOINT_END), 0))
        return content.read() == _CHECKPOINT_END


def _head(file: Path) -> bytes:
    with file.open("rb") as content:
        return content.read(_HEAD)

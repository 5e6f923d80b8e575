"""Loads a Keras file with the Keras that wrote it: the two differ in layers and in values."""

import contextlib
import json
import os
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from torch_tfops.convert._reading import checkpoints

BUILDER = "build_model"  # the function in the user's file that makes the model for bare weights
_LIBRARIES = "keras", "tf_keras", "tensorflow", "builtins"
# Keras calls the op of such a layer while it loads, if all the arguments are constants.
_OUTSIDE = re.compile(r"file|py_?func|numpy_function|librar|save|print|summary", re.IGNORECASE)


def load(path: Path, objects: Mapping[str, Any], trust_code: bool) -> Any:
    """`objects` are the user's classes and functions, by name."""
    with _blaming(path):
        version, config = _read_header(path)
    keras = _keras_for(version, path)
    for entry in _entries(config):
        _check_entry(entry, path, keras, objects, trust_code)
    objects = {"Lambda": _replaceable_lambda(keras, objects), **objects}
    if version == 2:
        objects.setdefault("Embedding", _embedding_of_floats(keras))
    scope = keras.utils.custom_object_scope(objects)  # Keras 2 passes them to some layers only
    with _named_for_keras(path) as named, _blaming(path), scope:
        return keras.models.load_model(named, objects, compile=False, safe_mode=not trust_code)


def load_weights(path: Path, objects: Mapping[str, Any]) -> Any:
    if BUILDER not in objects:
        raise ValueError(
            f"convert: {str(path)!r} holds weights alone. Write a function `{BUILDER}()` that "
            "returns their Keras model, and pass its file as --code, or it in `custom_objects`."
        )
    model = objects[BUILDER]()
    if not hasattr(model, "load_weights"):
        raise TypeError(f"convert: {BUILDER}() must return a Keras model, got {model!r}")
    version, is_legacy = 2, False  # only Keras 2 writes TensorFlow's checkpoints
    if is_hdf5 := h5py.is_hdf5(path):
        with h5py.File(path) as file:
            is_legacy = "layer_names" in file.attrs or "model_weights" in file
            version = _major(file.attrs.get("keras_version", "2")) if is_legacy else 0
    _check_version(type(model), version, path, f"the model of {BUILDER}()")
    with _blaming(path), tempfile.TemporaryDirectory() as folder:
        if is_hdf5:
            named = Path(folder, "model.h5" if is_legacy else "model.weights.h5")
            named.symlink_to(path.absolute())
            model.load_weights(str(named))
        else:
            prefix = checkpoints.without_wildcards(checkpoints.as_prefix(path), folder)
            model.load_weights(prefix).expect_partial().assert_existing_objects_matched()
    return model


def _read_header(path: Path) -> tuple[int, Any]:
    """Keras's major version, and the model's configuration."""
    if path.is_file() and h5py.is_hdf5(path):
        with h5py.File(path) as file:
            attributes = dict(file.attrs)
        config = json.loads(attributes["model_config"])
        kinds = (str(entry["class_name"]) for entry in _entries(config))
        if attributes.get("backend") in ("theano", b"theano") and any("Conv" in x for x in kinds):
            raise ValueError("it was trained on Theano, whose convolutions flip their kernels")
        return _major(attributes.get("keras_version", "2")), config
    folder = path if path.is_dir() else zipfile.Path(path)
    metadata = folder / "metadata.json"
    version = json.loads(metadata.read_bytes())["keras_version"] if metadata.exists() else "3"
    return _major(version), json.loads((folder / "config.json").read_bytes())


def _major(version: str | bytes) -> int:
    """Keras 2 also reads the files of Keras 1."""
    return max(int(version[:1]), 2)


def _keras_for(version: int, path: Path) -> Any:
    import keras

    if _major(keras.__version__) == version:
        return keras
    if version > 2:
        raise ValueError(f"convert: {str(path)!r} needs Keras {version}, not {keras.__version__}")
    try:
        import tf_keras
    except ModuleNotFoundError:
        release = tf.__version__.rpartition(".")[0]
        raise ModuleNotFoundError(
            f"convert: {str(path)!r} was saved by Keras 2, which must also load it: "
            f"pip install --no-deps 'tf-keras=={release}.*'"
        ) from None
    return tf_keras


def _entries(config: Any) -> Iterator[dict[str, Any]]:
    """Each object that a configuration describes, but for those that only `compile` uses."""
    if isinstance(config, dict):
        if "class_name" in config:
            yield config
        config = [value for key, value in config.items() if key != "compile_config"]
    for item in config if isinstance(config, list) else ():
        yield from _entries(item)


def _check_entry(
    entry: dict[str, Any], path: Path, keras: Any, objects: Mapping[str, Any], trust_code: bool
) -> None:
    kind, config = str(entry["class_name"]), entry.get("config")
    options = config if isinstance(config, dict) else {}
    name = str(config) if kind == "function" else str(entry.get("registered_name") or kind)
    if name in objects or kind in objects:
        own = objects.get(name, objects.get(kind))
        return _check_version(own, _version_of(keras.Model), path, f"your class {kind}")
    if trust_code:
        return None
    if kind == "Lambda" and not any(x in objects for x in _lambda_names(options)):
        raise ValueError(
            f"convert: {str(path)!r} holds Python code, in the Lambda layer "
            f"{options.get('name')!r}. If you trust the file, pass --trust-code or "
            "trust_code=True. Or give a function with the layer's name in --code or "
            "`custom_objects`, which then replaces that code."
        )
    if kind == "TFOpLambda" and _OUTSIDE.search(str(options.get("function"))):
        raise NotImplementedError(
            f"convert: {str(path)!r} calls tf.{options['function']}. File access and Python "
            "callbacks are never run."
        )
    # Keras would import the module that the file names.
    is_foreign = str(entry.get("module") or "keras").partition(".")[0] not in _LIBRARIES
    if is_foreign and keras.saving.get_registered_object(name) is None:
        raise ValueError(_needs_code(path, f"It uses {name!r}, of the module {entry['module']!r}"))
    return None


def _lambda_names(config: Mapping[str, Any]) -> list[str]:
    """The layer's name, and that of its function if the file holds no more than the name."""
    function = config.get("function")
    function = function.get("config") if isinstance(function, dict) else function
    return [x for x in (config.get("name"), function) if isinstance(x, str)]


def _replaceable_lambda(keras: Any, objects: Mapping[str, Any]) -> Any:
    """Stands for the class. Stored bytecode runs only on the Python version that wrote it."""

    def from_config(cls: Any, config: dict[str, Any]) -> Any:
        function = next((objects[x] for x in _lambda_names(config) if x in objects), None)
        if function is None:
            return keras.layers.Lambda.from_config(config)
        # Each of these may be bytecode too, and Keras can do without them.
        stored = "function", "module", "output_shape", "mask"
        if any(key.startswith("mask") and config[key] not in (None, "raw") for key in config):
            raise ValueError(f"the Lambda layer {config['name']!r} also stores a mask function")
        kept = {key: value for key, value in config.items() if not key.startswith(stored)}
        return keras.layers.Lambda(function, **kept)

    return type("Lambda", (keras.layers.Lambda,), {"from_config": classmethod(from_config)})


def _embedding_of_floats(keras: Any) -> Any:
    """Keras 2.0 stored the dtype of the ids, where later releases read that of the table."""

    def from_config(cls: Any, config: dict[str, Any]) -> Any:
        is_of_ids = config.get("dtype") in ("int32", "int64")
        return keras.layers.Embedding.from_config(
            config | {"dtype": "float32"} if is_of_ids else config
        )

    return type("Embedding", (keras.layers.Embedding,), {"from_config": classmethod(from_config)})


def _version_of(kind: Any) -> int:
    """That of the Keras which a class builds on, or 0."""
    packages = {base.__module__.partition(".")[0] for base in getattr(kind, "__mro__", ())}
    if "keras" in packages:
        import keras

        return _major(keras.__version__)
    return 2 if "tf_keras" in packages else 0


def _check_version(kind: Any, version: int, path: Path, what: str) -> None:
    if version and _version_of(kind) not in (0, version):
        line = "import tf_keras as keras" if version == 2 else "import keras"
        raise ValueError(
            f"convert: {str(path)!r} was saved by Keras {version}, but {what} is of Keras "
            f"{_version_of(kind)}, whose layers may differ. In your code, use `{line}`."
        )


def _needs_code(path: Path, cause: str) -> str:
    return (
        f"convert: {str(path)!r} needs your own code. {cause}. Define it in a Python file, and "
        "pass that as --code, or pass it in `custom_objects`."
    )


@contextlib.contextmanager
def _named_for_keras(path: Path) -> Iterator[str]:
    """Keras goes by a file's extension."""
    with tempfile.TemporaryDirectory() as folder:
        if path.is_file():
            link = Path(folder, "model.h5" if h5py.is_hdf5(path) else "model.keras")
            link.symlink_to(path.absolute())
            path = link
        yield os.fspath(path)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from zip, HDF5, JSON or any layer
        unknown = r"(?:Unknown [a-z ]+:|Could not locate \w+|function identifier:) '?([\w<>]+)"
        if name := re.search(unknown, str(error)):
            raise ValueError(_needs_code(path, f"Keras does not know {name[1]!r}")) from None
        raise ValueError(
            f"convert: {str(path)!r} is damaged, or Keras cannot load it: {error}"
        ) from error

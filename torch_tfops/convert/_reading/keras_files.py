"""Loads a Keras file with the Keras that wrote it: the two differ in layers and in values."""

import contextlib
import io
import json
import re
import shutil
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
    # Keras knows a registered class as `package>Name`.
    objects = {
        keras.saving.get_registered_name(x): x for x in objects.values() if isinstance(x, type)
    } | {**objects}
    original = json.dumps(config)
    for entry in _entries(config):
        _adapt(entry, objects, version)
        _check_version(objects.get(entry["class_name"]), version, path, "your layer")
        if not trust_code:
            _refuse_code(entry, path, keras, objects)
    edited = json.dumps(config)
    scope = keras.utils.custom_object_scope(objects)  # Keras 2 passes them to some layers only
    with tempfile.TemporaryDirectory() as folder, _blaming(path), scope:
        named = _for_keras(path, Path(folder), None if edited == original else edited)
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
        with _blaming(path), _opened_hdf5(path) as file:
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
        with _opened_hdf5(path) as file:
            attributes = dict(file.attrs)
        config = json.loads(attributes["model_config"])
        kinds = (entry["class_name"] for entry in _entries(config))
        if attributes.get("backend") in ("theano", b"theano") and any("Conv" in x for x in kinds):
            raise ValueError("it was trained on Theano, whose convolutions flip their kernels")
        return _major(attributes.get("keras_version", "2")), config
    folder = path if path.is_dir() else zipfile.Path(path)
    _opened_hdf5(io.BytesIO((folder / "model.weights.h5").read_bytes())).close()
    metadata = folder / "metadata.json"
    version = json.loads(metadata.read_bytes())["keras_version"] if metadata.exists() else "3"
    return _major(version), json.loads((folder / "config.json").read_bytes())


def _opened_hdf5(source: Path | io.BytesIO) -> Any:
    """Refuses a file that would have Keras read other files as its weights."""
    file = h5py.File(source)

    def find_outside(name: str, link: Any) -> str | None:
        item: Any = file[name] if isinstance(link, h5py.HardLink) else None
        is_stored_outside = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if is_stored_outside or isinstance(link, h5py.ExternalLink) else None

    if name := file.visititems_links(find_outside):
        file.close()
        raise ValueError(f"its entry {name!r} lies in another file")
    return file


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
        if isinstance(config.get("class_name"), str):
            yield config
        config = [value for key, value in config.items() if key != "compile_config"]
    for item in config if isinstance(config, list) else ():
        yield from _entries(item)


def _adapt(entry: dict[str, Any], objects: Mapping[str, Any], version: int) -> None:
    kind, config = entry["class_name"], entry.get("config")
    if not isinstance(config, dict):
        return
    # Keras 2.0 stored the dtype of the ids, where later releases read that of the table.
    if kind == "Embedding" and config.get("dtype") in ("int32", "int64"):
        config["dtype"] = "float32"
    # Keras 2 writes a registered activation into an HDF5 file in a form that it cannot read.
    activation = config.get("activation")
    if version == 2 and isinstance(activation, dict) and activation.get("class_name") == "function":
        config["activation"] = activation["config"]
    # Stored bytecode runs only on the Python version that wrote it, so the user may replace it.
    if kind == "Lambda" and config.get("name") in objects:
        name, config["output_shape"] = config["name"], None
        if version == 2:
            config.update(function=name, function_type="function", output_shape_type="raw")
        else:
            config["function"] = {"module": "builtins", "class_name": "function", "config": name}


def _refuse_code(entry: dict[str, Any], path: Path, keras: Any, objects: Mapping[str, Any]) -> None:
    kind, config = entry["class_name"], entry.get("config")
    options = config if isinstance(config, dict) else {}
    function = options.get("function")
    function = function.get("config") if isinstance(function, dict) else function
    has_bytecode = any(key.endswith("_type") and x == "lambda" for key, x in options.items())
    # A Lambda may also name a function of any module, with its arguments.
    if has_bytecode or (kind == "Lambda" and str(function) not in objects):
        raise ValueError(
            f"convert: {str(path)!r} holds Python code, in the Lambda layer "
            f"{options.get('name')!r}. If you trust the file, pass --trust-code or "
            "trust_code=True. Or give a function with the layer's name in --code or "
            "`custom_objects`, which then replaces that code."
        )
    if kind == "TFOpLambda" and _OUTSIDE.search(str(function)):
        raise NotImplementedError(
            f"convert: {str(path)!r} calls tf.{function}. File access and Python callbacks are "
            "never run."
        )
    # Keras would import the module that the file names.
    name = str(config) if kind == "function" else str(entry.get("registered_name") or kind)
    is_known = name in objects or keras.saving.get_registered_object(name) is not None
    if not is_known and str(entry.get("module") or "keras").partition(".")[0] not in _LIBRARIES:
        raise ValueError(_needs_code(path, f"It uses {name!r}, of the module {entry['module']!r}"))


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
        hint = " If it imports `tensorflow.keras`, set TF_USE_LEGACY_KERAS=1." * (version == 2)
        raise ValueError(
            f"convert: {str(path)!r} was saved by Keras {version}, but {what} is of Keras "
            f"{_version_of(kind)}, whose layers may differ. In your code, use `{line}`.{hint}"
        )


def _needs_code(path: Path, cause: str) -> str:
    return (
        f"convert: {str(path)!r} needs your own code. {cause}. Define it in a Python file, and "
        "pass that as --code, or pass it in `custom_objects`."
    )


def _for_keras(path: Path, folder: Path, config: str | None) -> str:
    """The file under the extension that Keras goes by. With another `config`, it is a copy."""
    is_hdf5 = path.is_file() and h5py.is_hdf5(path)
    named = folder / ("model.h5" if is_hdf5 else "model.keras" if path.is_file() else "model")
    if config is None:
        named.symlink_to(path.absolute())
    elif is_hdf5:
        with h5py.File(shutil.copyfile(path, named), "r+") as file:
            file.attrs["model_config"] = config
    elif path.is_dir():
        (shutil.copytree(path, named) / "config.json").write_text(config, encoding="utf-8")
    else:
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(named, "w") as copy:
            for name in source.namelist():
                copy.writestr(name, config if name == "config.json" else source.read(name))
    return str(named)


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

"""A SavedModel with no signature, as TF Hub has them: the saved object itself is called."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from torch_tfops.convert._graph import Variable
from torch_tfops.convert._model import Model
from torch_tfops.convert._reading import functions
from torch_tfops.convert._reading.protos import as_torch
from torch_tfops.convert._reading.subgraphs import Index

_CHECKPOINTING = {"RestoreV2", "SaveV2", "MergeV2Checkpoints", "ShardedFilename"}
_READING_ASSETS = {"InitializeTableFromTextFileV2"}


@contextlib.contextmanager
def called_model(file: Path, meta_graph: Any, training: bool | None) -> Iterator[Model]:
    """TensorFlow revives it as plain objects that hold graphs, so no stored Python code runs."""
    _refuse_outside_effects(file, meta_graph)
    with tempfile.TemporaryDirectory() as folder:
        # TensorFlow goes by the file's name, and reads the folder's as a glob pattern.
        name = "saved_model.pbtxt" if file.suffix.lower() == ".pbtxt" else "saved_model.pb"
        Path(folder, name).symlink_to(file.absolute())
        for part in "variables", "assets":
            Path(folder, part).symlink_to(file.absolute().parent / part)
        try:
            root = tf.saved_model.load(folder, list(meta_graph.meta_info_def.tags))
        except (tf.errors.OpError, OSError, ValueError, AttributeError) as error:
            raise ValueError(
                f"convert: TensorFlow cannot load {str(file.parent)!r}: {error}"
            ) from None
        yield _as_model(root, file, training)  # the graphs hold the variables only weakly


def _refuse_outside_effects(file: Path, meta_graph: Any) -> None:
    """Loading runs the initialisers of its resources, which may be any of its functions."""
    index = Index(meta_graph.graph_def)
    saving = ("__inference__traced_save", "__inference__traced_restore")
    for name, function in index.functions.items():
        allowed = _CHECKPOINTING if name.startswith(saving) else _READING_ASSETS
        if outside := index.reaching_outside(list(function.node_def)) - allowed:
            raise NotImplementedError(
                f"convert: {str(file.parent)!r} has no signature, so TensorFlow must load it, but "
                f"it holds {sorted(outside)}. File access and Python callbacks are never run."
            )


def _as_model(root: Any, file: Path, training: bool | None) -> Model:
    function = getattr(root, "__dict__", {}).get("__call__")
    if not (traces := getattr(function, "concrete_functions", None)):
        raise ValueError(
            f"convert: {str(file.parent)!r} was saved without any signature, and cannot be called. "
            "Load it with tf.saved_model.load, and pass one of its functions to from_function."
        )
    calls = [_arguments_of(function, trace) for trace in traces]
    # The first trace has the default values of the other flags.
    by_mode = {call.get("training"): call for call in reversed(calls)}
    variables = _frozen_variables(root)
    if not by_mode.keys() >= {False, True}:
        model = functions.function(_retraced(function, calls[0]), variables)
        model.training = training
        return model
    model, other = (
        functions.function(_retraced(function, by_mode[False] | {"training": mode}), variables)
        for mode in (bool(training), not training)
    )
    model.training, model.other_mode = bool(training), other
    return model


def _frozen_variables(root: Any) -> dict[int, Variable]:
    """By the `id` of their handles. Keras freezes a layer, and not its variables."""
    if not (hasattr(root, "variables") and hasattr(root, "trainable_variables")):
        return {}
    trainable = {id(x.handle) for x in root.trainable_variables}
    return {
        id(x.handle): Variable(x.name.removesuffix(":0"), as_torch(x.numpy()), False)
        for x in root.variables
        if id(x.handle) not in trainable
    }


def _arguments_of(function: Any, trace: Any) -> dict[str, Any]:
    positional, keywords = trace.structured_input_signature
    return dict(zip(function.function_type.parameters, positional, strict=False)) | keywords


def _retraced(function: Any, arguments: dict[str, Any]) -> Any:
    """Takes only the tensors, so that both modes name their inputs and results alike."""
    specs = {
        name: nest
        for name, nest in arguments.items()
        if any(isinstance(x, tf.TypeSpec) for x in tf.nest.flatten(nest))
    }
    call = tf.function(lambda **tensors: function(**(arguments | tensors)), autograph=False)
    return call.get_concrete_function(**specs)

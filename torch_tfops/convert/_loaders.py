"""The public functions. They import TensorFlow only when they are called."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch_tfops._core.arguments import as_flag
from torch_tfops.convert._model import Model
from torch_tfops.convert._module import ConvertedModule

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Names = str | Sequence[str] | Mapping[str, str]


def from_saved_model(
    path: str | os.PathLike[str], signature: str = "serving_default", *, inputs: Sequence[str] = ()
) -> ConvertedModule:
    """Converts one signature of a SavedModel from TF1 or TF2, without reviving its Python objects.

    The module takes the signature's inputs by name, or in the order of their names, and returns a
    dict. Unsupported ops raise one `NotImplementedError` that lists them all.

    Args:
        inputs: Later tensors to start from, such as `"DecodeJpeg:0"`. They come first, before any
            inputs of the signature that are still needed.

    Example:
        >>> import tempfile, tensorflow as tf
        >>> model = tf.Module()
        >>> model.w = tf.Variable(3.0, name="w")
        >>> model.f = tf.function(lambda x: {"y": model.w * x}, [tf.TensorSpec([None])])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     tf.saved_model.save(model, folder)
        ...     module = convert.from_saved_model(folder)
        >>> module(x=torch.ones(2))["y"].tolist(), module.w.item()
        ([3.0, 3.0], 3.0)
    """
    from torch_tfops.convert._reading import files

    return _convert(files.saved_model(path, signature), inputs)


def from_function(concrete_function: Any, *, inputs: Sequence[str] = ()) -> ConvertedModule:
    """Converts a concrete function, or a `tf.function` that has an `input_signature`.

    The module takes the function's tensor arguments, and returns its structure. Other arguments
    were fixed by tracing, and are left out. See `from_saved_model` for `inputs`.

    Example:
        >>> import tensorflow as tf
        >>> flatten = tf.function(lambda x: tf.reshape(x, [tf.shape(x)[0], -1]))
        >>> module = convert.from_function(flatten.get_concrete_function(tf.TensorSpec([None] * 3)))
        >>> module(torch.zeros(2, 3, 4)).shape
        torch.Size([2, 12])
    """
    from torch_tfops.convert._reading import functions

    return _convert(functions.function(concrete_function), inputs)


def from_keras(
    model: Any,
    *,
    training: bool = False,
    input_signature: Sequence[Any] | None = None,
    inputs: Sequence[str] = (),
) -> ConvertedModule:
    """Converts a model of Keras 2, or of Keras 3 on TensorFlow.

    The module takes one argument for each of the model's inputs. Frozen weights become buffers.

    Args:
        training: The mode, which `train()` and `eval()` do not change. If true, each call updates
            the moving statistics, and dropout draws from torch's generator.
        input_signature: A `tf.TensorSpec` for each input. A subclassed model needs it.
        inputs: See `from_saved_model`.

    Example:
        >>> import keras
        >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, name="a")], name="m")
        >>> list(convert.from_keras(model).state_dict())
        ['m.a.kernel', 'm.a.bias']
    """
    from torch_tfops.convert._reading import functions

    training = as_flag("from_keras", "training", training)
    return _convert(functions.keras_model(model, training, input_signature), inputs)


def from_graph_def(
    graph_def: Any,
    inputs: _Names,
    outputs: _Names,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    updates: Sequence[str] = (),
) -> ConvertedModule:
    """Converts the part of a TF1 graph that lies between `inputs` and `outputs`.

    Args:
        graph_def: A GraphDef, MetaGraphDef or Graph, or the path of a .pb, .pbtxt or .meta file.
        inputs: Tensor names, such as `"images"` or `"split:1"`. A dict names the arguments.
        outputs: One name gives a tensor, a list gives a tuple, and a dict gives a dict.
        checkpoint: A checkpoint's prefix, folder or file, for a graph that is not frozen.
        updates: Ops to run in each call, such as those of the `UPDATE_OPS` collection.

    Example:
        >>> import tensorflow as tf
        >>> with tf.Graph().as_default() as graph:
        ...     y = tf.nn.relu(tf.compat.v1.placeholder(tf.float32, [None], "x"), "y")
        >>> convert.from_graph_def(graph.as_graph_def(), ["x"], "y")(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """
    from torch_tfops.convert._reading import files

    return _convert(files.graph_def(graph_def, inputs, outputs, checkpoint, updates), ())


def register(op: str) -> Callable[[_Function], _Function]:
    """A decorator that adds a graph op to the table, or replaces our entry, for later conversions.

    The function is ordinary torch code. It takes the op's inputs by position and its attributes by
    keyword only, and returns a tensor or a tuple. An input annotated `int`, `float`, `bool` or a
    list of those comes as Python numbers. Its source is copied into the model's, with the
    functions and plain constants that it uses, so the model does not depend on your file.

    Example:
        >>> @convert.register("BesselJ0")
        ... def bessel_j0(x):
        ...     return torch.special.bessel_j0(x)
    """
    if not isinstance(op, str):
        raise TypeError(f"register: op must be the name of a graph op, got {op!r}")

    def decorate(function: _Function) -> _Function:
        from torch_tfops.convert._recording import helper
        from torch_tfops.convert._table import registry

        registry.add(op, helper(function), is_built_in=False)
        return function

    return decorate


def _convert(model: Model, inputs: Sequence[str]) -> ConvertedModule:
    from torch_tfops.convert._pipeline import instantiate, translate

    return instantiate(*translate(model.taking([inputs] if isinstance(inputs, str) else inputs)))

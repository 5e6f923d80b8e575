"""The public functions. They import TensorFlow only when they are called."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch_tfops._core.arguments import as_flag
from torch_tfops.convert._model import Model
from torch_tfops.convert._module import ConvertedModule

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Names = str | Sequence[str] | Mapping[str, str]
_Path = str | os.PathLike[str]
_Sample = Mapping[str, Any] | None


def from_saved_model(
    path: _Path,
    signature: str = "serving_default",
    *,
    training: bool | None = None,
    inputs: Sequence[str] = (),
    true_gradients: bool = False,
    cut_to: _Path | None = None,
    check: bool = True,
    sample: _Sample = None,
) -> ConvertedModule:
    """Converts one signature of a SavedModel from TF1 or TF2, without reviving its Python objects.

    The module takes the signature's inputs by name, or in the order of their names, and returns a
    dict. Unsupported ops raise one `NotImplementedError` that lists them all.

    Args:
        path: Its folder, a folder of numbered versions, or an archive of either.
        signature: If the default is absent, the only one. With none at all, the module is the saved
            object's `__call__`, and returns what that does.
        training: The mode that the module starts in. `train()` and `eval()` switch it if the model
            has both, and warn if not. Asking here for one that it lacks raises `ValueError`.
        inputs: Later tensors to start from, such as `"DecodeJpeg:0"`. They come first, before any
            inputs of the signature that are still needed.
        true_gradients: Differentiate the forward ops of each `tf.custom_gradient`. By default,
            backward through one raises, since the graph does not hold its code.
        cut_to: A model that starts or ends with strings is cut there. Those parts are written as
            the SavedModels `start` and `end` in this folder. Without it, a warning tells the cut.
        check: Compare results and gradients with TensorFlow's, and raise `ValueError` if they
            differ. It warns if it finds no inputs on which a difference would show.
        sample: Inputs for that check, by name. Any others are made up.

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
    from torch_tfops.convert._reading import modes, sources

    with (
        sources.opened_by("from_saved_model", path) as found,
        sources.saved_model(found, signature, training) as model,
    ):
        model = modes.configured(model, training=training, true_gradients=true_gradients)
        return _convert("from_saved_model", model, inputs, cut_to, check, sample)


def from_function(
    concrete_function: Any,
    *,
    inputs: Sequence[str] = (),
    true_gradients: bool = False,
    cut_to: _Path | None = None,
    check: bool = True,
    sample: _Sample = None,
) -> ConvertedModule:
    """Converts a concrete function, or a `tf.function` that has an `input_signature`.

    The module takes the function's tensor arguments, and returns its structure. Other arguments
    were fixed by tracing, and are left out. See `from_saved_model` for the options.

    Example:
        >>> import tensorflow as tf
        >>> flatten = tf.function(lambda x: tf.reshape(x, [tf.shape(x)[0], -1]))
        >>> module = convert.from_function(flatten.get_concrete_function(tf.TensorSpec([None] * 3)))
        >>> module(torch.zeros(2, 3, 4)).shape
        torch.Size([2, 12])
    """
    from torch_tfops.convert._reading import functions, modes

    model = modes.configured(functions.function(concrete_function), true_gradients=true_gradients)
    return _convert("from_function", model, inputs, cut_to, check, sample)


def from_keras(
    model: Any,
    *,
    training: bool = False,
    input_signature: Sequence[Any] | None = None,
    inputs: Sequence[str] = (),
    custom_objects: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    true_gradients: bool = False,
    cut_to: _Path | None = None,
    check: bool = True,
    sample: _Sample = None,
) -> ConvertedModule:
    """Converts a model of Keras 2, or of Keras 3 on TensorFlow.

    The module takes one argument for each of the model's inputs. Frozen weights become buffers.
    Called with `return_loss=True`, it also returns the sum of `model.losses`, and its method
    `apply_constraints` constrains its weights.

    Args:
        model: The model, or the path of its file, which the Keras that wrote it then loads.
        training: The mode that the module starts in. `train()` and `eval()` switch it.
        input_signature: A `tf.TensorSpec` for each input. A subclassed model needs it.
        custom_objects: For a file, your layers and functions by name. A function that is named as
            a `Lambda` layer replaces its code. For weights alone, `"build_model"` makes the model.
        trust_code: Run the Python code that a file holds, such as a `Lambda` layer's.
        inputs, true_gradients, cut_to, check, sample: See `from_saved_model`.

    Example:
        >>> import keras
        >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, name="a")], name="m")
        >>> list(convert.from_keras(model).state_dict())
        ['m.a.kernel', 'm.a.bias']
    """
    from torch_tfops.convert._reading import keras_models, modes, sources

    training = as_flag("from_keras", "training", training)
    trust_code = as_flag("from_keras", "trust_code", trust_code)
    if isinstance(model, (str, os.PathLike)):
        with sources.opened_by("from_keras", model) as found:
            model = sources.keras_object(found, custom_objects or {}, trust_code)
    traced = keras_models.keras_model(model, training, input_signature)
    traced = modes.configured(traced, true_gradients=true_gradients)
    return _convert("from_keras", traced, inputs, cut_to, check, sample)


def from_graph_def(
    graph_def: Any,
    inputs: _Names | None = None,
    outputs: _Names | None = None,
    *,
    checkpoint: _Path | None = None,
    updates: Sequence[str] = (),
    update_ops: bool = True,
    training: bool | None = None,
    true_gradients: bool = False,
    cut_to: _Path | None = None,
    check: bool = True,
    sample: _Sample = None,
) -> ConvertedModule:
    """Converts the part of a TF1 graph that lies between `inputs` and `outputs`.

    Args:
        graph_def: A GraphDef, MetaGraphDef or Graph, or the path of a binary or text file of one.
        inputs: Tensor names, such as `"images"` or `"split:1"`. A dict names the arguments. By
            default, the placeholders that the outputs need, but for a training switch.
        outputs: One name gives a tensor, a list gives a tuple, and a dict gives a dict. By
            default, the one tensor that nothing uses; if there are several, ValueError lists them.
        checkpoint: A checkpoint's prefix, folder or file, for a graph that is not frozen. By
            default, that which lies beside a .meta file.
        updates: Ops to run in each call, in either mode.
        update_ops: Run a MetaGraph's `UPDATE_OPS` in training, unless `updates` names other ops.
        training, true_gradients, cut_to, check, sample: See `from_saved_model`.

    Example:
        >>> import tensorflow as tf
        >>> with tf.Graph().as_default() as graph:
        ...     y = tf.nn.relu(tf.compat.v1.placeholder(tf.float32, [None], "x"), "y")
        >>> convert.from_graph_def(graph.as_graph_def(), ["x"], "y")(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """
    from torch_tfops.convert._reading import files, modes, sources

    with contextlib.ExitStack() as stack:
        if isinstance(graph_def, (str, os.PathLike)):
            graph_def = stack.enter_context(sources.opened_by("from_graph_def", graph_def)).path
        model = files.graph_def(graph_def, inputs, outputs, checkpoint, updates)
        is_default = as_flag("from_graph_def", "update_ops", update_ops) and not model.updates
        model = modes.configured(
            model, training=training, true_gradients=true_gradients, default_updates=is_default
        )
        return _convert("from_graph_def", model, (), cut_to, check, sample)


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


def _convert(
    loader: str,
    model: Model,
    inputs: Sequence[str],
    cut_to: _Path | None,
    check: bool,
    sample: _Sample,
) -> ConvertedModule:
    from torch_tfops.convert._reading import eager_mode  # isort: skip
    from torch_tfops.convert import _cutting
    from torch_tfops.convert._checking.comparison import compare
    from torch_tfops.convert._pipeline import instantiate, translate

    check = as_flag(loader, "check", check)
    if not isinstance(sample, Mapping | None):
        raise TypeError(f"{loader}: sample must be a dict of inputs, got {type(sample).__name__}")
    model = model.taking([inputs] if isinstance(inputs, str) else inputs)
    with eager_mode():
        cut = _cutting.cut(model)
        model = model if cut is None else cut.model
        module = instantiate(*translate(model))
        verdicts = compare(model, module, sample or {}, cut) if check else []
        if cut is not None and cut_to is not None:
            cut.save(cut_to)
    if cut is not None and cut_to is None:
        warnings.warn(f"{loader}: {cut.description()}", stacklevel=3)
    for verdict in verdicts:
        if verdict.doubt is not None:
            warnings.warn(f"{loader}: {verdict}. Pass `sample`, or `check=False`.", stacklevel=3)
    return module

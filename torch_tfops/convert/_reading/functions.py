"""Models from concrete functions and from Keras."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from torch import Tensor

from torch_tfops.convert._graph import Names, Node, Variable
from torch_tfops.convert._model import Model, Sparse
from torch_tfops.convert._reading.protos import as_torch


def function(concrete: Any, described: Mapping[int, tuple[str, bool]] | None = None) -> Model:
    """`described` gives a name and trainability for the `id` of a variable's handle."""
    if getattr(concrete, "input_signature", None) is not None:
        concrete = concrete.get_concrete_function()
    if not isinstance(concrete, tf.types.experimental.ConcreteFunction):
        raise TypeError(
            "convert: expected a concrete function, as from tf.function(f).get_concrete_function"
            f"(...), got {type(concrete).__name__}"
        )
    count = len(concrete.inputs) - len(concrete.captured_inputs)
    pairs = zip(concrete.inputs[count:], concrete.captured_inputs, strict=True)
    captured = {placeholder.op.name: value for placeholder, value in pairs}
    variables = {id(variable.handle): variable for variable in concrete.variables}

    def value_of(node: Node) -> Variable | Tensor | None:
        value = captured.get(node.name)
        if (variable := variables.get(id(value))) is not None:
            own = variable.name.removesuffix(":0"), variable.trainable
            name, is_trainable = (described or {}).get(id(value), own)
            return Variable(name, as_torch(variable.numpy()), is_trainable)
        return None if value is None or not value.dtype.is_numpy_compatible else as_torch(value)

    def run(values: list[Any]) -> Any:
        places = _by_name(concrete, concrete.structured_input_signature)
        flat = iter(values)
        given = {key: _filled(nest, flat) for key, nest in places.items()}
        positional = len(concrete.structured_input_signature[0])
        keywords = dict(list(given.items())[positional:])
        outputs = concrete(*list(given.values())[:positional], **keywords)
        return [x for x in tf.nest.flatten(outputs, expand_composites=True) if x is not None]

    inputs = [tensor.name for tensor in concrete.inputs[:count]]
    outputs = concrete.structured_outputs
    tensors = [x for x in tf.nest.flatten(outputs, expand_composites=True) if x is not None]
    results = [tensor.name for tensor in concrete.outputs[: len(tensors)]]
    signature = concrete.structured_input_signature
    places = itertools.count()
    arguments = {key: _numbered(x, places) for key, x in _by_name(concrete, signature).items()}
    arguments = {key: x for key, x in arguments.items() if any(map(_is_place, tf.nest.flatten(x)))}
    graph_def = concrete.graph.as_graph_def(add_shapes=True)
    structure = _numbered(outputs, itertools.count())
    updates = [op.name for op in concrete.graph.control_outputs]
    return Model(graph_def, inputs, results, arguments, structure, value_of, run, updates)


def keras_model(model: Any, training: bool, input_signature: Sequence[Any] | None) -> Model:
    if not (callable(model) and hasattr(model, "trainable_variables")):
        raise TypeError(f"convert: expected a Keras model, got {type(model).__name__}")
    if not all(isinstance(_unwrapped(x), tf.Variable) for x in model.variables):
        raise ValueError("convert: Keras must run on TensorFlow: set KERAS_BACKEND=tensorflow")
    nest = _specs_of(model) if input_signature is None else input_signature
    if isinstance(nest, (list, tuple)) and len(nest) == 1:
        [nest] = nest
    flat = tf.nest.flatten(nest)
    if not all(isinstance(spec, tf.TypeSpec) for spec in flat):
        raise TypeError(f"convert: input_signature must hold tf.TensorSpecs, got {input_signature}")

    def call(*values: Any) -> Any:
        return model(tf.nest.pack_sequence_as(nest, values), training=training)

    concrete = tf.function(call).get_concrete_function(*flat)
    # Tracing may have built the model. Only Keras knows which of its layers are frozen.
    trainable = set(map(id, model.trainable_variables))
    described = {
        id(_unwrapped(x).handle): (
            getattr(x, "path", x.name).removesuffix(":0"),
            id(x) in trainable,
        )
        for x in model.variables
    }
    found, names = function(concrete, described), Names()
    keys = [getattr(spec, "name", None) or "inputs" for spec in flat]
    if input_signature is None and not isinstance(nest, Mapping) and len(model.inputs) == len(flat):
        keys = [x.name for x in model.inputs]
    if isinstance(nest, Mapping) and len(nest) == len(flat):
        keys = sorted(nest)
    found.arguments = dict(zip(map(names.fresh, keys), found.arguments.values(), strict=True))
    if isinstance(nest, Mapping) and len(nest) == len(flat):
        found.arguments = {key: found.arguments[key] for key in nest}
    return found


def load_keras(path: Path) -> Any:
    if not path.exists():
        raise FileNotFoundError(f"convert: there is no file {str(path)!r}")
    try:
        return tf.keras.models.load_model(path, compile=False)
    except Exception as error:  # from zip, HDF5, JSON or any layer
        raise ValueError(
            f"convert: {str(path)!r} is damaged, or Keras cannot load it: {error}"
        ) from None


def _unwrapped(variable: Any) -> Any:
    """Keras 3 wraps the variables of its back end."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def _specs_of(model: Any) -> Any:
    if not getattr(model, "inputs", None):
        raise ValueError(
            "convert: this model does not know its inputs. Begin it with keras.Input, or pass "
            "input_signature=[tf.TensorSpec(...)]."
        )

    def as_spec(x: Any) -> Any:
        if hasattr(x, "type_spec"):  # Keras 2
            return x.type_spec
        if getattr(x, "ragged", False):
            rank = max([1, *(dim for dim, size in enumerate(x.shape) if size is None)])
            return tf.RaggedTensorSpec(x.shape, x.dtype, rank)
        return (tf.SparseTensorSpec if x.sparse else tf.TensorSpec)(x.shape, x.dtype)

    # Only `input` keeps a dict, and Keras 3's Sequential has none until it is called.
    nest = getattr(model, "input", model.inputs)
    return tf.nest.map_structure(as_spec, nest if isinstance(nest, Mapping) else list(model.inputs))


def _by_name(concrete: Any, signature: Any) -> dict[str, Any]:
    """The arguments, in the order of the graph's inputs."""
    positional, keywords = signature
    named = zip(concrete.function_type.parameters, positional, strict=False)
    return dict(named) | {key: keywords[key] for key in sorted(keywords)}


def _is_place(leaf: Any) -> bool:
    return leaf is not None


def _numbered(nest: Any, places: Iterator[int]) -> Any:
    """Puts a number for each tensor. What was fixed when the function was traced becomes None."""

    def number(leaf: Any) -> Any:
        if isinstance(leaf, (tf.SparseTensor, tf.SparseTensorSpec)):
            return Sparse(next(places), next(places), next(places))
        parts = tf.nest.flatten(leaf, expand_composites=True)
        if not all(isinstance(x, (tf.Tensor, tf.TensorSpec)) for x in parts):
            return None
        return next(places) if parts[0] is leaf else tuple(next(places) for _ in parts)

    return _plain(tf.nest.map_structure(number, nest))


def _plain(nest: Any) -> Any:
    """Without the wrappers that TensorFlow tracks objects with."""
    if isinstance(nest, Mapping):
        return {key: _plain(value) for key, value in nest.items()}
    if hasattr(nest, "_make"):
        return nest._make(map(_plain, nest))
    if isinstance(nest, (list, tuple)):
        return (list if isinstance(nest, list) else tuple)(map(_plain, nest))
    return nest


def _filled(nest: Any, values: Iterator[Any]) -> Any:
    parts = tf.nest.flatten(nest, expand_composites=True)
    flat = [next(values) if isinstance(x, tf.TensorSpec) else x for x in parts]
    return tf.nest.pack_sequence_as(nest, flat, expand_composites=True)

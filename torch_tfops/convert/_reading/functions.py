"""Models from concrete functions."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from torch import Tensor

from torch_tfops.convert._graph import Node, Variable
from torch_tfops.convert._model import Model, Sparse
from torch_tfops.convert._reading import tables
from torch_tfops.convert._reading.protos import as_torch


def function(
    concrete: Any,
    known: dict[int, Variable] | None = None,
    original: Callable[..., Any] | None = None,
) -> Model:
    """`known` has variables by the `id` of their handle. Those that it lacks are added to it.

    `original` is the Python function that was traced, which is then what the model's `run` calls.
    """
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
    values = {} if known is None else known
    positional, keywords = _arguments(concrete, count)

    def value_of(node: Node) -> Variable | Tensor | None:
        value = captured.get(node.name)
        if (variable := variables.get(id(value))) is not None:
            if id(value) not in values:
                name = variable.name.removesuffix(":0")
                values[id(value)] = Variable(name, as_torch(variable.numpy()), variable.trainable)
            return values[id(value)]
        return None if value is None or not value.dtype.is_numpy_compatible else as_torch(value)

    def run(inputs: list[Any]) -> Any:
        flat = iter(inputs)
        args = [_filled(nest, flat) for nest in positional.values()]
        kwargs = {key: _filled(nest, flat) for key, nest in keywords.items()}
        # The variables are the user's own, and a check must not train them or advance their state.
        saved = [(x, tf.identity(x)) for x in variables.values()]
        try:
            if original is None:  # a flat call needs none of the Python objects of the trace
                outputs = concrete._call_flat(inputs, concrete.captured_inputs)
            else:
                outputs = original(*args, **kwargs)
        finally:
            for variable, value in saved:
                variable.assign(value, read_value=False)
        return [x for x in tf.nest.flatten(outputs, expand_composites=True) if x is not None]

    inputs = [tensor.name for tensor in concrete.inputs[:count]]
    outputs = concrete.structured_outputs
    tensors = [x for x in tf.nest.flatten(outputs, expand_composites=True) if x is not None]
    results = [tensor.name for tensor in concrete.outputs[: len(tensors)]]
    places = itertools.count()
    arguments = {key: _numbered(x, places) for key, x in (positional | keywords).items()}
    arguments = {key: x for key, x in arguments.items() if any(map(_is_place, tf.nest.flatten(x)))}
    graph_def = concrete.graph.as_graph_def(add_shapes=True)
    structure = _numbered(outputs, itertools.count())
    updates = [op.name for op in concrete.graph.control_outputs]
    model = Model(graph_def, inputs, results, arguments, structure, value_of, run, updates)
    model.table_of = tables.of_captures(captured)
    return model


def _arguments(concrete: Any, count: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The specs of those by position and of those by keyword, in the graph's order."""
    if concrete.structured_input_signature is None:  # a frozen or pruned function
        return {x.op.name: tf.TensorSpec(x.shape, x.dtype) for x in concrete.inputs[:count]}, {}
    positional, keywords = concrete.structured_input_signature
    named = zip(concrete.function_type.parameters, positional, strict=False)
    return dict(named), {key: keywords[key] for key in sorted(keywords)}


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

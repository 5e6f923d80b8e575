"""Turns part of a prepared graph back into a TensorFlow function, which can be saved."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from torch_tfops.convert._graph import Node, Output, Region
from torch_tfops.convert._reading import kernels, protos
from torch_tfops.convert._reading.interpreter import Interpreter


def as_module(
    inputs: Mapping[str, Output], nodes: Sequence[Node], results: Mapping[str, Output]
) -> Any:
    """A `tf.Module` that takes the inputs in order or by name, and returns a dict."""
    tracer = _Tracer({})
    parameters = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in inputs]
    signature = inspect.Signature(parameters)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        tracer.values = {output: given[name] for name, output in inputs.items()}
        values = tracer.region(Region([], list(nodes), list(results.values())))
        return dict(zip(results, map(_with_shape, values, results.values()), strict=True))

    call.__signature__ = signature  # type: ignore[attr-defined]
    specs = [
        tf.TensorSpec(x.type.shape, protos.as_tensorflow_dtype(x.type.dtype), name)
        for name, x in inputs.items()
    ]
    module = tf.Module()
    module.__call__ = tf.function(call, input_signature=specs, autograph=False)
    module.__call__.get_concrete_function()
    module.tables = list(tracer.tables.values())
    return module


def _with_shape(tensor: Any, output: Output) -> Any:
    tensor.set_shape(output.type.shape)
    return tensor


class _Tracer(Interpreter):
    """Runs on symbolic tensors, so branches and loops become TensorFlow's."""

    def _node(self, node: Node, inputs: list[Any]) -> list[Any]:
        branches = [lambda region=region: self.region(region) for region in node.regions]
        match node.op:
            case "_Variable":
                return [kernels.constant(node.attrs["variable"].value)]
            case "_Assert":
                tf.raw_ops.Assert(condition=inputs[0], data=[node.attrs["message"]])
                return []
            case "_If":
                is_true = tf.reshape(tf.cast(inputs[0], tf.bool), [])
                return list(tf.compat.v1.cond(is_true, branches[1], branches[0], strict=True))
            case "_Case":
                return tf.nest.flatten(tf.switch_case(inputs[0], branches))
        return super()._node(node, inputs)

    def _loop(self, body: Region, state: list[Any]) -> list[Any]:
        condition = self._condition(body)
        return list(
            tf.while_loop(
                lambda *values: self.region(condition, values)[0],
                lambda *values: self.region(body, values)[1:],
                state,
                [tf.TensorShape(param.types[0].shape) for param in body.params],
            )
        )

"""Keras models: their graph in each mode, their loss terms and their constraints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from torch_tfops.convert._graph import Names, Variable, in_order
from torch_tfops.convert._model import Model
from torch_tfops.convert._reading.functions import function
from torch_tfops.convert._reading.protos import as_torch
from torch_tfops.convert._reading.time_distributed import right_on_free_lengths
from torch_tfops.convert._state import CONSTRAINTS_METHOD, LOSS_METHOD

# Keras 2 wraps each plain op of a functional model in one of these.
NOT_LAYERS = "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer", "InstanceMethod", "InputLayer"


def keras_model(model: Any, training: bool, input_signature: Sequence[Any] | None) -> Model:
    if not (callable(model) and hasattr(model, "trainable_variables")):
        raise TypeError(f"convert: expected a Keras model, got {type(model).__name__}")
    if not all(isinstance(_unwrapped(x), tf.Variable) for x in _weights(model)):
        raise ValueError("convert: Keras must run on TensorFlow: set KERAS_BACKEND=tensorflow")
    nest = _specs_of(model) if input_signature is None else input_signature
    if isinstance(nest, (list, tuple)) and len(nest) == 1:
        [nest] = nest
    if not all(isinstance(spec, tf.TypeSpec) for spec in tf.nest.flatten(nest)):
        raise TypeError(f"convert: input_signature must hold tf.TensorSpecs, got {input_signature}")

    traces = [_Trace(model, nest, training)]
    why_one_mode = None
    try:
        traces.append(_Trace(model, nest, not training))
    except Exception as error:  # from the code of any layer
        why_one_mode = f"Keras cannot trace its other mode: {type(error).__name__}"
    variables = _variables(model)  # tracing may have built the model
    found, *others = (trace.as_model(variables) for trace in traces)
    if others and not _have_same_results(*traces):
        others, why_one_mode = [], "it returns other results in its other mode"
    found.training, found.why_one_mode = training, why_one_mode
    found.other_mode = others[0] if others else None
    if failures := [trace.loss_failure for trace in traces if trace.loss_failure]:
        found.left_out[LOSS_METHOD] = failures[0]
    else:
        found.methods[LOSS_METHOD] = _weight_loss(traces, [found, *others])
    try:
        found.methods[CONSTRAINTS_METHOD] = _constraints(model, variables)
    except Exception as error:  # from the user's own constraint
        found.left_out[CONSTRAINTS_METHOD] = _untraceable(error)
    found.layer_types = _layer_types(model)
    found.arguments = _named_arguments(model, nest, input_signature is None, found.arguments)
    return found


class _Trace:
    """One mode's graph. It also holds the loss terms, which are not among its results."""

    def __init__(self, model: Any, nest: Any, training: bool) -> None:
        self.model, self.nest, self.training = model, nest, training

        self.loss_failure: str | None = None
        self.other_loss: str | None = None

        def call(*values: Any) -> Any:
            results = self.call(*values)
            self._sum_losses(values)
            return results

        with right_on_free_lengths(model):
            self.concrete = tf.function(call).get_concrete_function(*tf.nest.flatten(nest))

    def call(self, *values: Any) -> Any:
        return self.model(tf.nest.pack_sequence_as(self.nest, values), training=self.training)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _sum_losses(self, values: Any) -> None:
        inputs = {x.op for x in tf.nest.flatten(values, expand_composites=True)}
        try:
            terms = [tf.convert_to_tensor(x) for x in getattr(self.model, "losses", ())]
            of_weights = [x for x in terms if _is_of_weights_alone(x, inputs)]
            others = [x for x in terms if not any(x is y for y in of_weights)]
            self.weight_loss, self.whole_loss = _total(of_weights), _total(terms)
            self.count, self.other_loss = len(of_weights), _total(others)
        except Exception as error:  # from the user's own regulariser
            self.loss_failure = _untraceable(error)

    def as_model(self, variables: dict[int, Variable]) -> Model:
        return replace(function(self.concrete, variables, self.call), loss=self.other_loss)


def _untraceable(error: Exception) -> str:
    return f"TensorFlow cannot trace them: {type(error).__name__}"


def _total(terms: list[Any]) -> str | None:
    """The name of their sum, in the widest of their dtypes. Keras sums a term's elements too."""
    if not terms:
        return None
    dtype = tf.float64 if any(x.dtype == tf.float64 for x in terms) else tf.float32
    with tf.name_scope("total_loss"):
        scalars = [x if x.shape.rank == 0 else tf.reduce_sum(x) for x in terms]
        return sum((tf.cast(x, dtype) for x in scalars[1:]), tf.cast(scalars[0], dtype)).name


def _is_of_weights_alone(term: Any, inputs: set[Any]) -> bool:
    if not tf.is_symbolic_tensor(term):
        return True
    needs: Callable[[Any], list[Any]] = lambda op: [x.op for x in op.inputs]  # noqa: E731
    sources: list[Any] = in_order([term.op], needs)
    return not any(
        op in inputs
        or (op.op_def.is_stateful and op.type != "ReadVariableOp")
        or "Random" in op.type
        for op in sources
    )


def _have_same_results(*traces: _Trace) -> bool:
    first, second = (
        tf.nest.map_structure(
            lambda x: getattr(x, "dtype", None), trace.concrete.structured_outputs
        )
        for trace in traces
    )
    names = [[x.name for x in trace.concrete.outputs] for trace in traces]
    return bool(first == second) and names[0] == names[1]


def _weight_loss(traces: list[_Trace], modes: list[Model]) -> Model:
    """If the modes have different terms on their weights, each mode's call computes its own."""
    if len({trace.count for trace in traces}) > 1:
        for trace, mode in zip(traces, modes, strict=False):
            mode.loss = trace.whole_loss
    elif traces[0].count:
        # A read in the training graph would wait for the updates before it.
        place = int(bool(modes[0].training) and len(modes) > 1)
        name, graph = str(traces[place].weight_loss), modes[place]
        return Model(graph.graph_def, [], [name], {}, 0, graph.value_of)
    return no_loss()


def no_loss() -> Model:
    """A graph with no result, which is written as a loss of zero."""
    return function(tf.function(lambda: None, []))


def _constraints(model: Any, variables: dict[int, Variable]) -> Model:
    def apply() -> None:
        for weight in model.trainable_variables:
            if getattr(weight, "constraint", None) is not None:
                variable = _unwrapped(weight)
                with tf.name_scope("constraint"):
                    variable.assign(weight.constraint(tf.convert_to_tensor(variable)))

    return function(tf.function(apply, []), variables)


def _variables(model: Any) -> dict[int, Variable]:
    """By the `id` of their handles. Only Keras knows which of its layers are frozen."""
    trainable = set(map(id, model.trainable_variables))
    return {
        id(_unwrapped(x).handle): Variable(
            getattr(x, "path", x.name).removesuffix(":0"),
            as_torch(_unwrapped(x).numpy()),
            id(x) in trainable,
        )
        for x in _weights(model)
    }


def _weights(model: Any) -> list[Any]:
    """Keras 2 also lists the handlers of its lookup tables as variables."""
    return [x for x in model.variables if hasattr(x, "assign")]


def _layer_types(model: Any) -> dict[str, str]:
    layers = model._flatten_layers() if hasattr(model, "_flatten_layers") else ()
    types = {layer.name: type(layer).__name__ for layer in layers}
    return {name: kind for name, kind in types.items() if kind not in NOT_LAYERS}


def _named_arguments(
    model: Any, nest: Any, has_own_inputs: bool, arguments: dict[str, Any]
) -> dict[str, Any]:
    flat = tf.nest.flatten(nest)
    is_flat_dict = isinstance(nest, Mapping) and len(nest) == len(flat)
    keys = [getattr(spec, "name", None) or "inputs" for spec in flat]
    if has_own_inputs and not isinstance(nest, Mapping) and len(model.inputs) == len(flat):
        keys = [x.name for x in model.inputs]
    if is_flat_dict:
        keys = sorted(nest)
    named = dict(zip(map(Names().fresh, keys), arguments.values(), strict=True))
    return {key: named[key] for key in nest} if is_flat_dict else named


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

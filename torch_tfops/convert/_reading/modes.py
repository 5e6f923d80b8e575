"""Adds to a loaded model what training needs, and what the user chose about it."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from torch_tfops._core.arguments import as_flag
from torch_tfops.convert._graph import Node, Variable
from torch_tfops.convert._model import Model
from torch_tfops.convert._reading import saved_keras, tf1_training


def configured(
    model: Model,
    *,
    training: bool | None = None,
    true_gradients: bool = False,
    default_updates: bool = True,
) -> Model:
    """`training` is the mode to start in. With `default_updates`, training runs `UPDATE_OPS`."""
    training = None if training is None else as_flag("convert", "training", training)
    model = replace(model, true_gradients=as_flag("convert", "true_gradients", true_gradients))
    if model.reference is None:  # a function or a Keras model, which is complete
        return model
    meta_graph = model.reference.meta_graph
    model.is_from_file = True
    model.value_of = _remembering(model.value_of, saved_keras.frozen_variables(model.reference))
    if meta_graph.HasField("object_graph_def"):
        model = saved_keras.with_training(model)
    else:
        model = tf1_training.with_training(model, training is not None, default_updates)
    if training is None or training == model.training:
        return model
    if model.other_mode is not None:
        other, kept = model.other_mode, replace(model, other_mode=None)
        shared = "methods", "left_out", "layer_types", "true_gradients", "is_from_file"
        return replace(other, other_mode=kept, **{name: getattr(model, name) for name in shared})
    if model.why_one_mode is not None:
        raise ValueError(f"convert: training={training} cannot be had, since {model.why_one_mode}")
    return replace(model, training=training)  # which its ops must then bear out


def _remembering(
    value_of: Callable[[Node], Variable | Tensor | None], frozen: set[str]
) -> Callable[[Node], Variable | Tensor | None]:
    """Gives the very same tensor each time, so that the graphs of a model share their weights."""
    known: dict[str, Variable] = {}

    def remembered(node: Node) -> Variable | Tensor | None:
        if node.name not in known:
            if not isinstance(value := value_of(node), Variable):
                return value
            known[node.name] = value._replace(is_trainable=False) if node.name in frozen else value
        return known[node.name]

    return remembered

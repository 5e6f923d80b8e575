"""A TF1 graph's training switch, `UPDATE_OPS` and regularisers."""

import re
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from torch_tfops.convert._graph import Names
from torch_tfops.convert._model import Model
from torch_tfops.convert._reading.checkpoints import VARIABLE_OPS
from torch_tfops.convert._reading.editing import add_sum, copied, with_graph
from torch_tfops.convert._reading.keras_models import no_loss
from torch_tfops.convert._reading.subgraphs import Index, node_name
from torch_tfops.convert._reading.switches import moves_an_average, switches
from torch_tfops.convert._state import LOSS_METHOD

_WITHOUT_DATA = "Const", "NoOp", *VARIABLE_OPS
_REGULARIZER = re.compile(r"[Rr]egularizer(_\d+)?/")


def with_training(model: Model, is_mode_chosen: bool, default_updates: bool) -> Model:
    """A switch among the inputs stays an argument, unless the user has chosen a mode."""
    index = Index(model.graph_def)
    used = index.upstream(model.results, model.inputs)
    found = switches(model.graph_def)
    given = {x: place for place, name in enumerate(model.inputs) if (x := node_name(name)) in found}
    if given and not is_mode_chosen:
        reason = (
            f"its argument {next(iter(given))!r} sets the mode. For train() and eval() to set "
            "that, convert with training=False"
        )
        return _with_losses(replace(model, why_one_mode=reason), set(found))
    if given:
        model = _without_inputs(model, set(given.values()))
    own = [x for x in index.upstream(model.results, model.inputs) if x.name in found]
    updates = _related(model, index, used, "update_ops", set(found)) if default_updates else []
    if not own:
        updates = _related(model, index, used, "update_ops", set()) if updates else []
        return _with_losses(replace(model, updates=[*model.updates, *updates]), set())

    defaults = {x.name: _default(x, index) for x in own if x.input}
    if len({*defaults.values()}) > 1 and not is_mode_chosen:
        raise ValueError(
            f"convert: the training switches have different defaults, {defaults}. Pass `training` "
            "or --training for train() and eval() to set them all, or name them in `inputs`."
        )
    start = _default(own[0], index)
    first, second = (
        _with_losses(_in_mode(model, set(found), mode, updates if mode else []), set())
        for mode in (start, not start)
    )
    first.other_mode = second
    return first


def _default(switch: Any, index: Index) -> bool:
    source = index.nodes[node_name(switch.input[0])] if switch.input else None
    is_given = source is not None and source.op == "Const"
    return bool(source and is_given and tf.make_ndarray(source.attr["value"].tensor))


def _without_inputs(model: Model, places: set[int]) -> Model:
    kept = [place for place in range(len(model.inputs)) if place not in places]
    arguments = {
        key: tf.nest.map_structure(kept.index, nest)
        for key, nest in model.arguments.items()
        if nest not in places
    }
    model = replace(model, inputs=[model.inputs[place] for place in kept], arguments=arguments)
    return with_graph(model, model.reference.meta_graph)


def _in_mode(model: Model, names: set[str], training: bool, updates: list[str]) -> Model:
    """With constants for the switches, so that TensorFlow too runs it in that mode."""
    meta_graph = copied(model.reference.meta_graph)
    for node in (x for x in meta_graph.graph_def.node if x.name in names):
        dtype = node.attr["dtype"].type
        node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="Const"))
        node.attr["dtype"].type = dtype
        value = tf.as_dtype(dtype).as_numpy_dtype(training)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    updates = [*model.updates, *updates]
    return replace(with_graph(model, meta_graph), training=training, updates=updates)


def _collection(model: Model, name: str) -> Any:
    return model.reference.meta_graph.collection_def.get(name)


def _related(
    model: Model, index: Index, used: list[Any], collection: str, allowed: set[str]
) -> list[str]:
    """The members of a collection that belong to this part of the graph.

    A graph may hold other networks, or a second copy of this one, on the same variables. So a
    member may add no source of data, and an update may not apply a trainable variable anew.
    """
    members, variables = _collection(model, collection), _collection(model, "trainable_variables")
    trainable = {
        node_name(VariableDef.FromString(x).variable_name)
        for x in (variables.bytes_list.value if variables else ())
    }
    if variables is None:  # a bare GraphDef
        every = (name for name, node in index.nodes.items() if node.op in VARIABLE_OPS)
        trainable = {name for name in every if "moving_" not in name}
    known = {node.name for node in used} | set(map(node_name, model.inputs))
    reads = {f"{name}/read" for name in trainable} | trainable

    def belongs(name: str) -> bool:
        sources = index.upstream([name], [*model.inputs, *allowed])
        added = [node for node in sources if node.name not in known]
        touched = {node_name(x) for node in added for x in node.input}
        if any(not x.input and x.op not in _WITHOUT_DATA and x.name not in allowed for x in added):
            return False
        if collection == "update_ops":
            is_attached = any(x in known and x not in allowed for x in touched)
            return is_attached and touched.isdisjoint(reads)
        return not any(node.op in VARIABLE_OPS for node in added)

    names = members.node_list.value if members else []
    if collection == "update_ops" and allowed and not names:
        # Keras's layers add to no collection, and a bare GraphDef has none.
        names = [
            x for x in index.nodes if x not in known and moves_an_average(index.nodes[x], index)
        ]
    return [name for name in names if node_name(name) in index.nodes and belongs(name)]


def _with_losses(model: Model, allowed: set[str]) -> Model:
    """Only a MetaGraph that lists its variables would also have listed its regularisers."""
    if _collection(model, "trainable_variables") is None:
        return model
    index = Index(model.graph_def)
    used = index.upstream(model.results, model.inputs)
    terms = _related(model, index, used, "regularization_losses", allowed)
    is_listed = _collection(model, "regularization_losses") is not None
    if not is_listed and any(map(_REGULARIZER.search, index.nodes)):
        reason = "the graph has regularisers, but does not list them in REGULARIZATION_LOSSES"
        return replace(model, left_out={LOSS_METHOD: reason})
    if not terms:
        return replace(model, methods={LOSS_METHOD: no_loss()})
    graph_def, names = copied(model.graph_def), Names(index.nodes)
    of_weights = [
        term
        for term in terms
        if all(node.input or node.op in _WITHOUT_DATA for node in index.upstream([term]))
        and not any(re.search("Placeholder|Random", node.op) for node in index.upstream([term]))
    ]
    others = [term for term in terms if term not in of_weights]
    weight_loss, loss = (add_sum(graph_def, names, x) for x in (of_weights, others))
    method = (
        Model(graph_def, [], [weight_loss], {}, 0, model.value_of) if weight_loss else no_loss()
    )
    return replace(model, graph_def=graph_def, loss=loss, methods={LOSS_METHOD: method})

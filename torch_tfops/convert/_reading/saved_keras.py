"""What a SavedModel's objects tell of a Keras model, read without reviving any of them.

Keras 2 saves its call traced in both modes, a function for each regulariser, and each layer's
configuration. The graph of a mode is the signature's graph, with a call of that trace in its place.
"""

import functools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata

from torch_tfops.convert._graph import Names, Variable, split_tensor_name
from torch_tfops.convert._model import Model
from torch_tfops.convert._reading import protos
from torch_tfops.convert._reading.editing import add_sum, copied, with_graph
from torch_tfops.convert._reading.functions import function
from torch_tfops.convert._reading.keras_models import NOT_LAYERS, no_loss
from torch_tfops.convert._reading.subgraphs import Index, node_name
from torch_tfops.convert._state import CONSTRAINTS_METHOD, LOSS_METHOD

_OBJECTS = "_CHECKPOINTABLE_OBJECT_GRAPH"
_CALL_WITH_LOSSES = "call_and_return_all_conditional_losses"
_CONSTRAINTS = "MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm", "RadialConstraint"
_LOST_MASK = (
    "Keras saved its calls for training without a mask that the model uses. Load it with "
    "tf_keras.models.load_model, and pass that to from_keras"
)


class _Objects:
    """The saved objects, by their numbers. The model itself is 0."""

    def __init__(self, stored: Any) -> None:
        self.stored, self.graph = stored, stored.meta_graph.object_graph_def

    def children(self, number: int | None) -> dict[str, int]:
        if number is None or number >= len(self.graph.nodes):
            return {}
        own = {x.local_name: x.node_id for x in self.graph.nodes[number].children}
        hidden = self.graph.nodes[own["keras_api"]].children if "keras_api" in own else ()
        return {x.local_name: x.node_id for x in hidden} | own

    def members(self, number: int, name: str) -> list[int]:
        """Of the list that is an object's attribute."""
        return list(self.children(self.children(number).get(name)).values())

    def regularizers(self) -> list[int]:
        """A layer lists only its own and its children's, so nested models need a search."""
        layers = [0]
        for layer in layers:
            layers += set(self.members(layer, "layers")).difference(layers)
        return sorted({x for layer in layers for x in self.members(layer, "regularization_losses")})

    def traces(self, number: int | None) -> dict[str, Any]:
        """A function's concrete functions, by their names in the graph."""
        names = () if number is None else self.graph.nodes[number].function.concrete_functions
        return {name: self.graph.concrete_functions[name] for name in names}

    def nodes(self) -> dict[int, str]:
        """The graph's node for each variable and constant."""
        found = {
            number: x.constant.operation
            for number, x in enumerate(self.graph.nodes)
            if x.HasField("constant")
        }
        checkpoint = self.stored.checkpoint
        if checkpoint.read(_OBJECTS) is None:
            return found
        # The checkpoint numbers the objects as the model does.
        entries = TrackableObjectGraph.FromString(checkpoint.reader.get_tensor(_OBJECTS)).nodes
        names = {key: name for name, keys in checkpoint.keys.items() for key, _ in keys}
        return found | {
            number: names[x.checkpoint_key]
            for number, entry in enumerate(entries)
            for x in entry.attributes
            if x.checkpoint_key in names
        }

    def layers(self) -> dict[int, dict[str, Any]]:
        """Keras's description of each. Before TensorFlow 2.5, the objects held it themselves."""
        texts = {number: x.user_object.metadata for number, x in enumerate(self.graph.nodes)}
        file = Path(str(self.stored.prefix)).parent.parent / "keras_metadata.pb"
        try:
            if file.is_file():
                saved = SavedMetadata.FromString(file.read_bytes())
                texts = {x.node_id: x.metadata for x in saved.nodes}
            return {number: json.loads(text) for number, text in texts.items() if text}
        except (DecodeError, ValueError):
            return {}


def frozen_variables(stored: Any) -> set[str]:
    """The nodes of those that Keras would not train, whatever the variables say of themselves."""
    objects = _Objects(stored)
    frozen: set[int] = set()
    for number in range(len(objects.graph.nodes)):
        if {"variables", "trainable_variables"} <= objects.children(number).keys():
            trainable = objects.members(number, "trainable_variables")
            frozen |= set(objects.members(number, "variables")).difference(trainable)
        pending = objects.members(number, "states")
        while pending:
            frozen.add(state := pending.pop())
            pending += [x for x in objects.children(state).values() if x not in frozen]
    # A model's own list has the last word, since a layer may be frozen in one model only.
    frozen -= set(objects.members(0, "trainable_variables"))
    return (
        {name for number, name in objects.nodes().items() if number in frozen} if frozen else set()
    )


def with_training(model: Model) -> Model:
    objects = _Objects(model.reference)
    if _CALL_WITH_LOSSES not in objects.children(0):
        return model
    layers = objects.layers()
    model = replace(model, layer_types=_layer_types(layers))
    try:
        signature = _Signature(model, objects, layers.get(0, {}))
        training, inference = signature.in_mode(True), signature.in_mode(False)
        model.methods = {LOSS_METHOD: signature.weight_loss()}
    except NotImplementedError as error:
        return replace(model, training=False, why_one_mode=str(error))
    except LookupError:
        return replace(model, training=False, why_one_mode="its traces of Keras are incomplete")
    model.training = False
    if signature.traces_lose_a_mask():
        model.why_one_mode = _LOST_MASK
        if inference.loss is not None:
            model.methods, model.left_out = {}, {LOSS_METHOD: _LOST_MASK}
    else:
        model.other_mode = training
        if inference.loss is not None:  # the signature itself computes no loss terms
            model.graph_def, model.loss = inference.graph_def, inference.loss
    try:
        model.methods[CONSTRAINTS_METHOD] = _constraints(model, objects, layers)
    except (NotImplementedError, ModuleNotFoundError) as error:
        model.left_out = model.left_out | {CONSTRAINTS_METHOD: str(error)}
    return model


def _layer_types(layers: dict[int, dict[str, Any]]) -> dict[str, str]:
    types = {x.get("name"): str(x.get("class_name")).rpartition(">")[2] for x in layers.values()}
    return {name: kind for name, kind in types.items() if name and kind not in NOT_LAYERS}


class _Signature:
    """Keras's default signature: a call of a wrapper, which calls the model for inference."""

    def __init__(self, model: Model, objects: _Objects, description: dict[str, Any]) -> None:
        self.model, self.objects, self.description = model, objects, description
        self.index = Index(model.graph_def)
        self.call = self.index.nodes[node_name(model.results[0])]
        wrapper = self.index.functions.get(_callee(self.call))
        calls = [x for x in wrapper.node_def if x.op not in ("Identity", "NoOp")] if wrapper else []
        name = _callee(calls[0]) if len(calls) == 1 else ""
        if not wrapper or not name.startswith("__inference__wrapped_model"):
            raise NotImplementedError("this signature is not the Keras model's own call")
        bound = objects.graph.concrete_functions[wrapper.signature.name].bound_inputs
        count = len(self.call.input) - len(bound)
        params = [x.name for x in wrapper.signature.input_arg[:count]]
        self.arguments = [self.call.input[params.index(x)] for x in calls[0].input if x in params]
        self.nodes = objects.nodes() | dict(zip(bound, self.call.input[count:], strict=True))
        # With the model's name before them, nodes have the same names as in the signature.
        nodes = self.index.functions[name].node_def
        scopes = Counter(x.name.partition("/")[0] for x in nodes if "/" in x.name)
        self.scope = max(scopes, key=scopes.__getitem__, default="model")

    def in_mode(self, training: bool) -> Model:
        meta_graph = copied(self.model.reference.meta_graph)
        graph_def, names = meta_graph.graph_def, Names(self.index.nodes)
        name, trace = self._trace(training)
        call = self._add_call(graph_def, names.fresh(self.scope), name, trace, self.arguments)
        dtypes = call.attr["Tout"].list.type
        order = self._output_names(trace.output_signature.tuple_value.values[0])
        ports = {
            split_tensor_name(self.model.results[x])[1]: key
            for key, x in self.model.structure.items()
        }
        places = [order.index(ports[port]) for port in sorted(ports)]
        [node] = (x for x in graph_def.node if x.name == self.call.name)
        node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="IdentityN"))
        node.input.extend(f"{call.name}:{place}" for place in places)
        node.attr["T"].list.type.extend(dtypes[place] for place in places)
        terms = [f"{call.name}:{place}" for place in range(len(order), len(dtypes))]
        loss = add_sum(graph_def, names, terms)
        return replace(with_graph(self.model, meta_graph), training=training, loss=loss)

    def weight_loss(self) -> Model:
        graph_def, names = copied(self.model.graph_def), Names(self.index.nodes)
        terms = [
            self._add_call(graph_def, names.fresh("regularizer"), name, trace, []).name
            for number in self.objects.regularizers()
            for name, trace in list(self.objects.traces(number).items())[:1]
        ]
        total = add_sum(graph_def, names, terms)
        return Model(graph_def, [], [total], {}, 0, self.model.value_of) if total else no_loss()

    def traces_lose_a_mask(self) -> bool:
        """They call each layer through a function, which drops the masks attached to tensors.

        So a layer that reads those itself, as MultiHeadAttention does, attends to the padding.
        """

        @functools.cache
        def uses(name: str) -> int:
            nodes = self.index.functions[name].node_def if name in self.index.functions else ()
            callees = (x.func.name for node in nodes for x in node.attr.values())
            return sum(map(_uses_a_mask, nodes)) + sum(map(uses, callees))

        return uses(self._trace(False)[0]) < uses(_callee(self.call))

    def _trace(self, training: bool) -> tuple[str, Any]:
        """A model whose layers never ask for the mode has one trace for both."""
        traces = self.objects.traces(self.objects.children(0)[_CALL_WITH_LOSSES])
        flags = {name: _flags(trace) for name, trace in traces.items()}
        others = min(map(sum, flags.values()), default=0)  # are the same in every trace
        for name, trace in traces.items():
            count = len(self.index.functions[name].signature.input_arg) - len(trace.bound_inputs)
            is_in_mode = not flags[name] or sum(flags[name]) == others + training
            if is_in_mode and count == len(self.arguments):
                return name, trace
        raise NotImplementedError("Keras did not save its call in both modes")

    def _output_names(self, outputs: Any) -> list[str]:
        """The signature's key for each of the call's results, by the rules of Keras."""
        keys, count = list(self.model.structure), len(list(_leaves(outputs)))
        listed = self.description.get("config", {}).get("output_layers")
        if count == 1:
            names = keys
        elif listed is not None:
            fresh = Names()
            names = [fresh.fresh(name) for name in _layer_names(listed)]
        elif outputs.HasField("dict_value"):
            names = sorted(outputs.dict_value.fields)
        else:
            names = [f"output_{place + 1}" for place in range(count)]
        is_dense = all(isinstance(x, int) for x in self.model.structure.values())
        if sorted(names) != sorted(keys) or len(names) != count or not is_dense:
            raise NotImplementedError(
                "its results in training cannot be matched to the signature's"
            )
        return names

    def _add_call(
        self, graph_def: Any, name: str, callee: str, trace: Any, arguments: list[str]
    ) -> Any:
        if not set(trace.bound_inputs) <= self.nodes.keys():
            raise NotImplementedError("training uses a resource that the signature does not")
        inputs = [*arguments, *(self.nodes[x] for x in trace.bound_inputs)]
        node = graph_def.node.add(name=name, op="StatefulPartitionedCall", input=inputs)
        signature = self.index.functions[callee].signature
        node.attr["f"].func.name = callee
        node.attr["Tin"].list.type.extend(x.type for x in signature.input_arg)
        node.attr["Tout"].list.type.extend(x.type for x in signature.output_arg)
        return node


def _callee(node: Any) -> str:
    return node.attr["f"].func.name if "f" in node.attr else ""


def _flags(trace: Any) -> list[bool]:
    leaves = _leaves(trace.canonicalized_input_signature)
    return [x.bool_value for x in leaves if x.HasField("bool_value")]


def _uses_a_mask(node: Any) -> bool:
    is_cast = node.op == "Cast" and node.attr["SrcT"].type == tf.bool.as_datatype_enum
    return is_cast or node.op in ("LogicalAnd", "Select", "SelectV2")


def _leaves(value: Any) -> Iterator[Any]:
    """Of a StructuredValue, in the order of `tf.nest`."""
    kind = value.WhichOneof("kind")
    if kind == "dict_value":
        items = [value.dict_value.fields[key] for key in sorted(value.dict_value.fields)]
    elif kind in ("list_value", "tuple_value"):
        items = getattr(value, kind).values
    else:
        yield value
        return
    for item in items:
        yield from _leaves(item)


def _layer_names(nest: Any) -> Iterator[str]:
    """A functional model lists each of its outputs as `[layer, node, tensor]`."""
    if isinstance(nest, dict):
        is_tuple = nest.get("class_name") == "__tuple__"
        nest = nest["items"] if is_tuple else [nest[key] for key in sorted(nest)]
    if nest and isinstance(nest[0], str):
        yield nest[0]
    else:
        yield from (name for item in nest for name in _layer_names(item))


def _constraints(model: Model, objects: _Objects, layers: dict[int, dict[str, Any]]) -> Model:
    """They are not traced, so they are rebuilt from the layers' configurations."""
    if not layers:
        raise NotImplementedError("the SavedModel lacks Keras's metadata")
    nodes, index = objects.nodes(), Index(model.graph_def)
    known: dict[int, Variable] = {}
    pairs = []
    for number, layer in layers.items():
        children = objects.children(number)
        for key, config in (layer.get("config") or {}).items():
            name = key.removesuffix("_constraint")
            weight = children.get(name, children.get(f"{name}_kernel"))
            if name == key or not config or weight not in nodes:
                continue
            proto = index.nodes[nodes[weight]]
            stored = model.value_of(protos.as_node(proto, proto.name, protos.definition(proto.op)))
            if isinstance(stored, Variable) and stored.is_trainable:
                variable = tf.Variable(protos.as_tensorflow(stored.value))
                known[id(variable.handle)] = stored
                pairs.append((variable, _constraint(config)))

    def apply() -> None:
        for variable, constraint in pairs:
            variable.assign(constraint(variable))

    return function(tf.function(apply, []), known)


def _constraint(config: dict[str, Any]) -> Any:
    name = config.get("class_name") if isinstance(config, dict) else config
    if name not in _CONSTRAINTS:
        raise NotImplementedError(f"the code of the constraint {name!r} is not in the SavedModel")
    from tf_keras import constraints

    options = {
        key: x.get("items") if isinstance(x, dict) else x for key, x in config["config"].items()
    }
    return getattr(constraints, name)(**options)

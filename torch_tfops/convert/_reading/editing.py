"""Makes variants of a stored graph: that of another mode, or one that also sums loss terms."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from torch_tfops.convert._graph import Names, split_tensor_name
from torch_tfops.convert._model import Model
from torch_tfops.convert._reading import files, protos


def copied(proto: Any) -> Any:
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def with_graph(model: Model, meta_graph: Any) -> Model:
    """The same inputs, results and variables, in a graph that TensorFlow can run too."""
    ends = model.inputs, model.results, model.arguments, model.structure
    new = files.graph_model(meta_graph, model.reference.prefix, *ends)
    return replace(model, graph_def=new.graph_def, run=new.run, reference=new.reference)


def add_sum(graph_def: Any, names: Names, terms: list[str]) -> str | None:
    """The name of the new tensor, or None if there are no terms. It has the first term's dtype."""
    if not terms:
        return None
    nodes = {node.name: node for node in graph_def.node}
    dtypes = []
    for name, port in map(split_tensor_name, terms):
        node = protos.as_node(nodes[name], name, protos.definition(nodes[name].op))
        dtypes.append(protos.as_tensorflow_dtype(node.types[port].dtype))
    scope = names.fresh("total_loss")
    with tf.Graph().as_default() as graph, graph.name_scope(scope):
        stand_ins = [tf.compat.v1.placeholder(dtype) for dtype in dtypes]
        total = tf.add_n([tf.cast(tf.reduce_sum(x), dtypes[0]) for x in stand_ins])
    sources = {x.op.name: term for x, term in zip(stand_ins, terms, strict=True)}
    for node in graph.as_graph_def().node:
        if node.name not in sources:
            node.input[:] = [sources.get(x, x) for x in node.input]
            graph_def.node.append(node)
    return total.name

"""Values that a graph computes when it is loaded, from its constants and its checkpoint."""

from typing import Any

import tensorflow as tf

from torch_tfops.convert._graph import Output, Region, ancestors
from torch_tfops.convert._passes.plumbing import simplify
from torch_tfops.convert._reading.interpreter import Interpreter
from torch_tfops.convert._reading.parsing import Parser
from torch_tfops.convert._refusals import is_pure


def evaluate(region: Region, output: Output, prefix: str | None) -> Any:
    """None if it needs anything else, such as another file, or a key that the checkpoint lacks."""
    needed = ancestors([output.node], lambda node: node.op != "RestoreV2")
    if not all(map(is_pure, needed)):
        return None
    interpreter = Interpreter({})
    for source in {output, *(x for node in needed for x in node.inputs)}:
        if source.node.op == "RestoreV2":
            key = source.node.inputs[1].node.attrs["value"][source.port].decode()
            if prefix is None or not (reader := tf.train.load_checkpoint(prefix)).has_tensor(key):
                return None
            interpreter.values[source] = tf.constant(reader.get_tensor(key))
    return interpreter.region(Region([], [x for x in region.nodes if x in needed], [output]))[0]


def cudnn_parameters(meta_graph: Any, prefix: str) -> dict[str, Any]:
    """By a variable's name. `tf.contrib.cudnn_rnn` saves matrices, which its Saver packs again."""
    graph_def, restore = meta_graph.graph_def, meta_graph.saver_def.restore_op_name
    if not (restore and any(x.op.startswith("CudnnRNNCanonicalToParams") for x in graph_def.node)):
        return {}
    region = Parser(graph_def).region([], [restore])
    simplify(region)
    found = {
        node.inputs[0].node.name: evaluate(region, node.inputs[1], prefix)
        for node in region.nodes
        if node.op == "AssignVariableOp" and node.inputs[1].node.op.startswith("CudnnRNN")
    }
    return {name: value.numpy() for name, value in found.items() if value is not None}

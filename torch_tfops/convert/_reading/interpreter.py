"""Runs a prepared graph node by node on TensorFlow's own kernels, and keeps every value."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from torch import Tensor

from torch_tfops.convert._graph import Node, Output, Region, ancestors, walk
from torch_tfops.convert._passes.plumbing import UPDATES
from torch_tfops.convert._passes.seeds import RANDOM
from torch_tfops.convert._reading import cudnn, kernels

# By a node's name and port, a value for each time that it ran.
Log = dict[tuple[str, int], list[Any]]


def needs_gpu(root: Region) -> bool:
    """Whether TensorFlow cannot run the graph itself on a CPU, though the interpreter can."""
    return any(cudnn.has_op(node.op) for node in walk(root))


class Interpreter:
    """Random ops repeat the numbers that `draws` has for them. Without it, they draw anew."""

    def __init__(self, draws: Log | None) -> None:
        self.draws = draws
        self.log: Log = {}
        self.values: dict[Output, Any] = {}
        self.tables: dict[Node, Any] = {}  # from each key to its row, by the constant of the keys

    def region(self, region: Region, arguments: Iterable[Any] = ()) -> list[Any]:
        self.values.update(zip((param[0] for param in region.params), arguments, strict=True))
        self._run(region.nodes)
        return [self.values[x] for x in region.results]

    def _run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            results = self._node(node, [self.values[x] for x in node.inputs])
            for output, value in zip(node.outputs, results, strict=True):
                self.values[output] = value
                self.log.setdefault((node.name, output.port), []).append(value)

    def _node(self, node: Node, inputs: list[Any]) -> list[Any]:
        match node.op:
            case "Const":
                return [kernels.constant(node.attrs["value"])]
            case "_Variable":
                return [tf.Variable(kernels.constant(node.attrs["variable"].value))]
            case "_OwnGradient":
                return inputs
            case "_Assert":
                return []
            case "_Lookup":
                return [self._look_up(node.inputs[1].node, inputs[0], *inputs[2:])]
            case "_If" | "_Case":
                index = int(inputs[0])
                return self.region(node.regions[index if 0 <= index < len(node.regions) else -1])
            case "_While":
                return self._loop(node.regions[0], inputs)
        if node.op in RANDOM and self.draws is not None:
            draw: Tensor = self.draws[node.name, 0][len(self.log.get((node.name, 0), ()))]
            return [kernels.constant(draw)]
        if cudnn.has_op(node.op):
            return cudnn.run(node, inputs)
        if not kernels.has_raw_op(node.op):
            raise NotImplementedError(f"TensorFlow has no kernel for {node.op}, at {node.name!r}")
        if node.op in ("ReadVariableOp", *UPDATES):
            inputs[0] = inputs[0].handle
        return kernels.call(node, inputs)

    def _condition(self, body: Region) -> Region:
        deciding = ancestors([body.results[0].node], set(body.nodes).__contains__)
        return Region(body.params, [x for x in body.nodes if x in deciding], body.results[:1])

    def _loop(self, body: Region, state: list[Any]) -> list[Any]:
        condition = self._condition(body)
        deciding = set(condition.nodes)
        while self.region(condition, state)[0]:
            self._run(node for node in body.nodes if node not in deciding)
            state = [self.values[x] for x in body.results[1:]]
        return state

    def _look_up(self, table_keys: Node, keys: Any, values: Any, default: Any) -> Any:
        def widened(x: Any) -> Any:
            return x if x.dtype == tf.string else tf.cast(x, tf.int64)

        count, row = values.shape[0], values.shape[1:].as_list()
        if count == 0:
            return tf.broadcast_to(default, tf.concat([tf.shape(keys), tf.shape(values)[1:]], 0))
        if table_keys not in self.tables:
            with tf.init_scope():
                pairs = tf.lookup.KeyValueTensorInitializer(
                    widened(kernels.constant(table_keys.attrs["value"])),
                    tf.range(count, dtype=tf.int64),
                )
                self.tables[table_keys] = tf.lookup.StaticHashTable(pairs, -1)
        rows = self.tables[table_keys].lookup(widened(keys))
        is_found = rows[(..., *[None] * len(row))] >= 0
        return tf.where(is_found, tf.gather(values, tf.maximum(rows, 0)), default)

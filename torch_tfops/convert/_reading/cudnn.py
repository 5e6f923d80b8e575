"""cuDNN's ops in TensorFlow's plain ops, for the check: they have no kernel on a CPU.

This follows cuDNN's equations gate by gate, and shares no code with `_table/cudnn.py`.
"""

import math
from typing import Any

import tensorflow as tf

from torch_tfops.convert._graph import Node
from torch_tfops.convert._reading import kernels
from torch_tfops.convert._reading.protos import as_tensorflow_dtype

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def has_op(op: str) -> bool:
    return op.startswith("CudnnRNN") or op == "CTCLossV2"


def run(node: Node, inputs: list[Any]) -> list[Any]:
    attrs = node.attrs
    if node.op == "CTCLossV2":  # whose blank is the first class, where CTCLoss's is the last
        logits, indices, labels, lengths = inputs
        moved = [tf.roll(logits, -1, 2), indices, (labels - 1) % logits.shape[2], lengths]
        loss, gradient = kernels.call(Node(node.name, "CTCLoss", attrs=attrs), moved)
        return [loss, tf.roll(gradient, 1, 2)]
    if node.op.startswith("CudnnRNNCanonicalToParams"):
        return [tf.concat([tf.reshape(x, [-1]) for x in inputs[3:]], 0)]
    if node.op == "CudnnRNNParamsSize":
        size = sum(map(math.prod, _shapes(attrs, *map(int, inputs))))
        return [tf.constant([size], as_tensorflow_dtype(attrs["S"]))]
    if node.op.startswith("CudnnRNNParamsToCanonical"):
        return _split(inputs[3], _shapes(attrs, *map(int, inputs[:3])))
    if "Backprop" in node.op or (
        attrs["dropout"] and attrs["is_training"] and _is_deep(node, inputs)
    ):
        raise NotImplementedError(f"only a GPU can run the {node.op} node {node.name!r}")
    reserves = [tf.zeros([0], inputs[0].dtype), tf.zeros([0], tf.int8)]
    return [*_network(attrs, *inputs), *reserves][: len(node.types)]


def _directions(attrs: dict[str, Any]) -> int:
    return 2 if attrs["direction"] == "bidirectional" else 1


def _is_deep(node: Node, inputs: list[Any]) -> bool:
    states = inputs[1].shape[0 if node.attrs.get("time_major", True) else 1]
    return bool(states > _directions(node.attrs))


def _shapes(attrs: dict[str, Any], layers: int, units: int, features: int) -> list[list[int]]:
    gates, projection = _GATES[attrs["rnn_mode"]], attrs.get("num_proj", 0)
    if attrs["input_mode"] != "linear_input" and features == units:
        features = 0
    shapes = []
    for place in range(layers * _directions(attrs)):
        if place >= _directions(attrs):
            features = (projection or units) * _directions(attrs)
        shapes += [
            [units, width] for width in (features, projection or units) for _ in range(gates)
        ]
        shapes += [[projection, units]] if projection else []
    return shapes + [[units]] * (2 * gates * layers * _directions(attrs))


def _split(params: Any, shapes: list[list[int]]) -> list[Any]:
    return list(map(tf.reshape, tf.split(params, list(map(math.prod, shapes))), shapes))


def _network(
    attrs: dict[str, Any], x: Any, h: Any, c: Any, params: Any, lengths: Any = None
) -> list[Any]:
    def by_time(tensor: Any) -> Any:
        return tensor if attrs.get("time_major", True) else tf.transpose(tensor, [1, 0, 2])

    mode, directions = attrs["rnn_mode"], _directions(attrs)
    x, h, c = by_time(x), by_time(h), by_time(c if mode == "lstm" else h)
    count = h.shape[0]
    parts = _split(params, _shapes(attrs, count // directions, c.shape[2], x.shape[2]))
    matrices, biases = ([y for y in parts if y.ndim == rank] for rank in (2, 1))
    states, rows = [], tf.unstack(x)
    for layer in range(count // directions):
        outputs: list[list[Any]] = [[] for _ in rows]
        for direction in range(directions):
            place = layer * directions + direction
            weights = [y[place * len(y) // count :][: len(y) // count] for y in (matrices, biases)]
            state = [h[place], c[place]]
            for time in range(len(rows))[:: -1 if direction else 1]:
                is_running = True if lengths is None else (time < lengths)[:, None]
                new = _step(mode, rows[time], state[0], state[1], *weights)
                state = [tf.where(is_running, y, old) for y, old in zip(new, state, strict=True)]
                outputs[time].append(tf.where(is_running, new[0], tf.zeros_like(new[0])))
            states.append(state)
        rows = [tf.concat(halves, 1) for halves in outputs]
    last_h, last_c = (by_time(tf.stack(y)) for y in zip(*states, strict=True))
    return [by_time(tf.stack(rows)), last_h, last_c if mode == "lstm" else tf.zeros([], x.dtype)]


def _step(mode: str, x: Any, h: Any, c: Any, matrices: list[Any], biases: list[Any]) -> list[Any]:
    def linear(value: Any, place: int) -> Any:
        is_skipped = matrices[place].shape[1] == 0
        product = value if is_skipped else tf.matmul(value, matrices[place], transpose_b=True)
        return product + biases[place]

    def gate(place: int) -> Any:
        return linear(x, place) + linear(h, _GATES[mode] + place)

    if mode == "gru":
        new = tf.tanh(linear(x, 2) + tf.sigmoid(gate(0)) * linear(h, 5))
        update = tf.sigmoid(gate(1))
        return [(1 - update) * new + update * h, c]
    if mode == "lstm":
        c = tf.sigmoid(gate(1)) * c + tf.sigmoid(gate(0)) * tf.tanh(gate(2))
        h = tf.sigmoid(gate(3)) * tf.tanh(c)
        return [tf.matmul(h, matrices[8], transpose_b=True) if len(matrices) > 8 else h, c]
    return [tf.nn.relu(gate(0)) if mode == "rnn_relu" else tf.tanh(gate(0)), c]

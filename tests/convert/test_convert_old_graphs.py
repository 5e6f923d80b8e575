"""What only old or shrunken graphs hold."""

import numpy as np
import pytest
import tensorflow as tf
import torch

from tests.helpers.convert.parity import assert_near
from torch_tfops import convert

v1 = tf.compat.v1


@pytest.mark.parametrize("mode", ["MIN_FIRST", "MIN_COMBINED"])
def test_weights_that_are_stored_in_eight_bits(mode):
    weights = np.random.default_rng(0).uniform(-1, 2, (8, 4)).astype("float32")
    stored = [x.numpy() for x in tf.quantization.quantize(weights, -1, 2, tf.quint8, mode)]
    with tf.Graph().as_default() as graph:
        kernel = tf.quantization.dequantize(tf.constant(stored[0], tf.quint8), *stored[1:], mode)
        tf.matmul(v1.placeholder(tf.float32, [None, 8], "x"), kernel, name="y")
    wanted = tf.quantization.dequantize(tf.constant(stored[0], tf.quint8), *stored[1:], mode)
    assert_near(convert.from_graph_def(graph.as_graph_def(), "x", "y")(torch.eye(8)), wanted)


def test_top_k_with_k_as_an_attribute():
    with tf.Graph().as_default() as graph:
        v1.placeholder(tf.float32, [None], "x")
    graph = graph.as_graph_def()
    graph.versions.producer = 6
    node = graph.node.add(name="y", op="TopK", input=["x"])
    node.attr["T"].type, node.attr["k"].i = tf.float32.as_datatype_enum, 2
    values, indices = convert.from_graph_def(graph, "x", ["y:0", "y:1"], check=False)(
        [1.0, 5.0, 3.0, 5.0]
    )
    assert (values.tolist(), indices.tolist()) == ([5, 5], [1, 3])

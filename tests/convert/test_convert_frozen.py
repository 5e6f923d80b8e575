"""A frozen graph's weights become parameters, and its other constants do not."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf_keras.api._v1.keras.__internal__.legacy import layers as legacy  # TF1's tf.layers

from tests.helpers.convert.parity import assert_near
from tests.helpers.convert.weights import BOTH_KERASES, by_path, parameter_names
from torch_tfops import convert

v1 = tf.compat.v1


@pytest.fixture(scope="module")
def frozen():
    """A frozen graph, and by name the gradients of the variables that it had."""
    x = torch.randn(2, 6, 6, 2)
    with tf.Graph().as_default() as graph, v1.Session() as session:
        fed = v1.placeholder(tf.float32, [None, 6, 6, 2], "x")
        y = legacy.conv2d(fed - [0.485, 0.456], 5, 3, name="conv", bias_initializer="random_normal")
        y = legacy.batch_normalization(y, name="norm", moving_mean_initializer="random_normal")
        fourier = np.cos(np.outer(np.arange(80), np.arange(20)) * np.pi / 40).astype("float32")
        y = tf.reshape(tf.tanh(y), [-1, 80]) @ fourier
        y = y @ v1.get_variable("head/W", [20, 4]) + v1.get_variable("head/b", [4])
        y = tf.identity(y * [0.5, 1, 2, 4], "y")
        session.run(v1.global_variables_initializer())
        variables = by_path(v1.trainable_variables())
        gradients = dict(zip(variables, tf.gradients(y, list(variables.values())), strict=True))
        gradients = session.run(gradients, {fed: x.numpy()})
        graph_def = v1.graph_util.convert_variables_to_constants(
            session, graph.as_graph_def(), ["y"]
        )
    return graph_def, x, gradients


@pytest.mark.parametrize("is_stripped", [False, True])
def test_a_frozen_graphs_weights_become_parameters(frozen, is_stripped):
    graph_def, x, gradients = frozen
    if is_stripped:  # of the nodes that once read the variables
        graph_def = v1.graph_util.remove_training_nodes(graph_def, ["y"])
    module = convert.from_graph_def(graph_def, "x", "y")
    module(x).sum().backward()
    assert parameter_names(module) == gradients.keys()
    for name, gradient in gradients.items():
        assert_near(module.get_parameter(name).grad, gradient, 1e-4, name)
    assert {"norm.moving_mean", "norm.moving_variance"} < module.state_dict().keys()


@BOTH_KERASES
def test_a_frozen_function_gets_the_names_of_keras(library):
    layers, ids = library.layers, library.Input([4], dtype="int32")
    x = layers.Conv1D(3, 2, name="conv")(layers.Embedding(9, 2, name="words")(ids))
    x = layers.Dense(2, name="head")(layers.BatchNormalization(name="norm")(x))
    model = library.Model(ids, x, name="net")
    function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([1, 4], "int32"))
    module = convert.from_function(convert_variables_to_constants_v2(function))
    assert parameter_names(module) == {f"net.{x}" for x in by_path(model.trainable_variables)}


def test_unnamed_constants_are_told_apart_by_their_values():
    random = np.random.default_rng(0)
    kernel = random.normal(size=[64, 40]).astype("float16").astype("float32")
    basis = np.cos(np.outer(np.arange(40), np.arange(64)) * 0.0123 + np.arange(64)).astype(
        "float32"
    )
    bands = np.triu(np.tril(random.random([64, 64]), 1)).astype("float32")
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 64], "x") * random.random(64).astype("float32")
        with tf.name_scope("layer"):
            y = x @ kernel + random.normal(size=40).astype("float32")
        tf.identity(tf.tanh(y) @ basis @ bands, "result")
    module = convert.from_graph_def(graph.as_graph_def(), "x", "result")
    assert parameter_names(module) == {"layer.kernel", "layer.bias"}

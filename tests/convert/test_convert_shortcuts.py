"""The check survives a residual shortcut, on which TensorFlow's own kernel crashes."""

import tensorflow as tf

from torch_tfops.convert._checking.shortcuts import safe_filter_gradients


def test_the_gradient_of_a_strided_pointwise_filter():
    images = tf.reshape(tf.range(60.0), [1, 60, 1, 1]) * tf.ones([4, 60, 60, 8])
    filters = tf.Variable(tf.ones([1, 1, 8, 16]))
    with tf.GradientTape() as tape:
        out = tf.nn.conv2d(images, filters, 2, "SAME")
    with safe_filter_gradients():
        found = tape.gradient(out, filters)
    assert {*found.numpy().flat} == {4 * 30 * sum(range(0, 60, 2))}

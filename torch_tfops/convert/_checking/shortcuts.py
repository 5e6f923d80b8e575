"""Keeps TensorFlow's filter gradient of a strided 1 x 1 convolution away from oneDNN.

With AVX-512 and few channels it corrupts the heap, as it does under torch. The same sum comes from
an unstrided convolution of the pixels that the windows read.
"""

from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops

_FILTER_GRADIENT = gen_nn_ops.conv2d_backprop_filter


def safe_filter_gradients() -> Any:
    """A context in which TensorFlow's rule for `Conv2D` takes that route."""
    return mock.patch.object(gen_nn_ops, "conv2d_backprop_filter", _filter_gradient)


def _filter_gradient(
    input: Any, filter_sizes: Any, out_backprop: Any, strides: Any, padding: Any, **options: Any
) -> Any:
    sizes = tf.get_static_value(filter_sizes)
    if sizes is not None and max(sizes[:2]) == 1 and padding not in ("EXPLICIT", b"EXPLICIT"):
        input, strides = input[tuple(slice(None, None, step) for step in strides)], [1] * 4
    return _FILTER_GRADIENT(input, filter_sizes, out_backprop, strides, padding, **options)

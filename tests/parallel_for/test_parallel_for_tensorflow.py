"""The same programs on TensorFlow's parallel for and on ours."""

import types

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import torch_tfops as tfops

tf = pytest.importorskip("tensorflow")

from tensorflow.python.ops.parallel_for import control_flow_ops, gradients  # noqa: E402

from tests.helpers.tensorflow_parity import to_tensorflow, to_torch  # noqa: E402

TENSORFLOW = types.SimpleNamespace(
    vectorized_map=tf.vectorized_map,
    pfor=control_flow_ops.pfor,
    jacobian=gradients.jacobian,
    **{name: getattr(tf.math, name) for name in ("pow", "sigmoid", "unsorted_segment_max")},
    max_pool1d=tf.nn.max_pool1d,
    segment_sum=tf.math.segment_sum,
    rsqrt_grad=lambda y, dy: tf.raw_ops.RsqrtGrad(y=y, dy=dy),
)


def nested_map(ops, x, y):
    def fn(elems):
        row, shared = elems["x"], elems["shared"]
        return ops.rsqrt_grad(row, y[0]), [ops.pow(shared, row[0]), None]

    return ops.vectorized_map(fn, {"x": x, "shared": y[:1]})


def map_without_a_converter(ops, x, y):
    return ops.vectorized_map(lambda row: ops.segment_sum(row, [0, 0, 2]), x)


def chunked_pfor(ops, x, y):
    def loop_fn(i):
        return {"max": ops.unsorted_segment_max(x[i] * y[3 - i], [1, 0, 1], 2), "fixed": y[0]}

    return ops.pfor(loop_fn, 4, parallel_iterations=3)


def reducing_pfor(ops, x, y):
    def loop_fn(i, pfor_config):
        pair = pfor_config.reduce(lambda xs, ys: (xs[0] * ys[1], xs[3]), x[i], y[i])
        centred = x[i] - pfor_config.reduce_mean(x[i])
        return centred, pfor_config.reduce_sum(y[0]), pfor_config.reduce_concat(y[i]), pair

    return ops.pfor(loop_fn, 4)


def jacobians(ops, x, y):
    output = ops.max_pool1d(ops.sigmoid(x), 2, 2, "SAME")
    return ops.jacobian(output, {"x": x}, parallel_iterations=5), ops.jacobian(output, [x, y])


def hessian(ops, x, y):
    return ops.jacobian(ops.jacobian(ops.pow(x[0], y[0]), x), [x, y])


@pytest.mark.parametrize(
    "program",
    [nested_map, map_without_a_converter, chunked_pfor, reducing_pfor, jacobians, hessian],
)
def test_results_match(program):
    args = [(torch.rand(4, 3, 2) + 0.5).requires_grad_() for _ in range(2)]
    theirs = tf.function(lambda *args: program(TENSORFLOW, *args), autograph=False)
    theirs = theirs(*map(to_tensorflow, args))
    expected = tree_map(lambda leaf: None if leaf is None else to_torch(leaf), theirs)
    assert_close(program(tfops, *args), expected)


# The second mixes the batch, and both libraries add those derivatives in.
@pytest.mark.parametrize("function", [lambda x: x[:, 1:] * x[:, :1] ** 2, lambda x: x * x[0]])
def test_batch_jacobian(function):
    x = torch.randn(4, 3, 2, requires_grad=True)
    source = to_tensorflow(x)
    with tf.GradientTape() as tape:
        tape.watch(source)
        target = function(source)
    expected = to_torch(tape.batch_jacobian(target, source))
    assert_close(tfops.batch_jacobian(function(x), x), expected)

"""Converted graphs keep their values and their errors when exported, and in ONNX Runtime."""

import math

import pytest
import tensorflow as tf
import torch
from torch.export import Dim

from tests.helpers.convert.parity import assert_near, converted, traced
from tests.helpers.tensorflow_parity import to_tensorflow
from torch_tfops import convert

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def exported(module, example):
    shapes = [[Dim.AUTO] * x.ndim for x in example]
    return torch.export.export(module, tuple(example), dynamic_shapes=shapes)


@pytest.fixture
def in_onnx():
    """With no lowering first, which users may leave out."""
    runtime = pytest.importorskip("onnxruntime")
    from tests.helpers.export.programs import Onnx

    def build(program, *example):
        model = Onnx(exported(converted(program, example), example))
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 4, 4
        model.session = runtime.InferenceSession(model.model.SerializeToString(), options)
        return model

    return build


def assert_same_results(run, program, *inputs):
    wanted = tf.nest.flatten(program(*map(to_tensorflow, inputs)))
    for place, (x, y) in enumerate(zip(run(*inputs), wanted, strict=True)):
        assert_near(x, y, 1e-6, f"result {place}")


def by_size(x):
    n = tf.shape(x)[0]
    return [
        tf.cond(n > 3, lambda: x * 2, lambda: -x),
        tf.cond(n > 3, lambda: x[1:], lambda: tf.concat([x, x], 0)),
        tf.switch_case(n - 2, [lambda: x, lambda: 2 * x, lambda: 3 * x]),
        tf.where(n > 3, x, 0.0),
        tf.cond(~(n > 1) | tf.equal(n, 5), lambda: x + 1, lambda: x),
    ]


def test_an_exported_branch_on_a_size_takes_either_side():
    example = [torch.ones(4, 2)]
    function = traced(by_size, example)
    run = exported(convert.from_function(function), example).module()
    for rows in 1, 3, 5:
        assert_same_results(run, function, torch.randn(rows, 2))


def test_a_branch_on_a_size_that_changes_a_variable_is_not_exported():
    count = tf.Variable(0.0, trainable=False)
    program = lambda x: x + tf.cond(tf.size(x) > 3, lambda: count.assign_add(1), lambda: 0.0)  # noqa: E731
    with pytest.raises(NotImplementedError, match="branch that changes"):
        exported(converted(program, [torch.ones(4)]), [torch.ones(4)])


def test_exported_loops_over_no_rows():
    def program(x):
        total = tf.foldl(tf.add, x, tf.ones(2))
        mean = total / tf.cast(tf.maximum(tf.shape(x)[0], 1), tf.float32)
        return tf.map_fn(tf.sin, x), mean, tf.scan(tf.add, x, tf.ones(2))

    function = traced(program, [torch.ones(4, 2)], lambda _: tf.TensorSpec([None, 2]))
    run = exported(convert.from_function(function), [torch.ones(4, 2)]).module()
    for rows in 0, 1, 3:
        assert_same_results(run, function, torch.randn(rows, 2))


def test_sizes_in_onnx(in_onnx):
    def program(x):
        n = tf.size(x)
        others = [
            tf.pad(x, [[n % 2, 0]], "SYMMETRIC"),
            tf.split(tf.pad(x, [[0, n % 2]]), 2)[1],
            tf.linalg.band_part(x * x[:, None], n - 4, 0),
            tf.reduce_mean(x[2:]),
        ]
        return tf.signal.frame(x, 2, 2, pad_end=True), *by_size(x), tf.roll(x, -1, 0), *others

    run = in_onnx(program, torch.ones(8))
    for length in 5, 4, 2, 1:
        assert_same_results(run, program, torch.arange(1.0, length + 1))


def test_values_in_onnx(in_onnx):
    def program(x, n, indices):
        return [
            tf.scatter_nd(indices[:, None], tf.ones([tf.size(indices), 8]), [2, 8]),
            *(f(n, -10) for f in (tf.truncatediv, tf.truncatemod, tf.math.floordiv)),
            *(f(n) for f in (tf.reduce_mean, tf.reduce_sum, tf.reduce_max, tf.cumsum)),
            *(f(x, 1) for f in (tf.reduce_max, tf.reduce_min, tf.argmax)),
            tf.tensor_scatter_nd_max(x, [[0], [0]], x[::-1][:2]),
            *(tf.linalg.diag_part(x, k=k) for k in (-1, 0, 2)),
            tf.math.cumulative_logsumexp(x[1:, 1:] * 100, 1, exclusive=True),
            tf.math.cumulative_logsumexp(x[1:, ::-1][:, :2] * 100, 1),
            tf.atan2(x[..., None, None], x),
            *(f(x[:, :0] > 0, 1) for f in (tf.reduce_any, tf.reduce_all)),
        ]

    x = torch.tensor([[1, math.nan, 0], [-math.inf, -0.0, -2], [math.nan, 3, 2]])
    inputs = x, torch.tensor([10**12 + 7, -(10**12) - 7, 2**60 + 1]), torch.arange(400_000) % 2
    assert_same_results(in_onnx(program, *inputs), program, *inputs)


def test_small_constants_in_onnx(in_onnx):
    def program(x):
        wide = tf.cast(x, tf.float64)
        steps = [lambda y: y * 0 + 1e-10, lambda y: 1e-12 + y * 0, lambda y: y * 0 - 1e-9]
        steps += [lambda y: 1 - y * 0.999999, lambda y: 1 - y / 1.000001, lambda y: y * 0.1]
        return [step(y) for step in steps for y in (x, x[0], wide)]

    x = torch.ones(2)
    for found, wanted in zip(in_onnx(program, x)(x), program(to_tensorflow(x)), strict=True):
        assert_near(found, wanted, 0)


def test_errors_in_onnx(in_onnx):
    def checked_row(row):
        tf.debugging.assert_less(row, 100.0)
        return row * 2

    def program(x, index):
        tf.debugging.assert_greater(x, -100.0)
        tf.debugging.assert_less(tf.size(x), 5)
        tf.debugging.check_numerics(1 / x, "x")
        tf.cond(x[0] > 50, lambda: tf.debugging.assert_greater(x[1], 0.0), tf.no_op)
        return tf.gather(x, index), tf.map_fn(checked_row, x)

    x, index = torch.tensor([1.0, -2.0, 3.0]), torch.tensor([0, 2])
    run = in_onnx(program, x, index)
    assert_same_results(run, program, x, index)
    bad = [x.index_fill(0, index[:1], value) for value in (-200, 0, 60)]
    bad += [x.repeat(2), x.index_fill(0, index[1:], 200)]
    for inputs in (x, index - 1), *((y, index) for y in bad):
        with pytest.raises(Exception, match="out of data bounds"):
            run(*inputs)

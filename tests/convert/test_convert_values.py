"""Graphs that once gave another value than TensorFlow's, with no error."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from tests.helpers.convert.parity import (
    assert_near,
    assert_same_function,
    assert_same_model,
    converted,
    fixed_spec,
    traced,
)
from torch_tfops import convert
from torch_tfops.convert._reading import kernels
from torch_tfops.convert._table import TABLE

v1 = tf.compat.v1
NAN, INF = math.nan, math.inf


def assert_same(program, *inputs, **options):
    assert_same_function(converted(program, inputs), program, inputs, **options)


def test_a_squeeze_keeps_the_other_unit_dimensions():
    layers = keras.layers.Conv1D(4, 3), keras.layers.LayerNormalization()
    model = keras.Sequential([keras.Input([8, 2], batch_size=1), *layers])
    assert_same_model(model, [torch.randn(1, 8, 2)])


def test_shape_inference_is_given_every_attribute():
    renamed = {}
    for op in filter(kernels.has_raw_op, TABLE):
        for name, attribute in kernels._raw_op(op)[2].items():
            if name.rstrip("_") != attribute.name:
                renamed[op, attribute.name] = name
    assert renamed == {("Squeeze", "squeeze_dims"): "axis"}


def test_a_size_that_tensorflow_infers_wrongly_is_left_free():
    assert_same(lambda x: tf.raw_ops.Shape(input=tf.linalg.diag(x, k=1)), torch.ones(2, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.int64])
def test_constants_at_the_limits_of_a_dtype(dtype):
    def program(x):
        low, high = (tf.constant(n, x.dtype) for n in (x.dtype.min, x.dtype.max))
        padded = tf.pad(x, [[1, 0]], constant_values=low)
        return tf.where(x > 0, x, low), tf.minimum(x, high), tf.fill([300], high), padded

    assert_same(program, torch.tensor([1, -1], dtype=dtype), tolerance=0, gradients=False)


def test_a_number_over_a_tensor_is_a_true_division():
    program = lambda x: [tf.floor(41.0 / x), tf.floor(tf.cast(tf.size(x), x.dtype) / x)]  # noqa: E731
    assert_same(program, torch.full([41], 41.0), tolerance=0)


def test_argmax_and_argmin_pass_over_nan():
    rows = [[1, NAN, 3, 2], [NAN, 1, 3, 2], [NAN] * 4, [NAN, -INF, -INF, NAN], [NAN, INF, INF, 0]]
    assert_same(lambda x: [tf.argmax(x, 1), tf.argmin(x, 1)], torch.tensor(rows))


def test_scattered_extremes_skip_a_nan_among_the_updates():
    def program(x):
        return [
            f(x, [[0], [1]], x[::-1]) for f in (tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min)
        ]

    assert_same(program, torch.tensor([NAN, 1]), gradients=False)


def test_a_maximum_keeps_a_nan_gradient_from_its_nan():
    assert_same(
        lambda x: tf.sin(tf.maximum(x, 0)) + tf.sin(tf.minimum(x, 1)), torch.tensor([NAN, 0.5])
    )


def test_an_empty_tensor_is_reshaped_with_a_size_left_open():
    assert_same(lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), torch.ones(0, 2, 3), gradients=False)


def test_top_k_refuses_nan():
    """TensorFlow's result is then not even sorted: of [1, NaN, 3, 2] it takes NaN and 3."""
    module = converted(lambda x: tf.math.top_k(x, 2), [torch.ones(4)])
    with pytest.raises(ValueError, match="NaN"):
        module(torch.tensor([1, NAN, 3, 2]))


def test_a_row_that_a_loop_never_reads_leaves_the_gradient_finite():
    def program(x, weight):
        rows = tf.TensorArray(x.dtype, 3).unstack(x)
        step = lambda i, total: (i + 1, total + rows.read(i) @ weight)  # noqa: E731
        return tf.while_loop(lambda i, _: i < 2, step, (0, tf.zeros([1, 2])))[1]

    inputs = [torch.randn(3, 1, 2).index_fill(0, torch.tensor(2), NAN), torch.randn(2, 2)]
    function = traced(program, inputs, fixed_spec)
    assert_same_function(convert.from_function(function), function, inputs)


def reference_reads(x, v):
    update = v1.assign_add(v, 1.0)
    with tf.control_dependencies([update]):
        after, alias = v * x, tf.identity(v)
        in_a_branch = tf.cond(x > 0, lambda: v + 0, lambda: -v)
    with tf.control_dependencies([after, alias, in_a_branch]):
        again = v1.assign(v, update * 2)
    with tf.control_dependencies([again]):
        return [after, in_a_branch, update + 0, v + 0, alias]


def test_a_reference_variable_is_read_when_its_user_runs(tmp_path):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph, v1.Session() as session:
            x = v1.placeholder(tf.float32, [], "x")
            results = reference_reads(x, v1.Variable(1.0, use_resource=False, name="v"))
            session.run(v1.global_variables_initializer())
            prefix = v1.train.Saver().save(session, str(tmp_path / "model"))
            wanted = [session.run(results, {x: 3.0}) for _ in range(2)]
    finally:
        v1.enable_control_flow_v2()
    module = convert.from_graph_def(graph, "x", [y.name for y in results], checkpoint=prefix)
    assert [[y.item() for y in module(3.0)] for _ in range(2)] == wanted
    assert wanted[0] == [6, 2, 4, 4, 4]


def test_check_numerics_as_a_statement():
    def program(x):
        tf.debugging.check_numerics(tf.math.log(x), "in the logarithm")
        return x + 1

    module = converted(program, [torch.ones(1)])
    assert module([1.0]).tolist() == [2]
    with pytest.raises(ValueError, match="in the logarithm"):
        module([-1.0])


def test_a_tf1_shape_check_that_only_orders_ops():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, None, "x")
        with tf.control_dependencies([tf.raw_ops.EnsureShape(input=x, shape=[2])]):
            tf.negative(x, "y")
    module = convert.from_graph_def(graph, "x", "y", check=False)
    assert module([1.0, 2.0]).tolist() == [-1, -2]
    with pytest.raises(ValueError, match=r"expected shape \[2\]"):
        module([1.0])


REJECTED = {
    "squeeze": lambda x, i: tf.squeeze(x, 0),
    "pad": lambda x, i: tf.pad(x, [[i[0], 0], [0, 0]]),
    "slice": lambda x, i: tf.slice(x, [i[0], 0], [1, 1]),
    "partition": lambda x, i: tf.dynamic_partition(x, i, 2),
    "bincount": lambda x, i: tf.raw_ops.Bincount(arr=i, size=2, weights=x[0]),
    "reverse_sequence": lambda x, i: tf.reverse_sequence(x, i, 1),
    "sparse product": lambda x, i: tf.SparseTensor([[0, i[0]]], [1.0], [2, 2]) * x,
}


@pytest.mark.parametrize("name", REJECTED)
def test_what_tensorflow_rejects_is_an_error(name):
    dtype = torch.int64 if "sparse" in name else torch.int32
    x, indices = torch.ones(2, 2), torch.tensor([-1, 1], dtype=dtype)
    function = traced(lambda x, i: tf.nest.flatten(REJECTED[name](x, i), True), [x, indices])
    module = convert.from_function(function, check=False)
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(tf.constant(x), tf.constant(indices))
    with pytest.raises((ValueError, IndexError, RuntimeError)):
        module(x, indices)


def test_a_compiled_graph_keeps_its_assertions():
    def program(x, i):
        tf.debugging.assert_positive(x, 'needs "); abort(); // positive numbers')
        return tf.gather(x, i)

    x, i = torch.ones(100_000), torch.zeros(50_000, dtype=torch.int32)
    module = torch.compile(converted(program, [x, i]), fullgraph=True)
    assert module(x, i).sum() == 50_000
    for inputs in (-x, i), (x, i - 1), (x, i + 100_000):
        with pytest.raises(RuntimeError, match=r"positive numbers|out of"):
            module(*inputs)


def test_a_compiled_graph_refuses_an_integer_that_does_not_fit():
    module = converted(tf.negative, [torch.ones(1).int()])
    module = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert module(torch.tensor([3])).tolist() == [-3]
    with pytest.raises(RuntimeError, match="does not fit"):
        module(torch.tensor([2**32 + 3]))


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_compiled_gradient_uses_the_value_before_an_assignment(backend):
    weight = tf.Variable([1.0, 2.0], name="weight")

    def program(x):
        y = tf.sin(weight * x) * weight
        weight.assign(weight * 3)
        return y

    module = converted(program, [torch.ones(2)])
    module.forward = torch.compile(module.forward, fullgraph=True, backend=backend)
    for _ in range(2):
        assert_same_function(module, program, [torch.randn(2)], {"weight": weight})


def time_distributed(*layers, batch_size=None):
    wrapped = [keras.layers.TimeDistributed(x) for x in layers]
    return keras.Sequential([keras.Input([None, 4, 3], batch_size), *wrapped])


@pytest.mark.parametrize(("training", "batch_size"), [(False, None), (False, 2), (True, None)])
def test_time_distributed_on_a_free_length(training, batch_size):
    layers = keras.layers.Conv1D(2, 2), keras.layers.BatchNormalization(), keras.layers.Flatten()
    model = time_distributed(*layers, batch_size=batch_size)
    module = convert.from_keras(model, training=training)
    assert not any("call" in vars(layer) for layer in model.layers)
    for length in 5, 1:
        assert_same_model(model, [torch.randn(2, length, 4, 3)], training, module=module)


def test_a_time_distributed_that_keras_traced_wrongly_raises():
    model = time_distributed(keras.layers.Dense(2))
    function = tf.function(model).get_concrete_function(tf.TensorSpec([None, None, 4, 3]))
    module, x = convert.from_function(function, check=False), np.ones([2, 5, 4, 3], "float32")
    assert_near(module(x[:, :2]), model(x[:, :2]))
    if function(x).shape[1] == 5:  # a Keras without the fault
        assert_near(module(x), model(x))
        return
    with pytest.raises(ValueError, match="batch size as its number of steps"):
        module(x)

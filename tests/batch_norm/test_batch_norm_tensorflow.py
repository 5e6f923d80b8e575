"""Returned statistics, edge cases, the removed raw ops and the layer, against real TensorFlow."""

import functools
import math

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("tensorflow")

import tensorflow as tf

import torch_tfops as tfops
from tests.helpers.batch_norm.reference import leaves, parameters
from tests.helpers.tensorflow_parity import assert_matches_tensorflow, to_tensorflow, to_torch


@pytest.mark.parametrize(
    "options",
    [{}, {"exponential_avg_factor": 0.3}, {"is_training": False}, {"epsilon": 0.0}],
    ids=str,
)
@pytest.mark.parametrize(
    "shape", [(3, 4, 5, 6), (2, 3, 2, 2, 4), (1, 1, 1, 3), (0, 2, 2, 3)], ids=str
)
def test_fused_batch_norm(shape, options):
    options = {**options, "data_format": "NHWC" if len(shape) == 4 else "NDHWC"}
    ours = functools.partial(tfops.fused_batch_norm, **options)
    theirs = functools.partial(tf.compat.v1.nn.fused_batch_norm, **options)
    args = torch.randn(shape), *parameters(shape[-1])
    assert_matches_tensorflow(ours, theirs, args)


@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (2, 3, 2, 2, 4)], ids=str)
def test_channels_first_in_half_precision(shape):
    first, last = ("NCHW", "NHWC") if len(shape) == 4 else ("NCDHW", "NDHWC")
    x, scale, offset = torch.randn(shape).half(), *parameters(shape[1])[:2]
    y, *statistics = tfops.fused_batch_norm(x, scale, offset, data_format=first)
    args = map(to_tensorflow, (x.movedim(1, -1), scale, offset))
    expected = tuple(map(to_torch, tf.compat.v1.nn.fused_batch_norm(*args, data_format=last)))
    assert_close((y.movedim(1, -1), *statistics), expected)


def test_a_factor_of_one_ignores_the_old_statistics():
    x, nan = torch.tensor([1.0, 5.0]).reshape(2, 1, 1, 1), torch.tensor([math.nan])
    for old in nan, torch.ones(0):
        args = x, torch.ones(1), torch.zeros(1), old, old
        assert_matches_tensorflow(
            tfops.fused_batch_norm, tf.compat.v1.nn.fused_batch_norm, args, gradients=False
        )


def run_removed_op(name, tensors, variance_epsilon, scale_after_normalization):
    """TensorFlow still runs these in a graph that claims to be from before their removal."""
    with tf.Graph().as_default() as graph:
        for key, tensor in tensors.items():
            tf.constant(tensor.numpy(), name=key)
    definition = graph.as_graph_def()
    definition.versions.producer = 8
    node = definition.node.add(name="op", op=name, input=list(tensors))
    node.attr["T"].type = tf.float64.as_datatype_enum
    node.attr["variance_epsilon"].f = variance_epsilon
    node.attr["scale_after_normalization"].b = scale_after_normalization
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.import_graph_def(definition, name="")
        return list(map(torch.from_numpy, session.run(graph.get_operation_by_name("op").outputs)))


@pytest.mark.parametrize("scales", [False, True])
def test_the_removed_raw_ops(scales):
    t, backprop = torch.randn(2, 3, 4, 2, 5, dtype=torch.float64)
    gamma, beta, m, v = parameters(5, torch.float64)
    options = {"variance_epsilon": 0.125, "scale_after_normalization": scales}
    forward = {"t": t, "m": m, "v": v, "beta": beta, "gamma": gamma}
    assert_close(
        [tfops.batch_norm_with_global_normalization(*forward.values(), **options)],
        run_removed_op("BatchNormWithGlobalNormalization", forward, **options),
    )
    backward = {"t": t, "m": m, "v": v, "gamma": gamma, "backprop": backprop}
    assert_close(
        tfops.batch_norm_with_global_normalization_grad(**backward, **options),
        run_removed_op("BatchNormWithGlobalNormalizationGrad", backward, **options),
    )


@pytest.mark.parametrize("axes", [[0], [0, -1], None], ids=str)
@pytest.mark.parametrize(
    "x",
    [torch.ones(0, 2), torch.tensor([[-9, 1], [4, 2], [-3, 8], [-3, 0]], dtype=torch.int32)],
    ids=["empty", "integers"],
)
def test_moments(x, axes):
    expected = tuple(map(to_torch, tf.nn.moments(to_tensorflow(x), axes)))
    assert_close(tfops.moments(x, axes), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, None),
        ({"axis": 1, "momentum": 0.7, "epsilon": 0.1, "center": False}, None),
        ({"scale": False}, 0.6),
        ({"axis": 1}, 0.9),
        ({"epsilon": 1.0}, 0),
    ],
    ids=str,
)
def test_the_layer_trains_as_keras_does(options, kept):
    shape = (6, 4, 3)
    theirs, ours = (module.BatchNormalization(**options) for module in (tf.keras.layers, tfops.nn))
    theirs.build(shape)
    theirs.set_weights([torch.rand(*weight.shape).numpy() + 0.5 for weight in theirs.weights])
    ours.set_weights(theirs.get_weights())
    for training in True, True, True, False:
        x, upstream = leaves(torch.randn(shape) * 2 + 1)[0], torch.randn(shape)
        mask = None if kept is None else torch.rand(shape[:-1]) < kept
        source = to_tensorflow(x)
        with tf.GradientTape() as tape:
            tape.watch(source)
            expected = theirs(source, training=training, mask=to_tensorflow(mask))
        slopes = tape.gradient(expected, [source, *theirs.trainable_weights], upstream.numpy())
        y = ours.train(training)(x, mask=mask)
        grads = torch.autograd.grad(y, [x, *ours.parameters()], upstream)
        assert_close((y, *grads), tuple(map(to_torch, [expected, *slopes])))

        for weight, slope in zip(theirs.trainable_weights, slopes[1:], strict=True):
            weight.assign_sub(0.01 * slope)
        for weight, slope in zip(ours.parameters(), grads[1:], strict=True):
            weight.detach().sub_(0.01 * slope)
        assert_close(ours.get_weights(), theirs.get_weights())

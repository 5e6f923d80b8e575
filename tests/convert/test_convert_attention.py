"""Attention runs on torch's fused kernel, in the spellings of both Keras versions and of BERT."""

from functools import partial

import keras
import pytest
import tensorflow as tf
import tf_keras
import torch

from tests.helpers.convert.parity import (
    assert_near,
    assert_same_function,
    assert_same_model,
    converted,
    ops_run_by,
    with_realistic_statistics,
)
from torch_tfops import convert


def is_fused(module, *inputs):
    return "aten::scaled_dot_product_attention" in ops_run_by(module, *inputs)


def multi_head(library, has_mask, dropout=0.0, **options):
    inputs = [library.Input([None, 6]), library.Input([None, 5])]
    inputs += [library.Input([None, None], dtype="bool")] * has_mask
    layer = library.layers.MultiHeadAttention(2, 4, dropout=dropout)
    out = layer(*inputs[:2], attention_mask=inputs[2] if has_mask else None, **options)
    model = with_realistic_statistics(library.Model(inputs, out))
    mask = (torch.rand(3, 4, 7) < 0.6).index_fill(2, torch.tensor(0), True)
    tensors = [torch.randn(3, 4, 6), torch.randn(3, 7, 5), *[mask] * has_mask]
    return model, convert.from_keras(model, check=False), tensors


@pytest.mark.parametrize(
    ("library", "has_mask", "options"),
    [
        (keras, False, {}),
        (keras, False, {"use_causal_mask": True}),
        (keras, True, {}),
        (keras, True, {"dropout": 0.1}),
        (tf_keras, False, {}),
        (tf_keras, True, {"use_causal_mask": True}),
    ],
)
def test_values_and_gradients(library, has_mask, options):
    model, module, inputs = multi_head(library, has_mask, **options)
    assert is_fused(module, *inputs)
    assert_same_model(model, inputs, module=module)
    if has_mask:
        inputs[2][0, 1] = False  # a query that keeps no key
        assert_same_model(model, inputs, module=module)


def test_weights_that_are_returned_are_computed():
    model, module, inputs = multi_head(keras, False, return_attention_scores=True)
    assert not is_fused(module, *inputs)
    assert_same_model(model, inputs, module=module)


def test_transforms_and_second_derivatives():
    model, module, (x, memory, mask) = multi_head(keras, True)
    theirs = tf.constant(memory.numpy())
    with tf.GradientTape() as outer:
        outer.watch(theirs)
        with tf.GradientTape() as inner:
            inner.watch(theirs)
            out = model([tf.constant(x.numpy()), theirs, tf.constant(mask.numpy())])
        slope = inner.gradient(out, theirs)
        penalty = tf.reduce_sum(slope**2)

    def attend(memory):
        return module(x, memory, mask)

    leaf = memory.clone().requires_grad_()
    (found,) = torch.autograd.grad(attend(leaf).sum(), leaf, create_graph=True)
    assert_near(torch.autograd.grad(found.square().sum(), leaf)[0], outer.gradient(penalty, theirs))
    assert_near(torch.vmap(attend)(memory[None])[0], out)
    tangent = torch.func.jvp(attend, (memory,), (torch.ones_like(memory),))[1]
    assert_near(tangent.sum(), tf.reduce_sum(slope))
    assert_near(torch.compile(attend, backend="aot_eager", fullgraph=True)(memory), out)
    assert module(x[:0], memory[:0], mask[:0]).shape == (0, 4, 6)


def by_matmul(query, key, value, bias):
    return tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 3.0 + bias + 1e-9) @ value


def by_einsum(query, key, value, bias):
    weights = tf.nn.softmax(bias + tf.einsum("hsbf,fthb->bhts", key, query))
    return tf.einsum("sfbh,bhts->fbth", value, weights)


@pytest.mark.parametrize(
    ("function", "shapes", "fuses"),
    [
        (by_matmul, [(2, 3, 4), (2, 5, 4), (2, 5, 6), (2, 1, 5)], True),
        (by_matmul, [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4), (3, 5)], True),
        (by_matmul, [(2, 2, 3, 4), (2, 1, 5, 4), (2, 1, 5, 4), (3, 5)], False),
        (by_matmul, [(1, 3, 4), (1, 5, 4), (1, 5, 4), (2, 3, 5)], False),
        (by_einsum, [(4, 3, 2, 6), (2, 5, 6, 4), (5, 7, 6, 2), (1, 2, 3, 5)], True),
    ],
)
def test_other_spellings(function, shapes, fuses):
    inputs = [torch.randn(shape) for shape in shapes]
    module = converted(function, inputs)
    assert is_fused(module, *inputs) == fuses
    assert_same_function(module, function, inputs)


@pytest.mark.parametrize("low", [-1e4, -1e9, -torch.inf])
def test_a_query_whose_scores_all_drown_in_the_bias(low):
    inputs = [*torch.randint(-1, 2, (3, 2, 2, 5, 4)) * 3.0, torch.zeros(5, 5)]
    inputs[3][1] = low
    assert_same_function(converted(by_matmul, inputs), by_matmul, inputs)


def test_a_masked_key_may_hold_nan():
    def attend(query, key, value, mask):
        return tf.nn.softmax(tf.where(mask, tf.matmul(query, key, adjoint_b=True), -1e9)) @ value

    inputs = [*torch.randn(3, 2, 5, 4), torch.arange(5).expand(2, 1, 5) < 4]
    inputs[1][:, 4] = torch.nan
    assert_same_function(converted(attend, inputs), attend, inputs, gradients=False)


def test_a_nan_in_a_query_shows():
    inputs = [*torch.randn(3, 2, 2, 5, 4), torch.zeros(5, 5)]
    inputs[0][0, 0, 0, 0] = torch.nan
    assert_same_function(converted(by_matmul, inputs), by_matmul, inputs, gradients=False)


def test_large_scores_keep_their_gradient():
    def attend(x):
        return tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x

    # With AVX2, TensorFlow's largest weight is just under 1, which spoils its own gradient.
    x, grad = (torch.rand(2, 20, 64) * 255).requires_grad_(), torch.randn(2, 20, 64)
    exact = (x.double() @ x.double().mT).softmax(-1) @ x.double()
    found = converted(attend, [x.detach()])(x)
    assert_near(found, exact.float())
    assert_near(*(torch.autograd.grad(out, x, grad.to(out.dtype))[0] for out in (found, exact)))


@pytest.mark.parametrize(
    "context", [torch.autograd.graph.save_on_cpu, partial(torch.autocast, "cpu")]
)
def test_a_graph_of_the_gradient_in_a_context(context):
    x, bias = torch.randn(2, 5, 4, requires_grad=True), torch.randn(5, 5)
    module = converted(by_matmul, [x, x, x, bias])
    with tf.GradientTape() as tape:
        tape.watch(theirs := tf.constant(x.detach().numpy()))
        out = by_matmul(theirs, theirs, theirs, bias.numpy())
    with context():
        (found,) = torch.autograd.grad(module(x, x, x, bias).sum(), x, create_graph=True)
        is_half = torch.is_autocast_enabled("cpu")
    assert_near(found, tape.gradient(out, theirs), 2e-2 if is_half else 1e-5)

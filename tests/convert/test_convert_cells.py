"""Standard recurrent layers run on torch's kernels, and filters lie in torch's order."""

import pickle

import keras
import pytest
import tensorflow as tf
import torch
from keras import layers
from torch.testing import assert_close

from tests.helpers.convert.parity import assert_near, assert_same_model, with_realistic_statistics
from torch_tfops import convert


def converted(layer, *shape):
    inputs = keras.Input([None, 3])
    model, x = keras.Model(inputs, layer(inputs)), torch.randn(*shape or (2, 5), 3)
    with_realistic_statistics(model, x)
    return model, convert.from_keras(model, check=False), x


def kernels_of(module, x):
    with torch.profiler.profile() as profile:
        module(x)
    return [event.name for event in profile.events() if event.name in ("aten::lstm", "aten::gru")]


LAYERS = {
    "lstm": (lambda: layers.LSTM(4, return_sequences=True, return_state=True), ["aten::lstm"]),
    "both ways": (lambda: layers.Bidirectional(layers.LSTM(4)), ["aten::lstm"] * 2),
    "gru": (lambda: layers.GRU(4, return_sequences=True, go_backwards=True), ["aten::gru"]),
    "reset first": (lambda: layers.GRU(4, reset_after=False), []),
    "other gates": (lambda: layers.LSTM(4, recurrent_activation="tanh"), []),
    "other cell": (lambda: layers.GRU(4, activation="sigmoid"), []),
}


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name):
    make, kernels = LAYERS[name]
    model, module, x = converted(make())
    assert kernels_of(module, x) == kernels
    assert_same_model(model, [x], module=module)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_transforms_and_second_derivatives(kind):
    model, module, x = converted(kind(4, return_sequences=True))
    theirs = tf.constant(x.numpy())
    with tf.GradientTape() as outer:
        outer.watch(theirs)
        with tf.GradientTape() as inner:
            inner.watch(theirs)
            out = model(theirs)
        slope = inner.gradient(out, theirs)
        penalty = tf.reduce_sum(slope**2)
    leaf = x.clone().requires_grad_()
    (found,) = torch.autograd.grad(module(leaf).sum(), leaf, create_graph=True)
    assert_near(torch.autograd.grad(found.square().sum(), leaf)[0], outer.gradient(penalty, theirs))
    assert_near(torch.vmap(module)(x[:, None])[:, 0], out)
    assert_near(torch.func.jvp(module, (x,), (torch.ones_like(x),))[1].sum(), tf.reduce_sum(slope))
    assert_near(torch.compile(module, backend="aot_eager", fullgraph=True)(x), out)
    assert module(x[:0]).shape == (0, 5, 4)
    x[0, 3, 0] = torch.nan
    assert_near(module(x), model(x.numpy()))


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_result_may_change_in_place(kind):
    model, module, x = converted(kind(4, return_sequences=True))
    theirs = tf.constant(x.numpy())
    with tf.GradientTape() as tape:
        tape.watch(theirs)
        out = 2 * model(theirs)
    module(x.requires_grad_()).mul_(2).sum().backward()
    assert_near(x.grad, tape.gradient(out, theirs))


def test_a_cell_with_its_gates_in_another_order_keeps_its_loop():
    class Cell(layers.LSTMCell):
        def _compute_carry_and_output_fused(self, z, c):
            i, g, f, o = z
            return super()._compute_carry_and_output_fused((i, f, g, o), c)

    model, module, x = converted(layers.RNN(Cell(4)))
    assert kernels_of(module, x) == []
    assert_same_model(model, [x], module=module)


def test_a_convolution_copies_no_filters():
    model = keras.Sequential([keras.Input([8, 8, 3]), layers.Conv2D(5, 3, name="conv")])
    module = pickle.loads(pickle.dumps(convert.from_keras(model, check=False)))
    kernel = next(module.parameters())
    assert_close(kernel, torch.tensor(model.get_weights()[0]))
    assert kernel.movedim(-1, 0).is_contiguous()
    assert_same_model(model, [torch.randn(2, 8, 8, 3)], module=module)

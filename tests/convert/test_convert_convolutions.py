"""A converted convolution, and the layers after it, take few passes and copy no filters."""

import pickle

import keras
import pytest
import tensorflow as tf
import tf_keras
import torch
from keras import layers
from torch.testing import assert_close

from tests.helpers.convert.parity import (
    assert_near,
    assert_same_function,
    assert_same_model,
    converted,
    ops_run_by,
    with_realistic_statistics,
)
from torch_tfops import convert


def model_of(library, shape, *stack):
    model, x = library.Sequential([library.Input(shape), *stack]), torch.randn(2, *shape)
    with_realistic_statistics(model, x)
    return model, convert.from_keras(model, check=False), x


def test_no_filters_are_copied():
    model, module, x = model_of(keras, [8, 8, 3], layers.Conv2D(5, 3))
    module = pickle.loads(pickle.dumps(module))
    kernel = next(module.parameters())
    assert_close(kernel, torch.tensor(model.get_weights()[0]))
    assert kernel.movedim(-1, 0).is_contiguous()
    assert_same_model(model, [x], module=module)


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize(
    ("name", "rank"), [("Conv1D", 1), ("Conv2D", 2), ("Conv3D", 3), ("Conv2DTranspose", 2)]
)
def test_the_convolution_adds_the_bias(library, name, rank):
    layer = getattr(library.layers, name)(4, 3, 2, "same", activation="relu")
    model, module, x = model_of(library, [6] * rank + [3], layer)
    assert "aten::add" not in ops_run_by(module, x) and "return relu_(" in module.source
    assert_same_model(model, [x], module=module)
    with torch.no_grad():
        assert_near(module(x), model(x.numpy()))


def test_a_hook_sees_each_layers_own_result():
    stack = layers.Conv2D(4, 3, name="conv"), layers.ReLU()
    model, module, x = model_of(keras, [6, 6, 3], *stack)
    seen = []
    [conv] = [layer for name, layer in module.named_modules() if name.endswith("conv")]
    conv.register_forward_hook(lambda _, inputs, out: seen.append(out))
    with torch.no_grad():
        module(x)
    assert_near(seen[0], model.layers[0](x.numpy()))


def test_a_result_with_another_use_is_kept():
    def function(x, filters, bias):
        plain = tf.nn.conv2d(x, filters, 1, "SAME")
        biased = tf.nn.conv2d(-x, filters, 1, "SAME") + bias
        return plain, plain + bias, biased, tf.nn.relu(biased)

    inputs = [torch.randn(2, 4, 4, 3), torch.randn(3, 3, 3, 4), torch.randn(4)]
    module = converted(function, inputs, lambda x: tf.TensorSpec(x.shape))
    with torch.no_grad():
        assert_same_function(module, function, inputs, gradients=False)


@pytest.mark.parametrize("options", [{"axis": 3}, {"axis": 3, "scale": False}, {"center": False}])
def test_batch_norm_is_our_layer(options):
    model, module, x = model_of(keras, [4, 4, 3], layers.BatchNormalization(**options))
    assert "tfops.nn.BatchNormalization(" in module.source
    with torch.no_grad():
        assert_near(module(x), model(x.numpy()))
    assert_same_model(model, [x], True, module=module.train())


def test_hard_swish_is_one_op_with_the_same_slopes_at_its_corners():
    inputs = [torch.tensor([-4.0, -3, -1, 0, 2, 3, 4])]
    module = converted(keras.activations.hard_swish, inputs)
    assert "functional.hardswish" in module.source
    assert_same_function(module, keras.activations.hard_swish, inputs)

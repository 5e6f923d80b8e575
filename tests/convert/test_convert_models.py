"""Whole models give TensorFlow's results, gradients and statistics."""

import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tests.helpers.convert import models
from tests.helpers.convert.parity import (
    assert_near,
    assert_same_function,
    assert_same_model,
    with_realistic_statistics,
)
from torch_tfops import convert

SMALL = models.residual, models.u_net, models.lstm, models.transformer
APPLICATIONS = {
    "ResNet50": 64,
    "MobileNetV3Small": 64,
    "EfficientNetB0": 64,
    "Xception": 71,
    "DenseNet121": 64,
    "ConvNeXtTiny": 32,
}


@pytest.mark.parametrize("make", SMALL)
def test_small_models_at_two_sizes(make):
    model, (first, second) = models.build(make, keras)
    module = assert_same_model(model, first)
    assert_near(module(*second), model(second[0].numpy()), 1e-4)


def test_training_moves_the_statistics():
    model, batches = models.build(models.residual, keras)
    module = convert.from_keras(model, training=True)
    for batch in batches:
        assert_same_model(model, batch, training=True, module=module)
    assert module.source.count("tfops.nn.BatchNormalization(") == 3


def test_layers_run_as_single_kernels():
    source = convert.from_keras(models.build(models.residual, keras)[0]).source
    assert source.count("tfops.nn.BatchNormalization(") == 3
    assert "rsqrt" not in source
    source = convert.from_keras(models.build(models.transformer, keras)[0]).source
    assert source.count("functional.layer_norm") == 2
    layers = source.partition("\ndef ")[0]
    assert "functional.gelu" in layers and "functional.linear" in layers and " @ " not in layers
    assert ".item()" not in source and ".tolist()" not in source
    source = convert.from_keras(models.build(models.lstm, keras)[0]).source
    assert "TensorArray" not in source and "while_loop" not in source


def test_a_sparse_recommender():
    model = models.Recommender()
    specs = ([None, 2], "int64"), ([None], "int64"), ([None], "float32"), ([None, 4], "float32")
    function = tf.function(model, [tf.TensorSpec(*spec) for spec in specs]).get_concrete_function()
    module = convert.from_function(function)
    for rows in 4, 7:
        variables = {"table": model.table, "head": model.head}
        assert_same_function(module, model, models.bags(rows), variables)


def test_dropout_draws_from_torch():
    model = keras.Sequential([keras.Input([4000]), keras.layers.Dropout(0.25, seed=1)])
    module, x = convert.from_keras(model, training=True), torch.ones(1, 4000)
    draws = []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        draws.append(module(x))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert draws[0].unique().tolist() == pytest.approx([0, 4 / 3])
    assert draws[0].mean().item() == pytest.approx(1, abs=0.05)
    assert not module.state_dict()


def test_both_modes_have_the_same_state():
    layers = keras.layers.GaussianNoise(0.1), keras.layers.BatchNormalization()
    model, x = keras.Sequential([keras.Input([3]), *layers]), torch.randn(2, 3)
    module = convert.from_keras(model)
    with_realistic_statistics(model, x)
    module.load_state_dict(convert.from_keras(model, training=True).state_dict())
    assert_near(module(x), model(x.numpy()))


def test_a_model_that_augments_its_images():
    layers = keras.layers.RandomRotation([0.25, 0.25]), keras.layers.RandomHue(0.0)
    model, x = keras.Sequential([keras.Input([5, 5, 3]), *layers]), torch.rand(2, 5, 5, 3) * 255
    module = convert.from_keras(model, training=True)
    assert_near(module(x), model(x.numpy(), training=True), 1e-4)
    with pytest.raises(NotImplementedError, match="inverse warp"):
        module(x.requires_grad_()).sum().backward()


def test_frozen_layers_become_buffers():
    layers = [keras.layers.Dense(2, name=name) for name in ("frozen", "free")]
    model = keras.Sequential([keras.Input([3]), *layers], name="net")
    layers[0].trainable = False
    module = convert.from_keras(model)
    assert [name for name, _ in module.named_parameters()] == ["net.free.kernel", "net.free.bias"]
    assert "net.frozen.kernel" in module.state_dict()


def test_a_stateful_layer_keeps_its_state():
    layer = keras.layers.SimpleRNN(3, stateful=True)
    model = keras.Sequential([keras.Input([4, 2], batch_size=2), layer])
    module = convert.from_keras(model)
    for x in torch.randn(2, 2, 4, 2):
        assert_near(module(x), model(x.numpy()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("make", SMALL)
@pytest.mark.parametrize("training", [False, True])
def test_keras_2(make, training, tmp_path):
    model, (first, second) = models.build(make, pytest.importorskip("tf_keras"))
    assert_same_model(model, first, training)
    if not training:
        model.save(tmp_path)
        module = convert.from_saved_model(tmp_path)
        assert_near(*module(*second).values(), model(second[0].numpy()), 1e-4)
        assert len(list(module.parameters())) == len(model.trainable_variables)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", APPLICATIONS)
def test_applications(name):
    keras.utils.set_random_seed(0)
    size = APPLICATIONS[name]
    options = {"weights": None, "classes": 10, "classifier_activation": None}
    model = getattr(keras.applications, name)(input_shape=(size, size, 3), **options)
    x = torch.rand(8, size, size, 3) * 255
    # Deep in a net, rounding puts some input of a relu on the other side of 0.
    assert_same_model(with_realistic_statistics(model, x), [x[:2]], tolerance=2e-3)


@pytest.mark.exhaustive
def test_a_trained_model_whose_objects_cannot_be_revived(tmp_path):
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "basic-pitch==0.4.0"]
    subprocess.run([*command, "--dest", tmp_path], check=True)
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(tmp_path)
    path = tmp_path / "basic_pitch/saved_models/icassp_2022/nmp"
    # The model takes the logarithm of each bin's power. In this pink noise, none is near 0.
    spectrum = np.fft.rfft(np.random.default_rng(1).normal(size=43844))
    audio = np.fft.irfft(spectrum * 5 / np.sqrt(np.fft.rfftfreq(43844, 1 / 22050) + 20))
    audio = torch.tensor(audio, dtype=torch.float32).view(1, -1, 1)
    module = convert.from_saved_model(path)
    # TensorFlow differentiates it only if it is revived, which works without the optimiser's slots.
    saved = SavedModel.FromString((path / "saved_model.pb").read_bytes())
    for node in saved.meta_graphs[0].object_graph_def.nodes:
        node.ClearField("slot_variables")
    (path / "saved_model.pb").write_bytes(saved.SerializeToString())
    revived = tf.saved_model.load(path)
    function = revived.signatures["serving_default"]
    variables = {
        x.name.removesuffix(":0").replace("/", ".").replace("-", "_"): x
        for x in function.trainable_variables
    }
    for name, wanted in function(input_2=tf.constant(audio.numpy())).items():
        assert_near(module(audio)[name], wanted, 2e-3, name)

    # Under random weights on the results, one ReLU that rounding flips would show in a gradient.
    def their_loss(x):
        return sum(tf.reduce_mean(y**2) for y in function(input_2=x).values())

    module.register_forward_hook(lambda _, x, ys: sum(y.square().mean() for y in ys.values()))
    assert_same_function(module, their_loss, [audio], variables, 2e-3)

"""The written source is one that a person would keep, and its layers are torch's modules."""

import ast
import copy
import re
import subprocess
import sys

import keras
import pytest
import tensorflow as tf
import torch
from torch.testing import assert_close

from tests.helpers.convert import models
from tests.helpers.convert.parity import assert_near, assert_same_model
from torch_tfops import convert, nn
from torch_tfops.convert._writing.wrapping import WIDTH, wrapped

layers = keras.layers


@pytest.fixture(scope="module")
def classifier():
    image = keras.Input([8, 8, 3], name="image")
    x = layers.Dropout(0.1, name="noise")(image)
    x = layers.Conv2D(4, 3, padding="same", activation="relu", name="conv1")(x)
    x = layers.BatchNormalization(name="norm")(x)
    y = layers.Conv2D(4, 1, activation="relu", name="conv2")(layers.Dropout(0.2, name="drop")(x))
    x = layers.MaxPooling2D(name="pool")(layers.Add(name="join")([x, y]))
    model = keras.Model(image, layers.Dense(2, name="head")(layers.Flatten(name="flat")(x)))
    return model, convert.from_keras(model), torch.randn(2, 8, 8, 3)


def test_forward_has_a_line_for_each_layer(classifier):
    model, module, _ = classifier
    names = [layer.name for layer in model.layers[1:]]
    forward = module.source.partition("def forward")[2].partition("def ")[0]
    assert re.findall(r"^ +x\d* = self\.(\w+)\([\w, ]+\)$", forward, re.MULTILINE) == names
    assert "self.training" not in forward
    assert [name for name, _ in module.named_children()] == names


def test_layers_are_real_objects(classifier):
    _, module, _ = classifier
    assert type(module.conv1) is type(module.conv2)
    assert (module.conv1.padding, module.conv2.padding) == ("SAME", "VALID")
    assert isinstance(module.pool, nn.MaxPool2d) and isinstance(module.norm, nn.BatchNormalization)
    assert isinstance(module.drop, torch.nn.Dropout) and module.drop.p == 0.2


def test_a_layer_can_be_hooked_called_and_replaced(classifier):
    model, module, x = classifier
    module, seen = copy.deepcopy(module), []
    module.join.register_forward_hook(lambda layer, inputs, result: seen.append(result))
    module.head = torch.nn.Linear(64, 7)
    assert module(x).shape == (2, 7)
    assert_near(seen[0], keras.Model(model.input, model.get_layer("join").output)(x.numpy()))
    assert_near(module.conv1(x), model.get_layer("conv1")(x.numpy()))


def test_a_layer_pickles_without_its_model(classifier, tmp_path):
    _, module, x = classifier
    torch.save((module.conv1, x, module.conv1(x)), tmp_path / "layer.pt")
    script = (
        "import torch; f, x, y = torch.load('layer.pt', weights_only=False); assert f(x).equal(y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_copy_keeps_its_mode(classifier):
    module = copy.deepcopy(classifier[1]).train()
    assert all(layer.training for layer in copy.deepcopy(module).modules())


@pytest.mark.parametrize("make", [models.residual, models.lstm, models.transformer])
def test_lines_are_of_ordinary_length(make):
    source = convert.from_keras(make(keras)[0], check=False).source
    assert max(map(len, source.splitlines())) <= WIDTH
    assert "torch.nn.Module()" not in source


def test_shared_layers_and_tied_weights():
    class Tied(keras.layers.Layer):
        def __init__(self, source):
            super().__init__(name="tied")
            self.source = source

        def call(self, x):
            return x @ tf.transpose(self.source.kernel)

    x, shared = keras.Input([3]), layers.Dense(3, "tanh", name="shared")
    model = keras.Model(x, Tied(shared)(shared(layers.Dense(3, name="between")(shared(x)))))
    module = assert_same_model(model, [torch.randn(2, 3)])
    assert module.source.count("= self.shared(") == 2


def test_a_shared_model_is_one_layer_that_is_called_twice():
    parts = layers.Dense(4), layers.BatchNormalization(name="norm"), layers.Dropout(0.2)
    tower = keras.Sequential([keras.Input([4]), *parts], name="tower")
    inputs = [keras.Input([4]), keras.Input([4])]
    module = convert.from_keras(keras.Model(inputs, tower(inputs[0]) - tower(inputs[1])))
    assert module.source.count("= self.tower(") == 2 and len(list(module.tower.children())) == 3
    assert isinstance(module.tower.norm, nn.BatchNormalization)


def test_layers_that_differ_in_sizes_share_a_class():
    x = keras.Input([12])
    y = layers.Reshape([2, 6], name="second")(layers.Reshape([3, 4], name="first")(x))
    module = assert_same_model(keras.Model(x, layers.Dense(2)(y)), [torch.randn(2, 12)])
    assert type(module.first) is type(module.second) and module.second.shape == [2, 6]


def test_a_state_dict_keeps_the_names_of_release_2():
    """Among them are those of constants, even one that a batch norm no longer reads."""
    keras_2 = pytest.importorskip("tf_keras")
    x = keras_2.Input([2, 2, 20])
    y = keras_2.layers.BatchNormalization(scale=False, name="norm")(x)
    y = keras_2.layers.Lambda(lambda x: x * tf.range(20.0), name="ramp")(y)
    y = keras_2.layers.Dense(2, name="block/dense")(keras_2.layers.Dropout(0.5)(y))
    module = convert.from_keras(keras_2.Model(x, y, name="net"), check=False)
    assert set(module.state_dict()) == {
        "norm.moving_variance",
        "block.dense.bias",
        "norm.beta",
        "constants.net_norm_Const",
        "block.dense.kernel",
        "norm.moving_mean",
        "constants.net_ramp_range",
    }


def test_scopes_nest_as_they_did_in_tf1(tmp_path):
    v1, prefix = tf.compat.v1, str(tmp_path / "model")
    with tf.Graph().as_default(), v1.Session() as session:
        y = x = v1.placeholder(tf.float32, [None, 2], "x")
        # These names are also those of a module's methods, and of what the source imports.
        for block, layer in ("block1", "forward"), ("block1", "torch"), ("keys", "self"):
            with v1.variable_scope(f"{block}/{layer}"):
                y = tf.tanh(y @ v1.get_variable("torch", [2, 2]) + v1.get_variable("self", [2]))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, prefix)
        wanted = session.run(y, {x: [[1, 2]]})
    module = convert.from_graph_def(f"{prefix}.meta", "x", y.name, checkpoint=prefix)
    assert_near(module([[1.0, 2.0]]), wanted)
    inputs = torch.tensor([[1.0, 2.0]])
    assert_close(module.keys(module.block1(inputs)), module(inputs))
    assert next(iter(module.state_dict())) == "block1.forward_.torch"


@pytest.mark.parametrize(
    "line",
    [
        f"x = f({'argument, ' * 30}last)",
        f"x = f({list(range(200))}, dtype=g({'argument, ' * 12}))",
        f"x = f({'argument, ' * 12}y).g({'other, ' * 20}z)[{'a:b, ' * 25}c]",
        f"x = y[{'long_name + ' * 12}1]",
        f"x = ({'long_name + ' * 12}1,)",
        f"""x = f("a, (b", '[c\\', "', {"argument, " * 12}"#")  # d, (e""",
        f"return {{{''.join(f'{key!r}: (x,), ' for key in 'abcdefghijklmnop')}}}",
    ],
)
def test_wrapping_keeps_the_meaning(line):
    lines = wrapped(line)
    assert len(lines) > 1 and ast.dump(ast.parse("\n".join(lines))) == ast.dump(ast.parse(line))
    assert "long_name" in line or max(map(len, lines)) <= WIDTH

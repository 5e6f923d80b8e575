"""A converted module trains as torch's do: modes, parameters, loss terms and constraints."""

import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from tensorflow.python.ops import control_flow_util
from tf_keras.api._v1.keras.__internal__.legacy import layers as legacy  # TF1's tf.layers
from torch.testing import assert_close

from tests.helpers.convert.parity import assert_near, assert_same_model, with_realistic_statistics
from tests.helpers.convert.weights import BOTH_KERASES, by_path, parameter_names
from torch_tfops import convert, nn

v1 = tf.compat.v1


def only(results):
    [result] = results.values() if isinstance(results, dict) else [results]
    return result


def normalized(library):
    """A batch norm on images, which Keras 2 fuses, one on vectors, and one that is frozen."""
    layers, image = library.layers, library.Input([4, 4, 2], name="image")
    x = layers.BatchNormalization(momentum=0.8, name="first")(layers.Conv2D(3, 2, name="a")(image))
    x = layers.Dense(3, "tanh", name="b")(layers.Flatten()(x))
    x = layers.BatchNormalization(momentum=0.7, scale=False, name="second")(x)
    x = layers.BatchNormalization(trainable=False, name="frozen")(x)
    return with_realistic_statistics(library.Model(image, x), torch.randn(8, 4, 4, 2))


def assert_dropout_follows_the_mode(module, rate):
    """The module's inference is the identity."""
    x = torch.ones(50, 80)
    assert torch.equal(only(module.eval()(x)), x)
    y = only(module.train()(x))
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert float((y == 0).float().mean()) == pytest.approx(rate, abs=0.04)
    assert torch.equal(only(module.eval()(x)), x)


@BOTH_KERASES
@pytest.mark.parametrize("start", [False, True])
def test_batch_norm_follows_the_mode(library, start):
    model = normalized(library)
    module = convert.from_keras(model, training=start, check=False)
    assert all(layer.training == start for layer in module.modules())
    assert isinstance(module.first, nn.BatchNormalization)
    assert isinstance(module.second, nn.BatchNormalization)
    for mode in start, not start, start:
        assert_same_model(model, [torch.randn(5, 4, 4, 2)], mode, module=module.train(mode))


@BOTH_KERASES
def test_dropout_follows_the_mode(library):
    x = library.Input([80])
    module = convert.from_keras(library.Model(x, library.layers.Dropout(0.25, name="drop")(x)))
    assert isinstance(module.drop, torch.nn.Dropout) and not module.state_dict()
    assert_dropout_follows_the_mode(module, 0.25)


@BOTH_KERASES
def test_dropout_of_whole_channels(library):
    model = library.Sequential([library.Input([3, 800]), library.layers.SpatialDropout1D(0.25)])
    module, x = convert.from_keras(model), torch.ones(5, 3, 800)
    assert torch.equal(module(x), x)
    y = module.train()(x)
    assert (y == y[:, :1]).all() and y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float((y == 0).float().mean()) == pytest.approx(0.25, abs=0.04)


def test_dropout_that_is_always_on_stays_on():
    x = keras.Input([80])

    class Always(keras.layers.Dropout):
        def call(self, x, training=False):
            return super().call(x, training=True)

    module = convert.from_keras(keras.Model(x, Always(0.5)(x)), check=False)
    assert all((module.train(mode)(torch.ones(9, 80)) == 0).any() for mode in (False, True))


def test_one_layer_can_be_put_in_inference():
    model, x = normalized(keras), torch.randn(5, 4, 4, 2)
    module = convert.from_keras(model, training=True, check=False)
    module.first.eval()
    model.get_layer("first").trainable = False
    assert_near(module(x), model(x.numpy(), training=True), 1e-4)


def test_a_layer_of_any_code_follows_the_mode():
    class Shifted(keras.layers.Layer):
        def call(self, x, y, training=False):
            return (x * y + 1, tf.sin(y)) if training else (x, tf.cos(x) - y)

    inputs = [keras.Input([2]), keras.Input([2])]
    a, b = Shifted()(*inputs)
    model = keras.Model(inputs, keras.layers.Dense(2)(a) * b + a)
    module = convert.from_keras(model)
    for mode in False, True:
        assert_same_model(model, list(torch.randn(2, 3, 2)), mode, module=module.train(mode))


def test_a_mode_that_cannot_be_converted_costs_only_that_mode():
    class Zeta(keras.layers.Layer):
        def call(self, x, training=False):
            return tf.math.zeta(x, x) if training else x

    dense = keras.layers.Dense(2, activity_regularizer="l1")
    model = keras.Sequential([keras.Input([2]), dense, Zeta()])
    module = convert.from_keras(model)
    results, loss = module(torch.ones(1, 2), return_loss=True)
    assert_close(loss, 0.01 * results.abs().sum())
    with pytest.warns(UserWarning, match=r"train\(\) does not change.*Zeta"):
        module.train()
    with pytest.raises(NotImplementedError, match="Zeta"):
        convert.from_keras(model, training=True)


def test_a_graph_of_one_mode_says_so(tmp_path):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2), keras.layers.Dropout(0.5)])
    model.export(tmp_path, verbose=False)
    inference = convert.from_saved_model(tmp_path)
    traced = tf.function(lambda x: model(x, training=True), [tf.TensorSpec([None, 3])])
    training = convert.from_function(traced)
    for module, mode in (inference, False), (training, True):
        assert module.training == mode
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            module.train(mode)
        with pytest.warns(UserWarning, match="one mode only"):
            torch.nn.Sequential(module).train(not mode)
    with pytest.raises(ValueError, match="saved for inference only"):
        convert.from_saved_model(tmp_path, training=True)


def test_a_keras_2_saved_model_has_both_modes(tmp_path):
    model = normalized(tf_keras)
    model.save(tmp_path)
    module = convert.from_saved_model(tmp_path)
    assert not module.training and isinstance(module.first, nn.BatchNormalization)
    assert parameter_names(module) == by_path(model.trainable_variables).keys()
    for mode in False, True, False:
        x = torch.randn(5, 4, 4, 2)
        assert_near(only(module.train(mode)(x)), model(x.numpy(), training=mode), 1e-4)
    for name, variable in by_path(model.variables).items():
        assert_near(module.state_dict()[name], variable, 1e-5, name)


def test_a_saved_model_keeps_the_names_of_its_inputs_and_results_in_training(tmp_path):
    layers = tf_keras.layers
    z, a = (tf_keras.Input([80], name=name) for name in "za")
    outputs = [layers.Dropout(0.5, name="y")(z), layers.Subtract(name="b")([z, a])]
    tf_keras.Model([z, a], outputs).save(tmp_path)
    module = convert.from_saved_model(tmp_path, training=True)
    results = module(z=torch.full([9, 80], 3.0), a=torch.ones(9, 80))
    assert (results["y"].unique().tolist(), results["b"].unique().tolist()) == ([0, 6], [2])


def test_a_saved_call_may_have_other_flags(tmp_path):
    class Flagged(tf_keras.Model):
        def call(self, x, doubles=True, training=False, negates=False):
            return x * (1 + doubles) * (1 - 2 * negates) + (10 if training else 0)

    model = Flagged()
    model(tf.ones([1, 1]))
    model.save(tmp_path)
    module = convert.from_saved_model(tmp_path)
    assert [only(module.train(mode)([[1.0]])).item() for mode in (False, True)] == [2, 12]


@pytest.mark.parametrize("regularizer", [None, "l1"])
def test_a_saved_model_never_trains_without_its_mask(regularizer, tmp_path):
    layers, ids = tf_keras.layers, tf_keras.Input([4], dtype="int32")
    x = layers.Embedding(5, 3, mask_zero=True, embeddings_initializer="he_normal")(ids)
    x = layers.MultiHeadAttention(1, 3)(x, x)
    model = tf_keras.Model(ids, layers.Dense(2, activity_regularizer=regularizer)(x))
    model.save(tmp_path)
    module, padded = convert.from_saved_model(tmp_path), np.int32([[3, 1, 0, 0]])
    with pytest.warns(UserWarning, match="without a mask"):
        module.train()
    assert_near(only(module(padded)), model(padded, training=True))
    if regularizer:
        with pytest.raises(NotImplementedError, match="without a mask"):
            module(padded, return_loss=True)


def test_a_saved_model_whose_traces_keep_its_masks_has_both_modes(tmp_path):
    layers, ids = tf_keras.layers, tf_keras.Input([4], dtype="int32")
    x, shared = layers.Embedding(5, 3, mask_zero=True)(ids), layers.GlobalAveragePooling1D()
    model = tf_keras.Model(ids, layers.BatchNormalization()(shared(x) * shared(layers.ReLU()(x))))
    model.save(tmp_path)
    module, padded = convert.from_saved_model(tmp_path), np.int32([[3, 1, 0, 0], [2, 4, 4, 0]])
    assert_near(only(module.train()(padded)), model(padded, training=True))


def test_frozen_layers_and_recurrent_state_are_not_parameters(tmp_path):
    def build(library):
        layers, x = library.layers, library.Input([4, 2], batch_size=2)
        y = layers.SimpleRNN(3, stateful=True, name="rnn")(x)
        model = library.Model(x, layers.Dense(2, name="free")(layers.Dense(3, name="frozen")(y)))
        model.get_layer("frozen").trainable = False
        return model

    old, new = build(tf_keras), build(keras)
    old.save(tmp_path / "old")
    new.export(tmp_path / "new", verbose=False)
    saved = [convert.from_saved_model(tmp_path / name, check=False) for name in ("old", "new")]
    live = convert.from_keras(old, check=False)
    for model, module in zip([old, new, old], [*saved, live], strict=True):
        assert parameter_names(module) == by_path(model.trainable_variables).keys()
        model.get_layer("rnn").reset_states()
        for x in torch.randn(2, 2, 4, 2):
            assert_near(only(module(x)), model(x.numpy()))


def regularized(library):
    layers, x = library.layers, library.Input([3], name="x")

    class Penalty(layers.Layer):
        def call(self, x, training=False):
            self.add_loss(tf.reduce_mean(x**2) * (3.0 if training else 1.0))
            return x

    options = {"kernel_regularizer": "l2", "bias_regularizer": "l1", "activity_regularizer": "l2"}
    y = layers.Dense(4, kernel_constraint=library.constraints.MaxNorm(0.5), name="a", **options)(x)
    y = layers.Dense(2, bias_constraint="non_neg", name="b")(Penalty()(y))
    return with_realistic_statistics(library.Model(x, y))


@pytest.mark.parametrize("source", ["keras_3", "keras_2", "saved_model"])
def test_loss_terms_and_constraints(source, tmp_path):
    model, x = regularized(keras if source == "keras_3" else tf_keras), torch.randn(5, 3)
    if source == "saved_model":
        model.save(tmp_path)
        module = convert.from_saved_model(tmp_path, check=False)
    else:
        module = convert.from_keras(model, check=False)
    variables = by_path(model.trainable_variables)
    for mode in False, True:
        with tf.GradientTape() as tape:
            y = model(x.numpy(), training=mode)
            total = tf.add_n(model.losses)
        results, loss = module.train(mode)(x, return_loss=True)
        assert_near(only(results), y)
        assert_near(loss, total)
        found = torch.autograd.grad(loss, [module.a.kernel, module.a.bias])
        wanted = tape.gradient(total, [variables["a.kernel"], variables["a.bias"]])
        for pair in zip(found, wanted, strict=True):
            assert_near(*pair)
    penalty = 0.01 * module.a.kernel.square().sum() + 0.01 * module.a.bias.abs().sum()
    assert_close(module.regularization_loss(), penalty)

    module.apply_constraints()
    for name, variable in variables.items():
        wanted = variable.constraint(variable) if variable.constraint else variable
        assert_near(module.get_parameter(name), wanted)
    assert module.a.kernel.norm(dim=0).max() <= 0.5 and module.a.kernel.is_leaf


def test_a_saved_model_has_the_regularisers_of_its_nested_models(tmp_path):
    layers = tf_keras.layers
    shared = layers.Dense(3, kernel_regularizer="l2")
    block = tf_keras.Sequential([layers.Dense(3, kernel_regularizer="l1")])
    backbone = tf_keras.Sequential([shared, block])
    x = tf_keras.Input([3])
    model = tf_keras.Model(x, shared(backbone(x)))
    model.save(tmp_path)
    module = convert.from_saved_model(tmp_path, check=False)
    assert_near(module.regularization_loss(), tf.add_n(model.losses))


def test_a_model_without_loss_terms_has_a_loss_of_zero():
    module = convert.from_keras(keras.Sequential([keras.Input([3]), keras.layers.Dense(2)]))
    module.apply_constraints()
    assert module(torch.ones(1, 3), return_loss=True)[1].item() == 0


def test_a_loss_that_cannot_be_converted_raises_only_when_it_is_asked_for():
    layer = keras.layers.Dense(2, activity_regularizer=lambda x: tf.reduce_sum(tf.math.zeta(x, x)))
    module = convert.from_keras(keras.Sequential([keras.Input([3]), layer]))
    assert module(torch.ones(1, 3)).shape == (1, 2)
    with pytest.raises(NotImplementedError, match="Zeta"):
        module(torch.ones(1, 3), return_loss=True)


def test_a_constraint_that_cannot_be_traced_raises_only_when_it_is_asked_for():
    layer = keras.layers.Dense(2, kernel_constraint=lambda w: np.abs(w.numpy()))
    module = convert.from_keras(keras.Sequential([keras.Input([3]), layer]), check=False)
    with pytest.raises(NotImplementedError, match="constraints were left out"):
        module.apply_constraints()


def test_the_true_gradient():
    @tf.custom_gradient
    def clipped(x):
        return x**3, lambda grad: tf.clip_by_value(grad, -1, 1)

    function, x = tf.function(clipped, [tf.TensorSpec([])]), torch.tensor(2.0, requires_grad=True)
    with pytest.raises(NotImplementedError, match="true_gradients"):
        convert.from_function(function)(x).backward()
    convert.from_function(function, true_gradients=True)(x).backward()
    assert x.grad == 12


@pytest.fixture(scope="module", params=["reference", "resource"])
def tf1(request, tmp_path_factory):
    """A checkpoint, and TensorFlow's results in inference, in training, and in inference again."""
    prefix, x = str(tmp_path_factory.mktemp("tf1") / "model"), torch.randn(5, 4, 4, 2)
    is_old = request.param == "reference"
    was_enabled = v1.control_flow_v2_enabled()
    (v1.disable_control_flow_v2 if is_old else v1.enable_control_flow_v2)()
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable_scope().set_use_resource(not is_old)
        fed = v1.placeholder(tf.float32, [None, 4, 4, 2], "x")
        switch = v1.placeholder(tf.bool, [], "is_training")
        y = legacy.conv2d(fed, 3, 2, name="conv", kernel_regularizer=tf.nn.l2_loss)
        y = legacy.batch_normalization(y, momentum=0.8, training=switch, name="first")
        y = legacy.dense(tf.reduce_mean(y, 1), 3, name="dense", activity_regularizer=tf.nn.l2_loss)
        y = tf.identity(legacy.batch_normalization(y, training=switch, name="second"), "y")
        updates, loss = v1.get_collection("update_ops"), v1.losses.get_regularization_loss()
        # Another network in the same graph, whose updates and regularisers are not ours.
        other = v1.placeholder(tf.float32, [None, 80], "other")
        legacy.batch_normalization(other, training=switch, gamma_regularizer=tf.nn.l2_loss)
        tf.identity(legacy.dropout(other, 0.25, training=switch), "dropped")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, prefix)
        wanted = [
            session.run([y, loss, updates if mode else []], {fed: x.numpy(), switch: mode})[:2]
            for mode in (False, True, False)
        ]
    (v1.enable_control_flow_v2 if was_enabled else v1.disable_control_flow_v2)()
    return prefix, x, wanted


def test_a_tf1_switch_and_its_updates(tf1):
    prefix, x, wanted = tf1
    module = convert.from_graph_def(f"{prefix}.meta", "x", "y", checkpoint=prefix)
    assert isinstance(module.first, nn.BatchNormalization) and not module.training
    for mode, (y, loss) in zip((False, True, False), wanted, strict=True):
        found = module.train(mode)(x, return_loss=True)
        assert_near(found[0], y, 1e-4)
        assert_near(found[1], loss, 1e-4)
    assert {name.partition(".")[0] for name in module.state_dict()} == {
        *("conv", "first", "dense", "second")
    }


def test_a_bare_graph_def_runs_the_updates_of_its_own_layers(tf1):
    prefix, x, wanted = tf1
    graph_def = v1.MetaGraphDef.FromString(Path(f"{prefix}.meta").read_bytes()).graph_def
    module = convert.from_graph_def(graph_def, "x", "y", checkpoint=prefix, check=False)
    for mode, (y, _) in zip((False, True, False), wanted, strict=True):
        assert_near(module.train(mode)(x), y, 1e-4)
    start = convert.from_graph_def(graph_def, "x", "Mean", checkpoint=prefix, check=False)
    assert {name.partition(".")[0] for name in start.state_dict()} == {"conv", "first"}


def test_tf1_updates_can_be_left_out(tf1):
    prefix, x, wanted = tf1
    options = {"checkpoint": prefix, "update_ops": False, "training": True}
    module = convert.from_graph_def(f"{prefix}.meta", "x", "y", **options)
    assert_near(module(x), wanted[1][0], 1e-4)
    assert_near(module.eval()(x), wanted[0][0], 1e-4)


@pytest.mark.parametrize("is_old", [True, False], ids=["switch_and_merge", "if"])
def test_keras_layers_in_a_tf1_graph(is_old, tmp_path, monkeypatch):
    """They add neither their updates nor their regularisers to the graph's collections."""
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", not is_old)
    layers, x = tf_keras.layers, torch.randn(5, 2, 2, 3) + 1
    with tf.Graph().as_default(), v1.Session() as session:
        fed, switch = tf_keras.Input([2, 2, 3]), v1.placeholder(tf.bool, [], "is_training")
        y = layers.BatchNormalization(momentum=0.5)(fed, training=switch)
        y = layers.Dense(2, activity_regularizer="l2")(layers.Flatten()(y))
        model = tf_keras.Model(fed, layers.BatchNormalization(momentum=0.8)(y, training=switch))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model"))
        wanted = [
            session.run([model.output, model.updates if mode else []], {fed: x, switch: mode})[0]
            for mode in (True, False)
        ]
    module = convert.from_graph_def(tmp_path, outputs=model.output.name)
    for mode, y in zip((True, False), wanted, strict=True):
        assert_near(module.train(mode)(x), y, 1e-4)
    with pytest.raises(NotImplementedError, match="REGULARIZATION_LOSSES"):
        module(x, return_loss=True)


@pytest.mark.parametrize("name", ["pretrained", "use_constraint"])
def test_a_flag_that_only_sounds_like_a_switch_stays_an_argument(name):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [], "x")
        tf.where(v1.placeholder(tf.bool, [], name), x * 2, x)
    assert convert.from_graph_def(graph)(3.0, True) == 6


def test_switches_with_different_defaults_need_a_mode():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [], "x")
        x = tf.where(v1.placeholder_with_default(False, [], "isTraining"), x * 2, x)
        tf.where(v1.placeholder_with_default(True, [], "train_norm"), x * 5, x)
    with pytest.raises(ValueError, match="different defaults"):
        convert.from_graph_def(graph)
    module = convert.from_graph_def(graph, training=False)
    assert (module(1.0), module.train()(1.0)) == (1, 10)


def test_tf1_dropout(tf1):
    module = convert.from_graph_def(f"{tf1[0]}.meta", "other", "dropped", checkpoint=tf1[0])
    assert_dropout_follows_the_mode(module, 0.25)


def test_a_switch_that_is_named_as_an_input_stays_an_argument(tf1):
    prefix, x, wanted = tf1
    arguments = f"{prefix}.meta", ["is_training", "x"], "y"
    module = convert.from_graph_def(*arguments, checkpoint=prefix)
    assert_near(module(True, x), wanted[1][0], 1e-4)
    with pytest.warns(UserWarning, match="'is_training' sets the mode"):
        module.eval()
    module = convert.from_graph_def(*arguments, checkpoint=prefix, training=True)
    assert_near(module(x), wanted[1][0], 1e-4)

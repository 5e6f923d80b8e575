"""The check that every loader makes: it fails for a wrong module, and knows when it cannot tell."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

from torch_tfops import convert
from torch_tfops.convert._passes import plumbing
from torch_tfops.convert._table import TABLE

v1 = tf.compat.v1
MATRIX = tf.TensorSpec([None, 3])

pytestmark = pytest.mark.filterwarnings("error:.*NOT compared")


@pytest.fixture
def replace(monkeypatch):
    """Gives an op a wrong entry, for one test."""

    def register(op, function):
        monkeypatch.setitem(TABLE, op, TABLE[op])
        convert.register(op)(function)

    return register


def sine(x):
    return x.sin()


def cosine_with_a_wrong_gradient(x):
    return x.cos() + (x - x.detach())


def loaders(function, folder):
    """Each loader, on `function` of a product with a weight."""
    weight = np.arange(9, dtype="float32").reshape(3, 3) / 9
    model = tf.Module()
    model.weight = tf.Variable(weight)
    model.call = tf.function(lambda x: function(x @ model.weight), [MATRIX])
    tf.saved_model.save(model, str(folder))
    with tf.Graph().as_default() as graph:
        function(v1.placeholder(tf.float32, [None, 3]) @ weight)
    layers = [keras.Input([3]), keras.layers.Dense(3), keras.layers.Activation(function)]
    return [
        lambda **options: convert.from_function(model.call, **options),
        lambda **options: convert.from_saved_model(folder, **options),
        lambda **options: convert.from_graph_def(graph, **options),
        lambda **options: convert.from_keras(keras.Sequential(layers), **options),
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [(sine, r"first node that differs is '.*Cos'"), (cosine_with_a_wrong_gradient, "gradient of")],
)
def test_every_loader_raises_on_a_mismatch(entry, message, replace, tmp_path):
    replace("Cos", entry)
    for load in loaders(tf.cos, tmp_path):
        with pytest.raises(ValueError, match=message):
            load()
        assert isinstance(load(check=False), convert.ConvertedModule)


def test_the_reference_does_not_share_our_reading(monkeypatch, tmp_path):
    for op, function, message in [
        ("Cos", tf.cos, "how the model was read"),
        ("StopGradient", lambda x: x * tf.stop_gradient(x), "gradient of"),
    ]:
        monkeypatch.setattr(plumbing, "_IDENTITIES", (*plumbing._IDENTITIES, op))
        for load in loaders(function, tmp_path):
            with pytest.raises(ValueError, match=message):
                load()


def test_the_gradient_of_a_weight_is_compared(replace):
    table = tf.Variable(np.linspace(0, 1, 8, dtype="float32"), name="table")
    function = tf.function(lambda x: tf.cos(tf.gather(table, x)), [tf.TensorSpec([5], tf.int32)])
    replace("Cos", cosine_with_a_wrong_gradient)
    with pytest.raises(ValueError, match="gradient of the parameter 'table'"):
        convert.from_function(function)


def test_the_training_mode_is_compared(replace):
    class Noisy(keras.layers.Layer):
        def call(self, x, training=False):
            return tf.cos(tf.nn.dropout(x, 0.5)) if training else x

    model = keras.Sequential([keras.Input([20]), Noisy()])
    convert.from_keras(model)
    replace("Cos", sine)
    with pytest.raises(ValueError, match="not TensorFlow's in training"):
        convert.from_keras(model)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: tf.cos(x[:, 500:-500]), [None, None]),
        (lambda x: tf.cos(tf.nn.relu(x - 100)), [None, 3]),
        (lambda x: tf.cos(tf.sqrt(x)), [None, 3]),
        (lambda x: tf.cos(tf.gather(tf.range(8.0), tf.cast(x, tf.int32))), [None, 3]),
        (lambda x: tf.cos(tf.squeeze(x, 0)), [None, 3]),
    ],
    ids=["long", "large", "positive", "ids", "single"],
)
def test_it_searches_for_a_sample_that_tells(function, shape, replace):
    function = tf.function(function, [tf.TensorSpec(shape)])
    convert.from_function(function)
    replace("Cos", sine)
    with pytest.raises(ValueError, match="not TensorFlow's"):
        convert.from_function(function)


@pytest.mark.parametrize(
    ("function", "doubt", "x"),
    [
        (lambda x: (x, x[:, 70_000:]), "'1' is empty for every sample", np.arange(70_009)[None]),
        (lambda x: tf.nn.relu(x - 1000), "does not vary with the input", [[1500, 3000]]),
        (lambda x: tf.reshape(x, [7]), "TensorFlow refused", np.arange(7)[None]),
        (lambda x: tf.sqrt(x - 1000), "hold NaN", [[1500, 3000]]),
    ],
)
def test_it_says_when_no_sample_tells(function, doubt, x):
    function = tf.function(function, [tf.TensorSpec([None, None])])
    with pytest.warns(UserWarning, match=f"NOT compared, since .*{doubt}"):
        convert.from_function(function)
    convert.from_function(function, sample={"x": x})


def test_an_empty_result_does_not_hide_a_wrong_one(replace):
    replace("Cos", sine)
    with pytest.raises(ValueError, match="The result '0' is off"):
        convert.from_function(tf.function(lambda x: (tf.cos(x), x[:0]), [MATRIX]))


def test_the_command_reports_no_match_for_an_empty_result(command, tmp_path):
    for crop in 500, 50_000:
        layers = keras.layers.Conv1D(2, 3), keras.layers.Lambda(lambda x: x[:, crop:-crop])  # noqa: B023
        model = keras.Sequential([keras.Input([None, 2]), *layers])
        model.export(tmp_path / f"saved{crop}", verbose=False)
        printed, failure = command(f"saved{crop}", f"out{crop}")
        assert ("The results match" in printed) == (failure is None) == (crop == 500)
    assert "is empty for every sample" in printed and "unchecked" in failure
    assert command("saved50000", "skipped", "--no-check")[1] is None


def test_ids_are_drawn_from_the_keys_of_a_table():
    pairs = tf.lookup.KeyValueTensorInitializer([1001, 2002, 3003], [1.0, 2.0, 3.0])
    table = tf.lookup.StaticHashTable(pairs, 0.0)
    module = convert.from_function(tf.function(table.__getitem__, [tf.TensorSpec([9], tf.int32)]))
    assert module([2002] * 9).tolist() == [2] * 9


def test_a_bad_sample(command, tmp_path):
    function = tf.function(lambda x: x * 2, [MATRIX])
    with pytest.raises(ValueError, match=r"the sample has \['y'\], but the inputs are \['x'\]"):
        convert.from_function(function, sample={"y": torch.ones(1, 3)})
    with pytest.raises(TypeError, match="sample must be a dict"):
        convert.from_function(function, sample=torch.ones(1, 3))
    tf.saved_model.save(tf.Module(), str(tmp_path / "saved"), function)
    np.savez(tmp_path / "sample.npz", y=np.ones([1, 3]))
    assert "the sample has ['y']" in command("saved", "out", "--sample", "sample.npz")[1]
    assert not (tmp_path / "out").exists()


def test_a_loop_that_never_ends_on_some_inputs():
    def double(x):
        return tf.while_loop(lambda x: x < 100, lambda x: [x * 2], [x - 2])

    module = convert.from_function(tf.function(double, [tf.TensorSpec([])]))
    assert module(5.0)[0].item() == 192


def test_rounding_is_no_mismatch():
    def chaotic(x):
        for _ in range(60):
            x = tf.sin(x * 3) * 3
        return x

    with pytest.warns(UserWarning, match="rounding alone"):
        convert.from_function(tf.function(chaotic, [tf.TensorSpec([200])]))


def test_the_drift_of_a_long_sum_is_no_mismatch():
    """TensorFlow's own float32 total is 1% too large."""

    def total(x):
        rows = tf.fill([1_000_000], tf.cast(x, tf.float32) + 0.1)
        return tf.math.unsorted_segment_sum(rows, tf.zeros([1_000_000], tf.int32), 1)

    with pytest.warns(UserWarning, match="rounding alone"):
        module = convert.from_function(
            tf.function(total, [tf.TensorSpec([], tf.int32)]), sample={"x": 0}
        )
    assert module(0).item() == pytest.approx(100_000, rel=1e-3)


def test_a_gradient_that_is_all_rounding_is_no_mismatch():
    layers = (
        keras.layers.Dense(3, dtype="mixed_bfloat16"),
        keras.layers.BatchNormalization(dtype="mixed_bfloat16"),
    )
    module = convert.from_keras(keras.Sequential([keras.Input([16, 2]), *layers]))
    assert module(torch.ones(1, 16, 2)).dtype == torch.bfloat16


def test_a_wrong_gradient_of_tensorflow_is_no_mismatch():
    module = convert.from_function(tf.function(tf.image.rgb_to_hsv, [tf.TensorSpec([40, 3])]))
    assert module(torch.tensor([0.0, 1.0, 0.0]).repeat(40, 1))[0].tolist() == pytest.approx(
        [1 / 3, 1, 1]
    )


def test_it_changes_nothing():
    layers = keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)
    model = keras.Sequential([keras.Input([8]), *layers])
    before, random_state = [x.numpy() for x in model.variables], torch.get_rng_state()
    with torch.no_grad():
        module = convert.from_keras(model, training=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(map(np.array_equal, before, model.variables))
    unchecked = convert.from_keras(model, training=True, check=False)
    torch.testing.assert_close(module.state_dict(), unchecked.state_dict(), rtol=0, atol=0)
    assert module.training and all(x.grad is None for x in module.parameters())


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras_3", "keras_2"])
def test_keras_says_why_it_refuses_a_sample(library):
    x = library.Input([None, 1], name="x")
    model = library.Model(x, library.layers.Reshape([2, -1])(x))
    with pytest.warns(UserWarning, match=r"sample inputs: [^\x1b]*(total size|to reshape is)"):
        convert.from_keras(model, sample={"x": torch.ones(1, 3, 1)})

"""Models that start or end with strings are cut there, and their parts give the whole's results."""

import base64

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from tests.helpers.convert.parity import assert_near
from torch_tfops import convert
from torch_tfops.__main__ import _main
from torch_tfops.convert import _cutting
from torch_tfops.convert._pipeline import instantiate, translate
from torch_tfops.convert._reading import functions

TEXTS = tf.TensorSpec([None], tf.string)
LABELS = ["cat", "dog", "émeu"]


def weights(*shape):
    return tf.Variable(np.random.default_rng(0).normal(size=shape).astype("float32"), name="w")


def static(keys, values, default):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def bag_of_words():
    table, w = static(["good", "bad", "ugly"], tf.range(1, 4), 0), weights(4, 3)

    def model(text):
        tf.debugging.assert_positive(tf.strings.length(text), "an empty text")
        ids = table.lookup(tf.strings.split(tf.strings.lower(text))).to_tensor(shape=[None, 6])
        scores = tf.reduce_sum(tf.gather(w, ids), 1)
        return {"scores": scores, "label": tf.gather(LABELS, tf.argmax(scores, 1))}

    return tf.function(model, [TEXTS]), {"text": ["Good good", "so BAD and ugly"]}


def images():
    w = weights(3, 3)

    def decode(text):
        pixels = tf.io.decode_png(tf.io.decode_base64(text), 3)
        return tf.debugging.check_numerics(tf.image.resize(pixels, [4, 4]) / 255, "pixels")

    def model(files):
        return {"y": tf.map_fn(decode, files, fn_output_signature=tf.float32) @ w}

    pictures = [
        np.random.default_rng(0).integers(256, size=(n, 7, 3), dtype="uint8") for n in (5, 9)
    ]
    files = [base64.urlsafe_b64encode(tf.io.encode_png(x).numpy()) for x in pictures]
    return tf.function(model, [TEXTS]), {"files": files}


def records():
    w = weights(5, 2)
    features = {
        "age": tf.io.FixedLenFeature([2], tf.float32),
        "tags": tf.io.VarLenFeature(tf.string),
    }

    def model(examples):
        parsed = tf.io.parse_example(examples, features)
        tags = parsed["tags"]
        ids = tags.with_values(tf.strings.to_hash_bucket_fast(tags.values, 5))
        return {"y": tf.nn.safe_embedding_lookup_sparse(w, ids) * parsed["age"]}

    example = tf.train.Example()
    example.features.feature["age"].float_list.value.extend([1, 2])
    example.features.feature["tags"].bytes_list.value.extend([b"a", b"b", b"c"])
    return tf.function(model, [TEXTS]), {"examples": [example.SerializeToString()]}


def records_of_images():
    """As the detectors of the Object Detection API."""
    w = weights(3)

    def decode(example):
        file = tf.io.parse_single_example(example, {"file": tf.io.FixedLenFeature([], tf.string)})
        return tf.ensure_shape(tf.io.decode_image(file["file"], 3), [None, None, 3])

    def model(examples):
        return {
            "y": tf.cast(tf.map_fn(decode, examples, fn_output_signature=tf.uint8), "float32") * w
        }

    example = tf.train.Example()
    file = tf.io.encode_jpeg(tf.ones([2, 5, 3], tf.uint8)).numpy()
    example.features.feature["file"].bytes_list.value.append(file)
    return tf.function(model, [TEXTS]), {"examples": [example.SerializeToString()]}


def hashed_numbers_beside_plain_ones():
    w = weights(7, 2)

    def model(user, x):
        ids = tf.strings.to_hash_bucket_fast(tf.as_string(user), 7)
        return {"y": tf.gather(w, ids) * x}

    specs = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 2])
    return tf.function(model, specs), {
        "user": np.array([10**12, 5]),
        "x": np.ones((2, 2), "float32"),
    }


def labels_alone():
    table, w = static(tf.range(3, dtype=tf.int64), LABELS, "?"), weights(2, 3)

    def model(x, key):
        best = tf.math.top_k(x @ w, 2, index_type=tf.int64).indices
        return {
            "key": key,
            "length": tf.strings.length(table.lookup(best)),
            "top": table.lookup(best),
        }

    given = {"x": np.array([[1, -2], [-3, 1]], "float32"), "key": ["a", "b"]}
    return tf.function(model, [tf.TensorSpec([None, 2]), TEXTS]), given


def transcript():
    """The beam search has no torch form, and needs none in the end."""
    w = weights(2, 4)

    def model(x):
        [best], _ = tf.nn.ctc_beam_search_decoder(9 * x @ w, [5], 3)
        return {"text": tf.strings.reduce_join(tf.gather(LABELS, best.values))}

    return tf.function(model, [tf.TensorSpec([5, 1, 2])]), {"x": torch.randn(5, 1, 2).numpy()}


def branch_on_text():
    w = weights(2)

    def model(text):
        is_long = tf.strings.length(text[0]) > 2
        word = tf.cond(is_long, lambda: tf.strings.substr(text, 0, 2), lambda: text)
        return {"y": w * tf.cast(tf.strings.to_hash_bucket_fast(word, 100), tf.float32)[:, None]}

    return tf.function(model, [TEXTS]), {"text": ["long", "x"]}


def parts_of(function):
    cut = _cutting.cut(functions.function(function))
    return cut, instantiate(*translate(cut.model))


def call(function, values):
    """With those of the values that it takes."""
    names = function.signatures["serving_default"].structured_input_signature[1]
    return function(**{name: values[name] for name in names})


@pytest.mark.parametrize(
    ("build", "takes", "folders"),
    [
        (bag_of_words, [(None, 6)], ["end", "start"]),
        (images, [(None, 4, 4, 3)], ["start"]),
        (records, None, ["start"]),
        (records_of_images, [(None, None, None, 3)], ["start"]),
        (hashed_numbers_beside_plain_ones, [(None,)], ["start"]),
        (labels_alone, [], ["end"]),
        (transcript, [], ["end"]),
        (branch_on_text, [(None,)], ["start"]),
    ],
)
def test_the_parts_give_the_results_of_the_whole(build, takes, folders, tmp_path):
    function, given = build()
    cut, module = parts_of(function)
    cut.save(tmp_path)
    assert sorted(x.name for x in tmp_path.iterdir()) == folders
    assert takes is None or [x.type.shape for x in cut.crossing.values()] == takes
    assert cut.check(module, {}, tmp_path) < 1e-5

    values = {name: x for name, x in given.items() if name == "x"}
    if "start" in folders:
        values |= {
            k: x.numpy() for k, x in call(tf.saved_model.load(tmp_path / "start"), given).items()
        }
    results = module(**values)
    assert torch.autograd.grad(next(iter(results.values())).sum(), module.w)[0].any()
    results = {name: x.detach().numpy() for name, x in results.items()}
    if "end" in folders:
        results |= call(tf.saved_model.load(tmp_path / "end"), given | results)
    for name, wanted in function(**given).items():
        if wanted.dtype == tf.string:
            assert np.array_equal(results[name].numpy(), wanted.numpy())
        else:
            assert_near(torch.tensor(np.array(results[name])), wanted)


def test_the_start_keeps_its_assertions(tmp_path):
    parts_of(bag_of_words()[0])[0].save(tmp_path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="an empty text"):
        tf.saved_model.load(tmp_path / "start")([""])


def test_the_check_can_fail():
    function, given = bag_of_words()
    cut, module = parts_of(function)
    module.w.data[2] += 1  # the row of "bad"
    for sample in {}, given:
        with pytest.raises(ValueError, match="do not give TensorFlow's"):
            cut.check(module, sample)


def test_the_check_says_if_it_finds_no_sample():
    w = weights(2)

    def model(text):
        return w * tf.cast(tf.strings.regex_full_match(text, r"\d{9}"), tf.float32)[:, None]

    cut, module = parts_of(tf.function(model, [TEXTS]))
    with pytest.raises(_cutting.NoSampleError, match="do not vary"):
        cut.check(module, {})
    assert cut.check(module, {"text": np.array(["123456789", "x"])}) == 0


def test_strings_between_weights_are_refused():
    w = weights(2)
    model = tf.function(
        lambda x: tf.strings.to_number(tf.as_string(x * w)) * w, [tf.TensorSpec([2])]
    )
    with pytest.raises(NotImplementedError, match=r"AsString \(strings\)"):
        convert.from_function(model)


@pytest.mark.parametrize("kind", ["file access", "a Python callback"])
def test_files_and_callbacks_are_not_cut_off_and_run(kind):
    calls, w = [], weights(2)

    def model(name):
        if kind == "file access":
            text = tf.io.read_file(name, name="text")
        else:
            text = tf.numpy_function(calls.append, [name], tf.string, name="text")
        return tf.strings.to_number(text) * w

    function = tf.function(model, [tf.TensorSpec([], tf.string)])
    with pytest.raises(NotImplementedError, match=kind):
        convert.from_function(function)
    with pytest.warns(UserWarning, match="takes   text_0: string"):
        module = convert.from_function(function, inputs="text:0", check=False)
    assert_near(module(3.0), w * 3)
    assert not calls


def test_a_keras_model_keeps_both_modes(tmp_path):
    layers = keras.layers
    words = layers.TextVectorization(output_sequence_length=5, vocabulary=["a", "b", "c"])
    embedding = layers.Embedding(5, 4, embeddings_regularizer="l2")
    body = embedding, layers.Flatten(), layers.Dropout(0.5), layers.Dense(2)
    model = keras.Sequential([keras.Input([1], dtype="string"), words, *body])
    module = convert.from_keras(model, cut_to=tmp_path)
    texts = tf.constant([["c b d"], ["a"]])
    [ids] = tf.saved_model.load(tmp_path / "start")(texts).values()
    assert ids.numpy().tolist() == [[4, 3, 1, 0, 0], [2, 0, 0, 0, 0]]
    assert_near(module(ids.numpy()), model(texts))
    assert not torch.allclose(module.train()(ids.numpy()), module.eval()(ids.numpy()))


def test_the_command_takes_a_vocabulary_from_the_assets(tmp_path, capsys, monkeypatch):
    (tmp_path / "words.txt").write_text("red\ngreen\nblue\n")
    index, model = tf.lookup.TextFileIndex, tf.Module()
    columns = tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    initializer = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), *columns)
    model.table, model.w = tf.lookup.StaticVocabularyTable(initializer, 2), weights(5, 3)

    def serve(word):
        return {"label": tf.gather(LABELS, tf.argmax(tf.gather(model.w, model.table[word]), 1))}

    model.f = tf.function(serve, [TEXTS])
    tf.saved_model.save(model, tmp_path / "saved")
    (tmp_path / "words.txt").unlink()
    np.savez(tmp_path / "sample.npz", word=["blue", "mauve", "red"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["", "convert", "saved", "out", "--sample", "sample.npz"])
    _main()
    printed = capsys.readouterr().out
    assert "takes   word: string [None]" in printed and "The results match" in printed
    [ids] = tf.saved_model.load("out/start")(["blue", "mauve", "red"]).values()
    assert_near(torch.tensor(ids.numpy()), model.table[tf.constant(["blue", "mauve", "red"])])
    assert (tmp_path / "out/end/saved_model.pb").exists()

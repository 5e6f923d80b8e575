"""Models as people have them: under any name, in archives, from either Keras, and from TF1."""

import gzip
import io
import json
import shutil
import tarfile
import tempfile
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from tests.helpers.convert.parity import assert_near
from torch_tfops import convert
from torch_tfops.convert._reading import archives

v1 = tf.compat.v1
X = torch.tensor([[1.0, -2.0]])

pytestmark = pytest.mark.filterwarnings("error:.*NOT compared", "ignore:.*HDF5 file")


@pytest.fixture(scope="module")
def keras_2():
    return pytest.importorskip("tf_keras")


def save_scaling(path, factor):
    model = tf.Module()
    model.factor = tf.Variable(factor, name="factor")
    model.call = tf.function(lambda x: {"y": x * model.factor}, [tf.TensorSpec([None, 2])])
    tf.saved_model.save(model, str(path))


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "model"
    for version in 9, 10:
        save_scaling(folder / str(version), float(version))
    return folder


def factor_of(path):
    return convert.from_saved_model(path)(X)["y"][0, 0].item()


def test_a_folder_of_versions_gives_the_highest(versions):
    assert (factor_of(versions), factor_of(versions / "9")) == (10, 9)
    assert factor_of(versions / "9" / "saved_model.pb") == 9


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar", "xztar"])
def test_an_archive_under_any_name(kind, versions, tmp_path, monkeypatch):
    packed = shutil.make_archive(tmp_path / "packed", kind, versions.parent)
    path = shutil.move(packed, tmp_path / "download")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert (factor_of(path), factor_of(path / "model" / "9")) == (10, 9)
    assert not list(scratch.rglob("*.pb"))
    path.write_bytes(path.read_bytes()[:700])
    with pytest.raises((ValueError, FileNotFoundError), match=r"damaged|has no saved_model"):
        factor_of(path)


def test_a_path_with_brackets(versions, tmp_path):
    assert factor_of(shutil.copytree(versions / "9", tmp_path / "model[1]")) == 9


def test_several_models_are_listed(versions, tmp_path):
    for name in "small", "large":
        shutil.copytree(versions / "9", tmp_path / name)
    with pytest.raises(ValueError, match=r"several models.*large.*small"):
        factor_of(tmp_path)


def write_tar(path, *entries):
    with tarfile.open(path, "w:gz") as archive:
        for name, link in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE if link else tarfile.REGTYPE, link
            archive.addfile(entry, io.BytesIO())


def test_nothing_in_an_archive_lands_outside(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    (outside := tmp_path / "outside").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    path = tmp_path / "model"
    for name in "../../outside/file", str(outside / "file"):
        write_tar(path, (name, ""))
        with pytest.raises(ValueError, match="lies outside"):
            factor_of(path)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, "")
        with pytest.raises(ValueError, match="lies outside"):
            factor_of(path)
    write_tar(path, ("link", str(outside)), ("link/file", ""))
    with pytest.raises(FileNotFoundError, match="has no saved_model"):
        factor_of(path)
    assert not list(outside.iterdir()) and not list(scratch.iterdir())


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_ENTRIES"])
@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_past_a_limit_is_refused(limit, kind, versions, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, limit, 3)
    with pytest.raises(ValueError, match="holds more than"):
        factor_of(shutil.make_archive(tmp_path / "packed", kind, versions))


def test_other_formats_are_named(tmp_path):
    helper = pytest.importorskip("onnx.helper")
    onnx = helper.make_model(helper.make_graph([helper.make_node("Relu", "x", "y")], "g", [], []))
    for content, message in [
        (onnx.SerializeToString(), "is an ONNX model"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "is a TFLite model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "is empty"),
        (keras.Sequential([keras.Input([1])]).to_json().encode(), "architecture in JSON"),
    ]:
        (tmp_path / "model.pb").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            convert.from_graph_def(tmp_path / "model.pb")
    (tmp_path / "model.pb").write_bytes(gzip.compress(b"model"))
    with pytest.raises(FileNotFoundError, match="is an archive inside a folder"):
        convert.from_graph_def(tmp_path)


def test_a_hub_model_with_no_signature(tmp_path):
    class Hub(tf.Module):
        def __init__(self):
            self.scale = tf.Variable([2.0, 3.0], name="scale")

        @tf.function
        def __call__(self, images, training=False):
            return images * self.scale + (100.0 if training else 0.0)

    model = Hub()
    for training in False, True:
        model.__call__.get_concrete_function(tf.TensorSpec([None, 2]), training)
    tf.saved_model.save(model, str(tmp_path / "hub"), signatures={})
    module = convert.from_saved_model(shutil.move(tmp_path / "hub", tmp_path / "hub[1]"))
    assert module(images=X).tolist() == [[2, -6]] and module.scale.requires_grad
    assert module.train()(X).tolist() == [[102, 94]]


def test_a_keras_2_model_with_no_signature(keras_2, tmp_path):
    layers = [keras_2.layers.Dense(2, name=name) for name in ("frozen", "free")]
    model = keras_2.Sequential([keras_2.Input([2]), *layers])
    layers[0].trainable = False
    model.save(tmp_path, signatures={})
    module = convert.from_saved_model(tmp_path)
    assert_near(module(X), model(X.numpy()))
    assert [name for name, _ in module.named_parameters()] == ["free.kernel", "free.bias"]


def doubling_graph():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 2], "x")
        tf.multiply(x, v1.placeholder_with_default(2.0, [], "factor"), "y")
    return graph


def test_a_graph_under_any_name(tmp_path):
    graph = doubling_graph()
    binary, text = graph.as_graph_def().SerializeToString(), str(graph.as_graph_def())
    for name, content in {
        "x.graphdef": binary,
        "text.pb": f"\n# by hand\n{text}".encode(),
        "X.PBTXT": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "binary.pbtxt": binary,
        ".meta": v1.MetaGraphDef(graph_def=graph.as_graph_def()).SerializeToString(),
        "graph.pb.gz": gzip.compress(binary),
    }.items():
        (tmp_path / name).write_bytes(content)
        assert convert.from_graph_def(tmp_path / name)(x=X).tolist() == [[2, -4]], name


def test_a_training_graph_without_names():
    with tf.Graph().as_default() as graph:
        x, labels = (v1.placeholder(tf.float32, [None, 2], name) for name in ("x", "labels"))
        hidden = tf.cond(x[0, 0] > 0, lambda: x * 2, lambda: x * 3)
        tf.tanh(hidden, "prediction")
        loss = tf.reduce_sum((hidden * v1.get_variable("w", []) - labels) ** 2)
        v1.summary.scalar("loss", loss)
        v1.train.AdamOptimizer().minimize(loss)
        v1.train.Saver()
        assert_near(convert.from_graph_def(graph)(X), torch.tanh(X * 2))
        tf.argmax(hidden, 1, name="class")
    with pytest.raises(ValueError, match=r"candidates are \['prediction', 'class'\].*'labels'"):
        convert.from_graph_def(graph)


def test_the_unused_values_of_loops_and_branches_are_not_outputs(keras_2):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, None, 2], "x")
        lengths = v1.placeholder(tf.int32, [None], "lengths")
        cell = keras_2.layers.SimpleRNNCell(2)
        rows, _ = v1.nn.dynamic_rnn(cell, x, lengths, dtype=tf.float32)
        used, _ = tf.cond(x[0, 0, 0] > 0, lambda: (rows, x), lambda: (-rows, -x))
        y = tf.tanh(used, "y")
        values = {x: np.ones([2, 3, 2], "float32"), lengths: [3, 1]}
        with v1.Session() as session, tempfile.TemporaryDirectory() as folder:
            session.run(v1.global_variables_initializer())
            v1.train.Saver().save(session, f"{folder}/model")
            found, wanted = convert.from_graph_def(folder)(*values.values()), session.run(y, values)
        tf.cond(x[0, 0, 0] > 0, lambda: x, lambda: -x, name="other")
    assert_near(found, wanted)
    with pytest.raises(ValueError, match=r"candidates are \['y', 'other/Identity'\]"):
        convert.from_graph_def(graph)


def test_an_input_pipeline_is_left_out():
    with tf.Graph().as_default() as graph:
        iterator = v1.data.Iterator.from_structure((tf.float32,) * 2, ([None, 2],) * 2)
        first, second = iterator.get_next()
        tf.subtract(v1.placeholder_with_default(first, [None, 2], "first"), second, "y")
    assert convert.from_graph_def(graph)(X, X * 3).tolist() == [[-2, 4]]


@pytest.mark.parametrize("version", [21, 22])
def test_an_old_placeholder_with_an_empty_shape(version):
    with tf.Graph().as_default() as graph:
        tf.negative(v1.placeholder(tf.float32, [], "x"))
    graph_def = graph.as_graph_def()
    graph_def.versions.producer = version
    module = convert.from_graph_def(graph_def)
    assert not graph_def.node[0].attr["shape"].shape.unknown_rank
    if version == 21:
        assert module(X).tolist() == [[-1, 2]]
    else:
        with pytest.raises(ValueError, match=r"must have shape \[\]"):
            module(X)


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_saver_that_renames(use_resource, tmp_path):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        a, b = (
            v1.Variable(x, name=n, use_resource=use_resource) for n, x in (("a", 2.0), ("b", 5.0))
        )
        tf.identity(v1.placeholder(tf.float32, [None, 2], "x") * a + b, "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver({"b": a, "a": b}).save(session, str(tmp_path / "run" / "model"), 7)
    folder = shutil.move(tmp_path / "run", tmp_path / "moved [1]")
    for source in graph, graph.as_graph_def(), folder / "model-7.meta":
        assert convert.from_graph_def(source, checkpoint=folder)(X).tolist() == [[7, 1]]
    for source in folder, folder / "model-7", folder / "model-7.index":
        assert convert.from_graph_def(source)(X).tolist() == [[7, 1]]
    with graph.as_default():
        v1.train.Saver()
    with pytest.raises(ValueError, match=r"Savers restore '.' from any of"):
        convert.from_graph_def(graph, checkpoint=folder)


def save_with_init_op(path, make_init_op, key="main_op"):
    with tf.Graph().as_default(), v1.Session() as session:
        x, scale = v1.placeholder(tf.float32, [None, 2]), v1.Variable(2.0, name="scale")
        shift = v1.Variable(0.0, False, [v1.GraphKeys.LOCAL_VARIABLES], name="shift")
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": x * scale + shift})
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        options = {key: make_init_op(scale, shift)}
        builder.add_meta_graph_and_variables(session, ["serve"], {"only": signature}, **options)
        builder.save()


@pytest.mark.parametrize("key", ["main_op", "legacy_init_op"])
def test_the_init_op_sets_variables(key, tmp_path):
    def init_op(scale, shift):
        written = tf.io.write_file(str(tmp_path / "written"), "")
        return tf.group(scale.assign(scale * 5), shift.assign(1.0), written)

    save_with_init_op(tmp_path / "saved", init_op, key)
    module = convert.from_saved_model(tmp_path / "saved")
    assert module(X)["y"].tolist() == [[11, -19]]
    assert [name for name, _ in module.named_parameters()] == ["scale"]
    assert not (tmp_path / "written").exists()


def test_an_init_op_that_reads_a_file_is_refused(tmp_path):
    def init_op(scale, shift):
        return shift.assign(tf.strings.to_number(tf.io.read_file(str(tmp_path / "number")))).op

    save_with_init_op(tmp_path / "saved", init_op)
    with pytest.raises(NotImplementedError, match=r"init op .* \['ReadFile'\]"):
        convert.from_saved_model(tmp_path / "saved")


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_each_keras_loads_its_own_files(suffix, keras_2, tmp_path):
    for library, at_2 in (keras_2, 0.9), (keras, 5 / 6):
        layers = [library.Input([1]), library.layers.Activation("hard_sigmoid")]
        library.Sequential(layers).save(tmp_path / f"model{suffix}")
        path = shutil.move(tmp_path / f"model{suffix}", tmp_path / "model [1].bin")
        assert convert.from_keras(path)([[2.0]]).item() == pytest.approx(at_2)


def test_layers_that_keras_3_cannot_load(keras_2, tmp_path):
    layers = keras_2.layers
    stack = layers.DepthwiseConv2D(2), layers.SeparableConv2D(3, 2), layers.Conv2DTranspose(2, 2)
    model = keras_2.Sequential(
        [keras_2.Input([4, 4, 2]), *stack, layers.Reshape([3, 6]), layers.LSTM(2)]
    )
    model.save(tmp_path / "model.h5")
    x = torch.randn(2, 4, 4, 2)
    assert_near(convert.from_keras(tmp_path / "model.h5", check=False)(x), model(x.numpy()))


def test_an_embedding_of_keras_2_0(keras_2, tmp_path):
    model = keras_2.Sequential([keras_2.layers.Embedding(9, 2, input_length=2)])
    model.save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"] = config["config"]["layers"][1:]
        config["config"][0]["config"]["dtype"] = "int32"
        file.attrs.update(model_config=json.dumps(config), keras_version=np.bytes_("2.0.2"))
    assert_near(convert.from_keras(tmp_path / "model.h5")([[3, 8]]), model(np.array([[3, 8]])))


def test_weights_in_another_file_are_not_read(keras_2, tmp_path):
    path, other = tmp_path / "model.h5", tmp_path / "other"
    other.write_bytes(bytes(4))
    keras_2.Sequential([keras_2.Input([1]), keras_2.layers.Dense(1, name="a")]).save(path)
    with h5py.File(path, "r+") as file:
        del file["model_weights/a/a/bias:0"]
        file.create_dataset("model_weights/a/a/bias:0", [1], "f4", external=[(str(other), 0, 4)])
    with pytest.raises(ValueError, match="lies in another file"):
        convert.from_keras(path)


CODE = """
import {library} as keras
from numpy import tanh

class Triple(keras.layers.Layer):
    def call(self, x):
        return x * 3

def build_model():
    dense = keras.layers.Dense(1, "tanh", kernel_initializer="zeros")
    return keras.Sequential([keras.Input([2]), Triple(), dense])
"""


@pytest.mark.parametrize(
    ("library", "name"),
    [
        *(("tf_keras", name) for name in ("a.h5", "a.keras", "weights.h5", "weights.ckpt")),
        *(("keras", name) for name in ("a.h5", "a.keras", "a.weights.h5")),
    ],
)
def test_the_users_own_code(library, name, command, keras_2, tmp_path):
    other = "keras" if library == "tf_keras" else "tf_keras"
    for file, source in ("own.py", library), ("other.py", other):
        (tmp_path / file).write_text(CODE.format(library=source))
    exec(CODE.format(library=library), names := {"__name__": "training_script"})
    model = names["build_model"]()
    model.set_weights([np.array([[0.1], [0.2]]), np.array([0.5])])
    (model.save_weights if "weights" in name else model.save)(str(tmp_path / name))
    assert "--code" in command(name, "out")[1]
    if name != "a.weights.h5":  # which does not say who wrote it
        assert f"use `import {library}" in command(name, "out", "--code", "other.py")[1]
    assert command(name, "out", "--code", "own.py")[1] is None
    module = convert.ConvertedModule((tmp_path / "out/model.py").read_text())
    module.load_state_dict(torch.load(tmp_path / "out/state_dict.pt"))
    assert module(X).item() == pytest.approx(np.tanh(-0.4))


SUBCLASS = """
import keras, tensorflow as tf

class Net(keras.Model):
    def call(self, x):
        return x * 3
"""


def test_a_subclassed_model_in_an_archive(command, tmp_path):
    exec(SUBCLASS, names := {"__name__": "training_script"})
    (tmp_path / "run").mkdir()
    (model := names["Net"]())(X.numpy())
    model.save(tmp_path / "run/net.keras")
    (tmp_path / "run/data.zip").write_bytes(b"PK\x03\x04 was cut short")
    shutil.make_archive(tmp_path / "run", "tar", tmp_path / "run")
    (tmp_path / "net.py").write_text(SUBCLASS)
    assert "input_signature" in command("run.tar", "out", "--code", "net.py")[1]
    (tmp_path / "net.py").write_text(f"{SUBCLASS}input_signature = [tf.TensorSpec([None, 2])]")
    assert "The results match" in command("run.tar", "out", "--code", "net.py")[0]


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_stored_code_runs_only_if_the_user_says_so(library, suffix, tmp_path, capsys):
    library, path = pytest.importorskip(library), tmp_path / f"model{suffix}"
    layer = library.layers.Lambda(lambda x: print("it ran") or x * 2, name="twice")
    library.Sequential([library.Input([2]), library.Sequential([layer])]).save(path)
    capsys.readouterr()
    with pytest.raises(ValueError, match="holds Python code, in the Lambda layer 'twice'"):
        convert.from_keras(path)
    replaced = convert.from_keras(path, custom_objects={"twice": lambda x: x + x + 1})
    assert replaced(X).tolist() == [[3, -3]] and "it ran" not in capsys.readouterr().out
    assert convert.from_keras(path, trust_code=True)(X).tolist() == [[2, -4]]

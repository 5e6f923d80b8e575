"""The four loaders: signatures, variables, later inputs, and what they refuse."""

import collections
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from tests.helpers.convert.parity import assert_near, assert_same_model, converted, traced
from torch_tfops import convert
from torch_tfops.convert._table import TABLE

v1 = tf.compat.v1
VECTOR = tf.TensorSpec([None])
SLOPE = 3.0


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Variables that share a name, and two signatures."""
    model, path = tf.Module(), tmp_path_factory.mktemp("saved")
    model.first, model.second = tf.Variable([2.0], name="w"), tf.Variable([3.0], name="w")
    model.fixed = tf.Variable(5.0, trainable=False, name="scope/fixed")
    both = tf.function(lambda b, a: {"y": a * model.first + b * model.second + model.fixed})
    text = tf.function(lambda text: {"y": tf.strings.to_number(text, name="number") * model.first})
    signatures = {
        "serving_default": both.get_concrete_function(VECTOR, VECTOR),
        "text": text.get_concrete_function(tf.TensorSpec([None], tf.string)),
    }
    tf.saved_model.save(model, path, signatures)
    return path


def test_a_saved_model(saved):
    module = convert.from_saved_model(saved)
    a, b = torch.ones(2), torch.full([2], 10.0)
    assert module(a, b)["y"].tolist() == module(b=b, a=a)["y"].tolist() == [37, 37]
    assert [name for name, _ in module.named_parameters()] == ["w", "w_1"]
    assert module.scope.fixed.item() == 5 and not module.scope.fixed.requires_grad


def test_a_later_tensor_as_the_input(saved):
    with pytest.warns(UserWarning, match=r"works on strings(.|\n)*'number:0'"):
        assert convert.from_saved_model(saved, "text")([1.0, 4.0])["y"].tolist() == [2, 8]
    module = convert.from_saved_model(saved, "text", inputs=["number:0"])
    assert module([1.0, 4.0])["y"].tolist() == [2, 8]


@pytest.mark.parametrize("save", [keras.Model.export, tf.saved_model.save])
def test_an_exported_keras_model(save, tmp_path):
    layers = keras.layers.Dense(2, name="dense"), keras.layers.BatchNormalization(name="norm")
    model = keras.Sequential([keras.Input([3]), *layers], name="net")
    save(model, tmp_path)
    module, x = convert.from_saved_model(tmp_path), torch.randn(4, 3)
    assert_near(module(x)["output_0"], model(x.numpy()))
    assert {name for name, _ in module.named_parameters()} == {
        x.path.replace("/", ".") for x in model.trainable_variables
    }


def test_bad_saved_models(saved, tmp_path):
    def refusal(path, *args):
        with pytest.raises((ValueError, FileNotFoundError)) as error:
            convert.from_saved_model(path, *args)
        return str(error.value)

    assert "no SavedModel or other model at" in refusal(tmp_path / "absent")
    assert "has no saved_model.pb" in refusal(tmp_path)
    assert "no signature 'other'; it has ['serving_default', 'text']" in refusal(saved, "other")
    keras.Sequential([keras.Input([3])]).save(tmp_path / "model.keras")
    assert "is a Keras model. Pass it to from_keras" in refusal(tmp_path / "model.keras")
    whole, file = (saved / "saved_model.pb").read_bytes(), tmp_path / "saved_model.pb"
    for content in whole[: len(whole) // 2], b"", b"\x89PNG\r\n":
        file.write_bytes(content)
        assert "or is not a SavedModel" in refusal(tmp_path)
    file.write_bytes(whole)
    assert "missing or damaged" in refusal(tmp_path)
    (tmp_path / "variables").mkdir()
    for part in (saved / "variables").iterdir():
        (tmp_path / "variables" / part.name).write_bytes(
            part.read_bytes()[: 9 if "data" in part.name else None]
        )
    assert "missing or damaged" in refusal(tmp_path)


@pytest.mark.parametrize("use_resource", [False, True])
def test_tf1_variables_and_checkpoints(use_resource, tmp_path):
    prefix, x = str(tmp_path / "model"), torch.randn(3, 4)
    with tf.Graph().as_default() as graph, v1.Session() as session:
        fed = v1.placeholder(tf.float32, [None, 4], "x")
        with v1.variable_scope("layer", use_resource=use_resource):
            kernel = v1.get_variable("kernel", [4, 2], partitioner=v1.fixed_size_partitioner(2))
            mean = v1.get_variable("moving_mean", [2], trainable=False)
        y = tf.identity(fed @ kernel - mean, "y")
        with tf.control_dependencies([y]):
            update = tf.group(mean.assign_sub((mean - tf.reduce_mean(y, 0)) * 0.1), name="update")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, prefix)
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": fed}, {"y": y})
        wanted = session.run(y, {fed: x.numpy()})
        session.run(update, {fed: x.numpy()})
        moved = session.run(mean)

    modules = [
        convert.from_graph_def(f"{prefix}.meta", "x", {"y": "y"}, checkpoint=tmp_path),
        convert.from_graph_def(f"{prefix}.meta", "x", {"y": "y"}, checkpoint=f"{prefix}.index"),
        convert.from_saved_model(tmp_path / "saved"),
        convert.from_graph_def(
            f"{prefix}.meta", "x", {"y": "y:0"}, checkpoint=prefix, updates=["update"]
        ),
    ]
    for module in modules:
        assert_near(module(x=x)["y"], wanted)
        assert [name for name, _ in module.named_parameters()] == [
            f"layer.kernel.part_{i}" for i in (0, 1)
        ]
    assert_near(modules[-1].layer.moving_mean, moved)
    with pytest.raises(NotImplementedError, match="pass a checkpoint"):
        convert.from_graph_def(graph.as_graph_def(), "x", "y")


def test_graph_defs(tmp_path):
    with tf.Graph().as_default() as graph:
        scale = v1.placeholder_with_default(2.0, [], "scale")
        first, second = tf.split(v1.placeholder(tf.float32, None, "in/put"), 2, name="split")
        tf.multiply(first - second, scale, "y")
    for name, as_text in ("graph.pb", False), ("graph.pbtxt", True):
        path = tf.io.write_graph(graph, str(tmp_path), name, as_text)
        assert convert.from_graph_def(path, "in/put", "y")(in_put=[5.0, 1.0]).tolist() == [8]
    names = {"a": "split", "b": "split:1", "by": "scale"}
    [y] = convert.from_graph_def(graph, names, ["y"])(a=[5.0], b=[1.0], by=3)
    assert y.tolist() == [12]
    for inputs, outputs, message in [
        ("in/put", "z", "no node named 'z'"),
        ("in/put", "y:1", "no output 1"),
        ("x", "y", "'x' is not a tensor"),
        ([], "y", "not among the inputs"),
        ("in/put", [], "at least one"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=message):
            convert.from_graph_def(graph, inputs, outputs)
    with pytest.raises(ValueError, match="or is not a SavedModel, a Keras model, a graph"):
        convert.from_graph_def(__file__, "x", "y")


def test_the_structure_of_a_function():
    Pair = collections.namedtuple("Pair", ["low", "high"])

    def function(z, nest, flag=False, *, b, a):
        return {
            "pair": Pair(z - nest["p"], [nest["q"][1] * a]),
            "none": None,
            "b": b if flag else -b,
        }

    nest = {"q": (VECTOR, VECTOR), "p": VECTOR}
    module = convert.from_function(
        tf.function(function).get_concrete_function(VECTOR, nest, True, b=VECTOR, a=VECTOR)
    )
    result = module([9.0], {"p": [1.0], "q": ([0.0], [2.0])}, a=np.array([3.0]), b=[4.0])
    assert (result["pair"].low.item(), result["pair"].high[0].item()) == (8, 6)
    assert (result["none"], result["b"].item()) == (None, 4)


def test_sparse_arguments():
    function = tf.function(lambda x: tf.sparse.to_dense(x * 2), [tf.SparseTensorSpec([None, 2])])
    module, dense = convert.from_function(function), torch.tensor([[0, 1.0], [3, 0]])
    for x in dense, dense.to_sparse(), dense.to_sparse_csr():
        assert torch.equal(module(x), dense * 2)
    assert torch.equal(module((dense.nonzero(), [1.0, 3.0], [2, 2])), dense * 2)


def test_a_ragged_input_of_keras():
    layers = keras.layers.Lambda(lambda x: tf.reduce_mean(x, 1), (2,)), keras.layers.Dense(3)
    model = keras.Sequential([keras.Input([None, 2], ragged=True), *layers])
    parts = np.random.rand(4, 2).astype("float32"), [0, 1, 4]
    assert_near(convert.from_keras(model)(parts), model(tf.RaggedTensor.from_row_splits(*parts)))


def test_keras_models_with_named_inputs_and_without_any():
    inputs = {name: keras.Input([1], name=name) for name in ("b", "a")}
    model = keras.Model(inputs, {"y": inputs["a"] - inputs["b"]})
    assert convert.from_keras(model)(a=[[3.0]], b=[[1.0]])["y"].item() == 2
    model = keras.Model([inputs["b"], inputs["a"]], inputs["a"] - inputs["b"])
    assert convert.from_keras(model)([[1.0]], a=[[3.0]]).item() == 2

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.frozen = keras.layers.Dense(2), keras.layers.Dense(2, trainable=False)

        def call(self, x):
            return self.frozen(self.dense(x))

    model, x = Subclassed(), torch.randn(2, 3)
    with pytest.raises(ValueError, match="input_signature"):
        convert.from_keras(model)
    with pytest.raises(TypeError, match=r"must hold tf\.TensorSpecs"):
        convert.from_keras(model, input_signature=[(None, 3)])
    module = convert.from_keras(model, input_signature=[tf.TensorSpec([None, 3])])
    assert_same_model(model, [x], module=module)


def test_inputs_are_checked():
    module = convert.from_function(
        tf.function(lambda ids: ids + 1, [tf.TensorSpec([None, 2], tf.int32)])
    )
    assert module(torch.ones(1, 2, dtype=torch.int64)).dtype == torch.int32
    assert module(np.array([[1, 2]])[:, ::-1]).tolist() == [[3, 2]]
    with pytest.raises(ValueError, match=r"ids must have shape \[None, 2\], got \[1, 3\]"):
        module([[1, 2, 3]])
    with pytest.raises(TypeError, match=r"ids must have dtype torch\.int32"):
        module([[1.5, 2]])
    with pytest.raises(ValueError, match=r"ids has a value that does not fit in torch\.int32"):
        module([[1, 2**31]])
    with pytest.raises(TypeError, match="concrete function"):
        convert.from_function(tf.function(tf.abs))


def test_all_that_is_unsupported_is_listed_and_never_run(tmp_path):
    calls = []

    def function(x):
        tf.io.write_file(str(tmp_path / "written"), "text", name="write")
        size = tf.strings.to_number(tf.io.read_file(str(tmp_path), name="read"), tf.int32)
        y = tf.numpy_function(calls.append, [tf.reshape(x, [size])], tf.float32, name="callback")
        y = tf.cond(x[0] > 0, lambda: tf.math.zeta(x, y, name="zeta"), lambda: x)
        return tf.raw_ops.Cast(x=y, DstT=tf.bfloat16, Truncate=True, name="cut")

    with pytest.raises(NotImplementedError) as error:
        converted(function, [torch.ones(1)])
    for part in [
        "WriteFile (file access), at 'write'",
        "ReadFile (file access), at 'read'",
        "PyFunc (a Python callback), at 'callback'",
        "Zeta (no entry in the table), at 'cond/zeta'",
        "Cast (the attribute Truncate=True), at 'cut'",
    ]:
        assert part in str(error.value)
    assert not calls and not list(tmp_path.iterdir())


def test_an_attribute_from_a_later_tensorflow_is_refused():
    graph = traced(lambda x: tf.sin(x, "y"), [torch.ones(1)]).graph.as_graph_def()
    graph.node[1].attr["in_degrees"].b = True
    with pytest.raises(NotImplementedError, match="in_degrees=True"):
        convert.from_graph_def(graph, graph.node[0].name, "y")


def scaled(x):
    return x * SLOPE * math.pi


def test_registered_ops(monkeypatch):
    for name in "Zeta", "Mine":
        monkeypatch.setitem(TABLE, name, None)  # so that they are removed afterwards

    @convert.register("Zeta")
    def zeta(x, q):
        return torch.special.zeta(x, q)

    x = torch.rand(3) + 2
    assert_near(converted(tf.math.zeta, [x, x])(x, x), tf.math.zeta(x, x))

    @convert.register("Mine")
    def mine(x, count: int, *, shift):
        return scaled(x) + shift, x.repeat(count) if x.ndim == 1 else None

    graph = traced(lambda x: tf.tile(x, [2], "y"), [x]).graph.as_graph_def()
    [node] = (node for node in graph.node if node.name == "y")
    node.op = "Mine"
    node.attr.clear()
    node.attr["shift"].f = 0.5
    module = convert.from_graph_def(graph, graph.node[0].name, ["y", "y:1"], check=False)
    assert_near(module(x)[0], x * 3 * math.pi + 0.5)
    assert module(x)[1].shape == (6,)
    assert __name__ not in module.source

    convert.register("Mine")(lambda x, count, *, shift: x)
    with pytest.raises(TypeError, match="Write it with def"):
        convert.from_graph_def(graph, graph.node[0].name, "y")

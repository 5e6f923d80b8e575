"""A converted module is an ordinary one, needs no TensorFlow, and its source is safe to keep."""

import ast
import copy
import doctest
import io
import pickletools
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.export import Dim
from torch.testing import assert_close

from tests.helpers.convert import models
from tests.helpers.convert.parity import assert_near, converted
from torch_tfops import convert
from torch_tfops.convert._table import TABLE

SLOW = pytest.mark.exhaustive


@pytest.fixture(
    scope="module", params=[models.residual, models.u_net, models.lstm, models.transformer]
)
def small(request):
    model, batches = models.build(request.param, keras)
    return convert.from_keras(model), *(tuple(batch) for batch in batches)


def results_and_gradients(module, inputs):
    result = module(*inputs)
    return result, torch.autograd.grad(result.sin().sum(), list(module.parameters()))


def test_it_copies_and_moves(small):
    module, inputs, _ = small
    wide = copy.deepcopy(module).double()
    assert isinstance(wide, convert.ConvertedModule) and wide.source == module.source
    assert_close(wide(*inputs), module(*inputs).double(), rtol=1e-4, atol=1e-5)
    assert wide.to("meta")(*(x.to("meta") for x in inputs)).is_meta


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-5), ("float16", 1e-2)])
def test_a_model_in_another_dtype_moves_to_float32(dtype, tolerance):
    model = keras.Sequential(
        [
            keras.Input([4, 3], dtype=dtype),
            keras.layers.Conv1D(2, 2, activation="tanh", dtype=dtype),
        ]
    )
    module, x = convert.from_keras(model), torch.randn(2, 4, 3)
    wanted = model(x.numpy().astype(dtype))
    assert_near(module(x), wanted, tolerance)
    assert_near(module.float()(x), tf.cast(wanted, tf.float32), tolerance)


def test_gradients_of_each_example(small):
    module, [x], _ = small
    parameters = dict(module.named_parameters())

    def loss(parameters, example):
        return torch.func.functional_call(module, parameters, example[None]).sin().sum()

    found = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    wanted = results_and_gradients(module, [x[-1:]])[1]
    assert_close([each[-1] for each in found.values()], list(wanted), rtol=1e-4, atol=1e-5)


@SLOW
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_whole(small, backend):
    module, *batches = small
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    for inputs in batches[: 1 if backend == "inductor" else 2]:
        found, wanted = (results_and_gradients(x, inputs) for x in (compiled, module))
        assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@SLOW
def test_it_exports_with_free_sizes(small):
    module, first, second = small
    free = dict.fromkeys(range(min(first[0].ndim, 3)), Dim.AUTO)
    program = torch.export.export(module, first, dynamic_shapes=[free])
    assert_close(program.module()(*second), module(*second))


def test_a_training_step_compiles_and_exports():
    layers = keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Flatten()
    model = keras.Sequential([keras.Input([2, 3]), *layers])
    module, x = convert.from_keras(model, training=True), torch.randn(5, 2, 3)
    compiled = torch.compile(copy.deepcopy(module), fullgraph=True, backend="aot_eager")
    exported = torch.export.export(
        copy.deepcopy(module), (x[:3],), dynamic_shapes=[{0: Dim.DYNAMIC}]
    ).module()
    assert_close(results_and_gradients(compiled, [x]), wanted := results_and_gradients(module, [x]))
    assert_close(exported(x), wanted[0])
    for other in compiled._orig_mod, exported:
        assert_close(
            {key: other.state_dict()[key] for key in module.state_dict()}, module.state_dict()
        )


WITHOUT_TENSORFLOW = """
import runpy, sys, torch
sys.modules["tensorflow"] = sys.modules["keras"] = None
written = runpy.run_path("out/model.py")["Model"]()
written.load_state_dict(torch.load("out/state_dict.pt"))
assert "torch_tfops.convert" not in sys.modules
module, x, y = torch.load("pickled.pt", weights_only=False)
torch.testing.assert_close([written(x), module(x)], [y, y])
"""


def test_what_users_keep_runs_without_tensorflow(command, tmp_path):
    model, [[x], _] = models.build(models.residual, keras)
    model.save(tmp_path / "model.keras")
    printed, failure = command("model.keras", "out")
    assert failure is None and "Translating" in printed and "The results match" in printed
    assert "may hold your edits" in command("model.keras", "out")[1]
    module = convert.from_keras(model)
    torch.save((module, x, module(x)), tmp_path / "pickled.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_TENSORFLOW], cwd=tmp_path, check=True)


def test_a_pickle_names_one_class_of_ours():
    module = converted(tf.sin, [torch.ones(1)])
    torch.save(module, file := io.BytesIO(), pickle_protocol=2)
    data = torch._C.PyTorchFileReader(io.BytesIO(file.getvalue())).get_record("data.pkl")
    names = {x for code, x, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert {x for x in names if "tfops" in x} == {"torch_tfops.convert ConvertedModule"}


def save(path, function, *specs):
    model = tf.Module()
    model.weight = tf.Variable(2.0)
    model.call = tf.function(lambda *xs: function(model.weight, *xs), specs)
    tf.saved_model.save(model, path)


def test_the_command_names_the_first_node_that_differs(command, tmp_path, monkeypatch):
    def function(weight, x):
        step = lambda total, row: tf.cos(total + row * weight, "culprit")  # noqa: E731
        return tf.exp(tf.scan(step, tf.nn.dropout(tf.sin(x), 0.5)))

    save(tmp_path / "saved", function, tf.TensorSpec([None, None]))
    assert command("saved", "right")[1] is None
    monkeypatch.setitem(TABLE, "Cos", TABLE["Cos"])
    (tmp_path / "ops.py").write_text(
        "from torch_tfops import convert\n"
        "@convert.register('Cos')\ndef cos(x):\n    return x.sin()\n"
    )
    assert (
        "differs is 'scan/while/culprit' (Cos)" in command("saved", "wrong", "--ops", "ops.py")[1]
    )


def test_the_command_writes_nothing_for_a_bad_model(command, tmp_path):
    save(tmp_path / "saved", tf.math.igamma, tf.TensorSpec([2]))
    assert "Igamma" in command("saved", "out")[1]
    assert "no SavedModel" in command("absent", "out")[1]
    keras.Sequential([keras.Input([3])]).save(file := tmp_path / "broken.keras")
    for content in file.read_bytes().replace(b"InputLayer", b"InputLayor"), b"text":
        file.write_bytes(content)
        assert "damaged" in command("broken.keras", "out")[1]
    assert not (tmp_path / "out").exists()


def test_the_command_lists_custom_gradients(command, tmp_path):
    def function(weight, x):
        with tf.name_scope("reverse"):
            return tf.custom_gradient(lambda y: (tf.sin(y), tf.negative))(x * weight)

    save(tmp_path / "saved", function, tf.TensorSpec([None]))
    printed, failure = command("saved", "first")
    assert failure is None and "custom gradients: 'reverse/IdentityN'" in printed
    printed, failure = command("saved", "second", "--true-gradients")
    assert failure is None and "Their forward ops are differentiated" in printed
    assert "for inference only" in command("saved", "third", "--training")[1]


def test_the_command_takes_a_sample(command, tmp_path):
    with tf.Graph().as_default() as graph:
        tf.reshape(tf.compat.v1.placeholder(tf.float32, [None], "x"), [7], "y")
    tf.io.write_graph(graph, str(tmp_path), "graph.pb", False)
    options = "--inputs", "x", "--outputs", "y"
    printed, failure = command("graph.pb", "first", *options)
    assert "unchecked" in failure and "the requested shape has 7" in printed
    np.save(tmp_path / "array.npy", np.ones(7))
    (tmp_path / "cut.npz").write_bytes(b"PK\x03\x04")
    for name in "array.npy", "cut.npz":
        assert "not from numpy.savez" in command("graph.pb", "out", *options, "--sample", name)[1]
    np.savez(tmp_path / "sample.npz", x=np.ones(7))
    assert command("graph.pb", "second", *options, "--sample", "sample.npz")[1] is None


def test_the_command_takes_a_keras_folder_and_a_sparse_sample(command, tmp_path):
    model = keras.Sequential([keras.Input([3], sparse=True, name="x"), keras.layers.Dense(2)])
    model.save(tmp_path / "folder", zipped=False)
    np.savez(tmp_path / "sample.npz", **{"x.0": [[0, 2]], "x.1": [5.0], "x.2": [2, 3]})
    assert command("folder", "out", "--sample", "sample.npz")[1] is None


@pytest.mark.parametrize(
    "text",
    [
        "a\nraise SystemExit",
        "'); raise SystemExit #",
        '"""',
        "class",
        "forward",
        "__x",
        "torch",
        "x0",
        "é\r\0",
    ],
)
def test_names_stay_text(text, tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2], "x")
        tf.debugging.check_numerics(x * [1.0, 2.0] + tf.range(20.0)[3:5], text, "y")
    graph = graph.as_graph_def()
    for node in graph.node:
        node.name = text + node.name
        node.input[:] = [text + name for name in node.input]
    module = convert.from_graph_def(graph, {text: f"{text}x"}, {text: f"{text}y"})
    assert module([1.0, 1.0])[text].tolist() == [4, 6]
    names = {node.id for node in ast.walk(ast.parse(module.source)) if isinstance(node, ast.Name)}
    assert module.source.isascii() and "SystemExit" not in names

    weight = tf.Variable(2.0)
    weight._handle_name = text
    module = converted(lambda x: x * weight, [torch.ones(1)])
    (tmp_path / "model.py").write_text(module.source)
    written = runpy.run_path(tmp_path / "model.py")["Model"]()
    written.load_state_dict(module.state_dict())
    assert_near(written([3.0]), [6.0])


@pytest.mark.parametrize("name", convert.__all__)
def test_docstrings(name, monkeypatch):
    monkeypatch.setitem(TABLE, "BesselJ0", None)
    names = {"torch": torch, "convert": convert}
    test = doctest.DocTestParser().get_doctest(getattr(convert, name).__doc__, names, name, name, 0)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted and not result.failed

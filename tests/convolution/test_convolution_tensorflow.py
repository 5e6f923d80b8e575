"""The convolutions beside TensorFlow's, and the port of InceptionV3 beside Keras's."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops

tf = pytest.importorskip("tensorflow")

from tests.helpers.tensorflow_parity import assert_matches_tensorflow  # noqa: E402

EXPLICIT = [[0, 0], [3, 1], [0, 2], [0, 0]]

# The name, both shapes, strides, padding, dilations, and whether TensorFlow has the gradient.
CASES = [
    ("conv1d", (2, 8, 3), (3, 3, 4), 2, "SAME", None, True),
    ("conv1d", (2, 3, 9, 3), (4, 3, 1), [1, 3, 1], "VALID", None, True),
    ("conv1d", (2, 8, 4), (2, 2, 6), 1, "SAME", 3, False),
    ("conv2d", (2, 8, 7, 3), (3, 3, 3, 4), 2, "SAME", None, True),
    ("conv2d", (2, 8, 7, 3), (4, 2, 3, 4), 1, "SAME", None, True),
    ("conv2d", (2, 8, 9, 3), (1, 2, 3, 4), [4, 3], "SAME", None, True),
    ("conv2d", (1, 2, 3, 3), (7, 6, 3, 2), [1, 2, 1, 1], "SAME", None, True),
    ("conv2d", (2, 2, 8, 7, 3), (3, 2, 3, 4), [2, 3], "VALID", None, True),
    ("conv2d", (2, 5, 6, 3), (2, 3, 3, 4), 2, EXPLICIT, None, True),
    ("conv2d", (2, 8, 7, 3), (3, 2, 3, 4), 2, "SAME", [2, 3], False),
    ("conv2d", (2, 8, 7, 6), (3, 3, 2, 9), 2, "SAME", None, False),
    ("conv3d", (2, 4, 5, 6, 2), (3, 2, 3, 2, 3), [1, 2, 1, 2, 1], "SAME", None, True),
    ("conv3d", (2, 2, 4, 5, 6, 2), (2, 2, 3, 2, 3), [1, 1, 2, 3, 1], "VALID", None, True),
    ("depthwise_conv2d", (2, 8, 7, 3), (3, 3, 3, 2), [1, 2, 2, 1], "SAME", None, True),
    ("depthwise_conv2d", (2, 8, 7, 3), (2, 3, 3, 1), [1, 1, 1, 1], "SAME", [3, 2], True),
    ("depthwise_conv2d", (2, 5, 6, 3), (2, 3, 3, 2), [1, 2, 2, 1], EXPLICIT, None, True),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, dtype):
    name, *shapes, strides, padding, dilations, has_gradient = case
    args = [torch.randn(shape, dtype=dtype) / 2 for shape in shapes]

    def call(module):
        return lambda *args: getattr(module, name)(*args, strides, padding, dilations=dilations)

    assert_matches_tensorflow(call(tfops), call(tf.nn), args, has_gradient)


@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c[0] != "depthwise_conv2d" and len(c[1]) == len(c[2]) and c[-1]],
    ids=str,
)
def test_transposed_values_and_gradients(case):
    name, shape, filter_shape, strides, padding, _, _ = case
    filters = torch.randn(filter_shape, dtype=torch.float64)
    x = getattr(tfops, name)(torch.randn(shape, dtype=torch.float64), filters, strides, padding)

    def call(module):
        return lambda *args: getattr(module, f"{name}_transpose")(*args, shape, strides, padding)

    assert_matches_tensorflow(call(tfops), call(tf.nn), [x, filters])


def test_int32_wraps_alike():
    args = [torch.randint(2**20, shape).int() for shape in [(1, 4, 4, 2), (3, 3, 2, 2)]]
    assert_matches_tensorflow(
        lambda *args: tfops.conv2d(*args, 2, "SAME"),
        lambda *args: tf.nn.conv2d(*args, 2, "SAME"),
        args,
    )


@pytest.mark.parametrize("name", sorted({*tfops.convolution.__all__} - {"arrange_filters"}))
def test_signatures(name):
    ours, theirs = (
        [(key, value.default) for key, value in inspect.signature(function).parameters.items()]
        for function in (getattr(tfops, name), getattr(tf.nn, name))
    )
    assert (ours[:-1], ours[-1], theirs[-1]) == (theirs[:-1], ("bias", None), ("name", None))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    module = importlib.import_module("inception")
    yield module
    module.keras.config.set_dtype_policy("float32")
    module.keras.config.set_floatx("float32")


@pytest.mark.parametrize(
    "options",
    [["--size=107"], pytest.param(["--compile"], marks=pytest.mark.exhaustive)],
    ids=["small", "full"],
)
def test_inception_matches_keras(example, options, capsys):
    example.main(options)
    output = capsys.readouterr().out
    rows = re.findall(r"(float\d+).*error (\S+), largest value (\S+)", output)
    assert len(rows) == 2 + ("--compile" in options)
    for dtype, error, largest in rows:
        assert float(error) <= {"float32": 1e-3, "float64": 1e-6}[dtype]
        assert 0.1 < float(largest) < 100
    assert float(re.search(r"differ by up to (\S+)", output)[1]) > 0.1


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_the_start_of_inception_compiles(example, backend):
    model = torch.nn.Sequential(example.stem(), example.block_35x35(192, 32)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    images = torch.randn(2, 40, 40, 3)
    with torch.no_grad():
        assert_close(torch.compile(model, fullgraph=True, backend=backend)(images), model(images))

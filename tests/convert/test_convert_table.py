"""Each op of the table gives TensorFlow's results and gradients."""

import functools

import pytest
import tensorflow as tf
import torch

from tests.helpers.convert.cases import CASES
from tests.helpers.convert.parity import (
    assert_near,
    assert_same_function,
    converted,
    fixed_spec,
    free_spec,
    traced,
)
from tests.helpers.tensorflow_parity import to_tensorflow
from torch_tfops import convert
from torch_tfops.convert._table import TABLE


@functools.cache
def as_graph(name, spec=None):
    function, inputs, _, is_free = CASES[name]
    return traced(function, inputs, spec or (free_spec if is_free else fixed_spec))


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name):
    _, inputs, gradients, _ = CASES[name]
    graph = as_graph(name)
    assert_same_function(
        convert.from_function(graph, check=False), graph, inputs, None, 2e-5, gradients
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_with_fixed_sizes(name):
    _, inputs, gradients, _ = CASES[name]
    graph = as_graph(name, fixed_spec)
    assert_same_function(
        convert.from_function(graph, check=False), graph, inputs, None, 2e-5, gradients
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_on_constants(name):
    function, inputs, _, _ = CASES[name]
    graph = traced(lambda: function(*map(to_tensorflow, inputs)), [])
    assert_same_function(convert.from_function(graph, check=False), graph, [], None, 2e-5, False)


# With the mean and the standard deviation of each.
RANDOM = {
    "RandomUniform": (lambda n: tf.random.uniform([n]), 0.5, 12**-0.5),
    "RandomStandardNormal": (lambda n: tf.random.normal([n]), 0, 1),
    "TruncatedNormal": (lambda n: tf.random.truncated_normal([n]), 0, 0.8796),
    "RandomUniformInt": (lambda n: tf.random.uniform([n], -1, 2, tf.int32), 0, (2 / 3) ** 0.5),
    "RandomShuffle": (lambda n: tf.random.shuffle(tf.range(n) * 2 // n)[: n // 2], 0.5, 0.5),
    "Multinomial": (lambda n: tf.random.categorical(tf.math.log([[0.2, 0.8]]), n), 0.8, 0.4),
}


@pytest.mark.parametrize("name", RANDOM)
def test_distributions(name):
    function, mean, deviation = RANDOM[name]
    count = torch.tensor(20_000).int()
    draws = converted(function, [count])(count).double()
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((mean, deviation), abs=0.03)


def test_the_batch_norm_ops_that_tensorflow_has_removed():
    x, grad, vectors = torch.randn(2, 1, 2, 3), torch.randn(2, 1, 2, 3), torch.rand(4, 3) + 0.1
    names, values = ["t", "m", "v", "beta", "gamma", "dy"], [x, *vectors, grad]
    with tf.Graph().as_default() as graph:
        for name in names:
            tf.compat.v1.placeholder(tf.float32, None, name)
    graph = graph.as_graph_def()
    for name, suffix, inputs in ("y", "", names[:5]), ("d", "Grad", [*names[:3], *names[4:]]):
        node = graph.node.add(
            name=name, op=f"BatchNormWithGlobalNormalization{suffix}", input=inputs
        )
        node.attr["T"].type = tf.float32.as_datatype_enum
        node.attr["variance_epsilon"].f, node.attr["scale_after_normalization"].b = 0.01, True
    module = convert.from_graph_def(graph, names, ["y", *(f"d:{port}" for port in range(5))])
    *sources, upstream = map(to_tensorflow, values)
    with tf.GradientTape() as tape:
        tape.watch(sources)
        y = tf.nn.batch_normalization(*sources, 0.01)
    for pair in zip(module(*values), [y, *tape.gradient(y, sources, upstream)], strict=True):
        assert_near(*pair)


def test_every_op_has_a_case():
    used = {op.type for name in CASES for op in as_graph(name).graph.get_operations()}
    rest = {name for name in TABLE if not name.startswith("_")} - used - RANDOM.keys()
    rest.remove("TopK")  # TensorFlow no longer builds it; see test_convert_old_graphs.py
    # Variables, seeds and cuDNN have test files of their own.
    elsewhere = "Variable", "Resource", "Global", "Stateless", "Rng", "Cudnn", "CTCLossV2"
    assert {x for x in rest if not any(word in x for word in elsewhere)} == set()

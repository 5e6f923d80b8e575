"""The first two generations of TensorArray ops, against TensorFlow's own old kernels."""

import pytest
import tensorflow as tf
import torch

from tests.helpers.convert.parity import assert_near
from torch_tfops import convert

v1 = tf.compat.v1
FLOAT = tf.float32


class OldArray:
    """Builds what `tf.TensorArray` built before version 1.0."""

    def __init__(self, suffix, size, **attrs):
        self.suffix = suffix
        self.handle = getattr(tf.raw_ops, f"TensorArray{suffix}")(size=size, dtype=FLOAT, **attrs)

    def __call__(self, kind, flow, **arguments):
        op = getattr(tf.raw_ops, f"TensorArray{kind}{self.suffix}")
        return op(handle=self.handle, flow_in=flow, **arguments)

    def unpack(self, flow, rows):
        if self.suffix:
            return self("Scatter", flow, indices=tf.range(tf.shape(rows)[0]), value=rows)
        return self("Unpack", flow, value=rows)

    def pack(self, flow):
        if self.suffix:
            return self("Gather", flow, indices=tf.range(self("Size", flow)), dtype=FLOAT)
        return self("Pack", flow, dtype=FLOAT)


def recurrence(suffix, x):
    """As `dynamic_rnn`. Both arrays start from one constant, as in an optimised graph."""
    steps, zero = tf.shape(x)[0], tf.constant(0.0)
    inputs, outputs = OldArray(suffix, steps), OldArray(suffix, steps)
    filled = inputs.unpack(zero, x)

    def step(i, state, flow):
        state = tf.tanh(state + tf.reshape(inputs("Read", filled, index=i, dtype=FLOAT), [2]))
        flow = outputs("Write", flow, index=i, value=state)
        flow.set_shape([])
        return i + 1, state, flow

    _, last, flow = tf.while_loop(lambda i, *_: i < steps, step, (0, tf.zeros(2), zero))
    return [last, outputs.pack(flow)]


def growth(suffix, x):
    array = OldArray(suffix, 0, dynamic_size=True, clear_after_read=False)
    flow = tf.cond(
        x[0, 0] > 0,
        lambda: array("Write", tf.constant(0.0), index=0, value=x[1]),
        lambda: array("Write", tf.constant(0.0), index=0, value=-x[0]),
    )
    flow = array("Scatter", flow, indices=[2, 1], value=x[:2] * 3)
    results = [array("Gather", flow, indices=[2, 0], dtype=FLOAT), array("Size", flow)]
    with tf.control_dependencies(results):
        closed = getattr(tf.raw_ops, f"TensorArrayClose{suffix}")(handle=array.handle)
    with tf.control_dependencies([closed]):
        return [tf.identity(y) for y in results]


def pieces(suffix, x):
    array, rest = OldArray(suffix, 2, clear_after_read=False), tf.shape(x, tf.int64)[0] - 1
    flow = array("Split", tf.constant(0.0), value=x, lengths=[1, rest])
    return [array("Read", flow, index=1, dtype=FLOAT), *array("Concat", flow, dtype=FLOAT)]


def old_graph(program, suffix):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            # Importing lowers the graph's version to one in which the ops were not yet removed.
            old = v1.GraphDef()
            old.versions.producer = 15
            tf.import_graph_def(old)
            return graph, program(suffix, v1.placeholder(FLOAT, [None, 2], "x"))
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.parametrize("suffix", ["", "V2"])
@pytest.mark.parametrize("program", [recurrence, growth, pieces])
def test_old_arrays(program, suffix):
    graph, results = old_graph(program, suffix)
    module = convert.from_graph_def(graph.as_graph_def(), "x", [y.name for y in results])
    for x in torch.randn(3, 2).abs(), -torch.randn(5, 2).abs():
        with v1.Session(graph=graph) as session:
            wanted = session.run(results, {"x:0": x.numpy()})
        for pair in zip(module(x), wanted, strict=True):
            assert_near(*pair)
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: module.double()(x)[0], x)

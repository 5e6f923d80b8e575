"""Branches, loops, calls and variables, from TF2's functions and from TF1's Switch and Merge."""

import contextlib
import functools

import keras
import pytest
import tensorflow as tf
import torch
from torch.testing import assert_close

from tests.helpers.convert.parity import assert_near, assert_same_function, converted, traced
from torch_tfops import convert

v1 = tf.compat.v1


def branches(x, n):
    def inner():
        return tf.cond(n > 2, lambda: (x * x, n), lambda: (tf.exp(x), n + 1))

    return tf.cond(n > 0, inner, lambda: (-x, tf.constant(7)))


def switch(x, n):
    return tf.switch_case(n - 1, [lambda: x, lambda: x * 2, lambda: tf.sin(x)])


def branch_on_a_size(x, n):
    return tf.cond(tf.shape(x)[0] > 3, lambda: tf.sin(x), lambda: x * 2)


def loop_on_data(x, n):
    return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, tf.tanh(y * x)), (0, x))


def nested_loops(x, n):
    def step(i, y):
        y = tf.while_loop(lambda j, z: j < i, lambda j, z: (j + 1, z * 0.5 + x), (0, y))[1]
        return i + 1, tf.cond(i < n, lambda: tf.sin(y), lambda: y + x[i])

    return tf.while_loop(lambda i, y: i < tf.shape(x)[0], step, (1, x))


def scans(x, n):
    total = tf.scan(lambda a, b: tf.tanh(a + b), x, reverse=True)
    return total, tf.map_fn(tf.sin, x), tf.foldl(lambda a, b: a * b, x)


def growing_array(x, n):
    def step(i, array):
        return i + 1, array.write(i, x[0] * tf.cast(i, tf.float32))

    array = tf.TensorArray(tf.float32, 1, dynamic_size=True).write(0, x[1])
    return tf.while_loop(lambda i, _: i < n, step, (0, array), maximum_iterations=5)[1].stack()


def array_read_back(x, n):
    def step(i, array):
        return i + 1, array.write(i, tf.sin(array.read(i - 1)) + x[i])

    count = tf.shape(x)[0]
    array = tf.TensorArray(tf.float32, count, clear_after_read=False).write(0, x[0])
    return tf.while_loop(lambda i, _: i < count, step, (1, array))[1].stack()


def growing_shape(x, n):
    invariants = tf.TensorShape([]), tf.TensorShape([None, None])
    step = lambda i, y: (i + 1, tf.concat([y, y[-1:] * 2], 0))  # noqa: E731
    return tf.while_loop(lambda i, _: i < n, step, (0, x), invariants)[1]


def calls(x, n):
    inner = tf.function(lambda y: (tf.sin(y), y))
    return tf.function(lambda y: inner(y)[0] * inner(y * 2)[1])(x)


PROGRAMS = [branches, branch_on_a_size, loop_on_data, nested_loops, scans, array_read_back, calls]
ALL = [*PROGRAMS, switch, growing_array, growing_shape]


def inputs(rows, n):
    return [torch.randn(rows, 2), torch.tensor(n, dtype=torch.int32)]


@contextlib.contextmanager
def tf1_graph():
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.parametrize("program", ALL)
def test_functions(program):
    function = traced(program, inputs(3, 0))
    module = convert.from_function(function)
    for sizes in (3, 0), (4, 1), (2, 3):
        assert_same_function(module, function, inputs(*sizes))


@pytest.mark.parametrize("program", [x for x in ALL if x not in (switch, growing_array)])
def test_switch_and_merge(program):
    with tf1_graph() as graph:
        fed = v1.placeholder(tf.float32, [None, 2], "x"), v1.placeholder(tf.int32, [], "n")
        names = [y.name for y in tf.nest.flatten(program(*fed))]
    assert program is calls or "Merge" in {op.type for op in graph.get_operations()}
    module = convert.from_graph_def(graph.as_graph_def(), ["x", "n"], names)
    function = traced(program, inputs(3, 0))
    for sizes in (3, 0), (4, 1), (2, 3):
        assert_same_function(module, function, inputs(*sizes))


def test_tf1_arrays():
    def program(x):
        grown = tf.TensorArray(tf.float32, 0, dynamic_size=True).write(0, x[1]).write(1, x[0])
        pieces = tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, [1, 2])
        return grown.stack(), grown.size(), pieces.concat()

    with tf1_graph() as graph:
        names = [y.name for y in program(v1.placeholder(tf.float32, [3, 2], "x"))]
    assert_same_function(convert.from_graph_def(graph, "x", names), program, [torch.randn(3, 2)])


def test_tf1_gradients_of_a_loop_are_refused():
    with tf1_graph() as graph:
        x = v1.placeholder(tf.float32, [2], "x")
        [gradient] = tf.gradients(loop_on_data(x, 3)[1], x)
    with pytest.raises(NotImplementedError, match=r"not supported"):
        convert.from_graph_def(graph, "x", gradient.name)


@pytest.mark.parametrize("program", [*PROGRAMS, switch])
def test_vmap_with_members_that_take_different_paths(program):
    module = converted(program, inputs(3, 0))
    x, n = torch.randn(3, 4, 2), torch.tensor([0, 3, 1], dtype=torch.int32)
    members = [tf.nest.flatten(module(*pair)) for pair in zip(x, n, strict=True)]
    assert_close(
        tf.nest.flatten(torch.vmap(module)(x, n)), [*map(torch.stack, zip(*members, strict=True))]
    )


def test_a_branch_that_a_member_does_not_take_gives_it_no_nan():
    module = converted(
        lambda x: tf.cond(x > 0, lambda: tf.math.log(x), lambda: x), [torch.ones(())]
    )
    assert torch.vmap(torch.func.grad(module))(torch.tensor([0.0, 2.0])).tolist() == [1, 0.5]


def compiling_cases(default):
    slow = pytest.mark.exhaustive
    programs = *PROGRAMS, switch, growing_array
    return [pytest.param(x, marks=[] if x in default else slow) for x in programs]


@pytest.mark.parametrize("program", compiling_cases([branches]))
def test_compiled(program):
    function = traced(program, inputs(3, 0))
    module = torch.compile(convert.from_function(function), backend="aot_eager", fullgraph=True)
    for n in 1, 3:
        assert_same_function(module, function, inputs(4, n))


def choices_by_size(x):
    n = tf.shape(x)[0]
    return [
        tf.cond(n > 4, lambda: x[:4], lambda: tf.pad(x, [[0, 4 - n], [0, 0]])),
        tf.cond(tf.equal(n > 4, False), lambda: x, lambda: -x),
        tf.switch_case(n - 3, [lambda: x, lambda: 2 * x, lambda: 3 * x]),
        tf.where(n > 4, tf.cast(n, tf.float32), 0.5) * tf.cast(n > 4, tf.float32),
        tf.linspace(0.0, 1.0, n),
    ]


def aspect_ratios(x):
    resize = functools.partial(keras.ops.image.resize, x[None, :, :, None], (5, 9))
    return [resize(crop_to_aspect_ratio=True), resize(pad_to_aspect_ratio=True)]


@pytest.mark.parametrize(
    "program", [choices_by_size, pytest.param(aspect_ratios, marks=pytest.mark.exhaustive)]
)
def test_compiled_with_symbolic_sizes(program):
    function = traced(program, [torch.ones(1, 1)])
    options = {"backend": "eager", "fullgraph": True, "dynamic": True}
    module = torch.compile(convert.from_function(function), **options)
    for size in 3, 6:
        assert_same_function(module, function, [torch.randn(size, 8)])


@pytest.mark.parametrize("program", compiling_cases([]))
def test_exported(program):
    function = traced(program, inputs(3, 0))
    program = torch.export.export(convert.from_function(function), tuple(inputs(4, 1)))
    assert_same_function(program.module(), function, inputs(4, 3), gradients=False)


def test_a_scan_of_no_steps():
    module = converted(
        lambda x: tf.map_fn(tf.sin, x), [torch.ones(1, 2)], lambda _: tf.TensorSpec([None, 2])
    )
    assert module(torch.ones(0, 2)).shape == (0, 2)


def test_loops_of_no_steps_read_and_change_nothing():
    calls = tf.Variable(0, trainable=False, name="calls")

    def program(x):
        def loop(step, first):
            body = lambda i, state: (i + 1, step(i, state))  # noqa: E731
            return tf.while_loop(lambda i, _: i < tf.shape(x)[0], body, (0, first))[1]

        rows, last = (tf.TensorArray(x.dtype, n, element_shape=[2]) for n in (tf.shape(x)[0], 1))
        return [
            loop(lambda i, total: total + x[i], tf.ones(2)),
            loop(lambda i, rows: rows.write(i, x[i]), rows).stack(),
            loop(lambda i, last: last.write(0, x[i]), last).stack(),
            loop(lambda i, _: calls.assign_add(1), 0),
        ]

    function = traced(program, [torch.ones(1, 2)], lambda _: tf.TensorSpec([None, 2]))
    module = convert.from_function(function)
    for count in 0, 3:
        assert_same_function(module, function, [torch.randn(count, 2)], gradients=False)


def test_reads_and_updates_keep_their_order():
    weight, count = (
        tf.Variable([1.0, 2.0], name="weight"),
        tf.Variable(0, trainable=False, name="count"),
    )

    def program(x):
        before = weight.read_value()
        weight.assign(weight * 2)
        weight.scatter_add(tf.IndexedSlices([1.0], [0]))
        weight.scatter_sub(tf.IndexedSlices([3.0], [1]))
        tf.cond(x[0] > 0, lambda: count.assign_add(2), lambda: count.assign_sub(1))
        tf.while_loop(lambda i: i < 3, lambda i: (i + 1 + 0 * count.assign_add(10),), [0])
        return before * x, weight * x, count.read_value()

    function = traced(program, [torch.ones(2)])
    module = convert.from_function(function)
    for x in torch.tensor([[1.0, 2.0], [-1.0, 3.0]]):
        assert_same_function(module, program, [x], {"weight": weight})
    assert_near(module.weight, weight)


def test_an_update_of_rows():
    table = tf.Variable([1, 2, 3], name="table")
    module = converted(
        lambda i: table.scatter_update(tf.IndexedSlices(9, i)).read_value(), [torch.tensor([0])]
    )
    assert module([2]).tolist() == module.table.tolist() == [1, 2, 9]


def test_updates_of_slices_and_elements():
    cache = tf.Variable(tf.zeros([3, 2]), trainable=False, name="cache")

    def program(x, step):
        before = cache.read_value()
        cache[step].assign(x)
        cache[::-2, 1].assign(x * 2)
        cache.scatter_nd_add([[0, 0], [0, 0]], x)
        cache.scatter_nd_sub([[step]], x[None] / 2)
        cache.scatter_nd_update([[1, 1]], x[:1])
        return before, cache.read_value()

    calls = [[torch.randn(2), torch.tensor(step).int()] for step in (0, 2)]
    module = converted(program, calls[0])
    for call in calls:
        assert_same_function(module, program, call, gradients=False)


def test_printing_is_dropped():
    def program(x):
        tf.cond(x[0] > 0, lambda: tf.print("x is", x), tf.no_op)
        return tf.compat.v1.Print(x, [x], "x is ") * 2

    assert_same_function(converted(program, [torch.ones(2)]), program, [torch.ones(2)])


def test_assertions_are_checked():
    def program(x):
        tf.debugging.assert_positive(x, "needs positive numbers")
        tf.debugging.assert_less(tf.size(x), 3, "needs few numbers")
        return x * 2

    module = converted(program, [torch.ones(2)])
    assert torch.vmap(module)(torch.ones(1, 2)).tolist() == [[2, 2]]
    for x, text in (-torch.ones(2), "positive"), (torch.ones(3), "few"):
        with pytest.raises(ValueError, match=f"needs {text} numbers"):
            module(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_custom_gradients_of_tensorflow_itself(dtype):
    def program(x, beta):
        return tf.tanh(x), tf.nn.silu(x), tf.nn.silu(x, beta), tf.map_fn(tf.tanh, x)

    inputs = [torch.randn(3, dtype=dtype), torch.tensor(1.5, dtype=dtype)]
    assert_same_function(converted(program, inputs), program, inputs)


@pytest.mark.parametrize(
    "forward", [tf.round, tf.tanh, tf.nn.silu, lambda x: (y := tf.round(x)) * tf.sigmoid(y)]
)
def test_a_custom_gradient_is_never_replaced_silently(forward):
    x = torch.tensor([0.2, 0.7], dtype=torch.float64)
    result = converted(lambda x: tf.grad_pass_through(forward)(x), [x])(x.clone().requires_grad_())
    assert_near(result, forward(x.numpy()))
    with pytest.raises(NotImplementedError, match="custom gradient"):
        result.sum().backward()

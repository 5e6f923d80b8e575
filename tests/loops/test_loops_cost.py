"""A traced loop's work and memory are linear in its steps. They are counted, not timed."""

import torch
from torch.profiler import profile

import torch_tfops as tfops
from tests.helpers.loops.checks import each, fresh_compiler, traced  # noqa: F401

WIDTH = 32


def arrays(xs, n):
    inputs = tfops.TensorArray(xs.dtype, xs.shape[0]).unstack(xs)

    def step(i, out):
        return i + 1, out.write(i, torch.sin(out.read(i // 2) + inputs.read(i)))

    out = tfops.TensorArray(xs.dtype, xs.shape[0], element_shape=[WIDTH])
    return tfops.while_loop(lambda i, _: i < n, step, (0, out))[1].stack()


def growing_array(xs, n):
    def step(i, out):
        return i + 1, out.write(i, xs[i].sin())

    start = 0, tfops.TensorArray(xs.dtype, dynamic_size=True, element_shape=[WIDTH])
    return tfops.while_loop(lambda i, _: i < n, step, start, maximum_iterations=len(xs))[1].stack()


def slices(xs, n):
    def step(i, h, table):
        embedded = torch.nn.functional.embedding(i, xs)
        return i + 1, torch.sin(h * xs.T[:, i] + xs[0] + xs[i, :1] + table[i] + embedded), table

    return tfops.while_loop(lambda i, *_: i < n, step, (0, xs[0], xs))[1]


def windows(xs, n):
    def step(i, h):
        rows = xs[i : i + 2].sum(0) + xs.narrow(0, i // 2, 2).sum(0) + xs[i.item()]
        return i + 1, torch.sin(h + rows + xs.select(0, i))

    return tfops.while_loop(lambda i, _: i < n, step, (0, xs[0]))[1]


def assignments(xs, n):
    def step(i, out):
        out[i] = torch.sin(out[i - 1] + xs[i])
        return i + 1, out

    return tfops.while_loop(lambda i, _: i < n, step, (0, xs))[1]


def nested(xs, n):
    def outer(i, out):
        def inner(j, out):
            return j + 1, out.write(2 * i + j, xs[2 * i + j].sin())

        return i + 1, tfops.while_loop(lambda j, _: j < 2, inner, (0, out))[1]

    out = tfops.TensorArray(xs.dtype, xs.shape[0], element_shape=[WIDTH])
    return tfops.while_loop(lambda i, _: i < n // 2, outer, (0, out))[1].stack()


def fold_into_an_array(xs, n):
    out = tfops.TensorArray(xs.dtype, xs.shape[0], element_shape=[WIDTH])
    indices = torch.arange(xs.shape[0])
    return tfops.foldr(lambda out, i: out.write(i, xs[i].sin()), indices, out).stack()


def allocated_bytes(call):
    call()
    with profile(profile_memory=True) as run:
        call()
    events = run.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


@each(
    [arrays, growing_array, slices, windows, assignments, nested, fold_into_an_array],
    ["aot_eager", "export", "inductor"],
    {"export": [arrays]},
)
def test_ten_times_the_steps_allocate_ten_times_the_memory(program, way):
    def cost(steps):
        torch.compiler.reset()
        xs, n = torch.randn(steps, WIDTH), torch.tensor(steps)
        function = traced(way, program, (xs, n))
        learned = xs.clone().requires_grad_()
        costs = [allocated_bytes(lambda: torch.autograd.grad(function(learned, n).sum(), learned))]
        if way == "export":
            costs.append(allocated_bytes(lambda: function(xs, n)))
        return torch.tensor(costs)

    assert (cost(200) / cost(20)).max() <= 12

"""Loop bodies that change their arguments in place get TensorFlow's results."""

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.op_table import requiring_grad

T = torch.tensor


def one_tensor_twice(zero, xs):
    def body(i, s):
        i += 1
        s += 10
        return i, s

    return tfops.while_loop(lambda i, s: i < 30, body, (zero, zero))


def shared_results(zero, xs):
    """Each step returns a closed-over tensor, a view of one, and a new one twice."""

    def body(total, a, b, c, d):
        a += 1
        b += 1
        c += 1
        total += a + b + c + d
        new = total * 0
        return total, zero, xs[0], new, new

    return tfops.while_loop(lambda total, *_: total < 10, body, (zero,) * 5)[:1]


def saved_for_backward(zero, xs):
    def body(i, h):
        i += 1
        h += 1
        return i, h * i * xs[1]

    return tfops.while_loop(lambda i, h: i < 3, body, (0, zero))[1:]


def add_twice(total, x):
    x *= 2
    total += x
    return total


def scans(zero, xs):
    def double(x):
        x *= 2
        return x * x

    return (
        tfops.scan(add_twice, xs, zero),
        tfops.foldl(add_twice, xs),
        tfops.foldr(add_twice, xs, zero),
        tfops.map_fn(double, xs),
    )


def a_slice_as_accumulator(zero, xs):
    def step(pair, x):
        total, previous = pair
        previous += 1
        total += previous
        return total, x

    return tfops.foldl(step, xs, (zero, zero))


# The results, and the gradients of their sum in `zero` and `xs`.
CASES = {
    one_tensor_twice: ([30, 300], 2, [0, 0, 0]),
    shared_results: ([11], 7, [2, 0, 0]),
    saved_for_backward: ([78], 48, [0, 99, 0]),
    scans: ([[2, 6, 12], 11, 12, [4, 16, 36]], 4, [17, 24, 30]),
    a_slice_as_accumulator: ([6, 3], 2, [1, 1, 1]),
}
each_case = pytest.mark.parametrize("program", CASES, ids=lambda program: program.__name__)


def check(program, run):
    values, *gradients = CASES[program]
    for needs_grad in False, True:
        args = T(0.0), T([1.0, 2.0, 3.0])
        args = requiring_grad(args) if needs_grad else args
        results = run(*args)
        assert [result.tolist() for result in results] == values
        assert [arg.tolist() for arg in args] == [0, [1, 2, 3]]
    found = torch.autograd.grad(sum(map(torch.sum, results)), args, materialize_grads=True)
    assert [gradient.tolist() for gradient in found] == gradients


@each_case
def test_eagerly(program):
    check(program, program)


@pytest.mark.parametrize(
    ("program", "backend"),
    [
        *[(program, "eager") for program in CASES],
        (a_slice_as_accumulator, "aot_eager"),  # a linear fold, which saves nothing for backward
        *[pytest.param(program, "inductor", marks=pytest.mark.exhaustive) for program in CASES],
    ],
)
def test_compiled(program, backend):
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        check(program, torch.compile(program, backend=backend, fullgraph=True))


@each_case
def test_under_vmap_and_grad(program):
    args = torch.zeros(2), T([[1.0, 2.0, 3.0]] * 2)
    found = vmap(grad(lambda *args: sum(map(torch.sum, program(*args))), (0, 1)))(*args)
    assert [gradient[1].tolist() for gradient in found] == list(CASES[program][1:])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_stopped_member_repeats_its_last_step(mode):
    def body(i, total):
        total += xs[i]
        i += 1
        return i, total

    with mode():
        xs = T([1, 10, 100])
        totals = vmap(lambda i: tfops.while_loop(lambda i, _: i < 3, body, (i, i * 0))[1])
        assert totals(T([2, 0])).tolist() == [100, 111]


def test_results_are_the_callers_own():
    x = torch.zeros(2)
    results = [
        *tfops.while_loop(lambda *_: False, lambda *state: state, (x, x)),
        *tfops.while_loop(lambda *_: True, lambda *_: (x, x), (x, x), maximum_iterations=1),
        tfops.foldl(lambda _, row: row, x.unsqueeze(0), x),
        tfops.foldl(torch.add, x[:0], x),
    ]
    assert_close([result.add_(1) for result in results], [torch.ones(2)] * 6)
    assert not x.any()


def test_a_variable_that_is_handed_on_is_copied_once():
    def body(i, table, out):
        seen.update((table, out))
        out[i] = table[i] * 2
        return i + 1, table, out

    seen, table = set(), torch.arange(4.0)
    out = tfops.while_loop(lambda i, *_: i < 4, body, (0, table, table))[2]
    assert (out.tolist(), len(seen)) == ([0, 2, 4, 6], 2)

"""The loops, run eagerly and under `torch.func`."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jvp, vmap
from torch.testing import assert_close

import torch_tfops as tfops
from torch_tfops import TensorArray

T = torch.tensor
Pair = namedtuple("Pair", ["first", "second"])


def power(w, n, **options):
    return tfops.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, h * w), (0, 1.0), **options)[1]


def test_the_gradient_reaches_a_closed_over_weight():
    assert grad(power)(T(2.0), 3) == 12
    assert grad(power)(T(2.0), 0) == 0
    assert hessian(power)(T(2.0), 3) == 12


@pytest.mark.parametrize("limit", [2, np.int64(2), T(2), T(2, dtype=torch.uint16)])
def test_maximum_iterations(limit):
    assert power(T(2.0), 5, maximum_iterations=limit) == 4
    assert power(T(2.0), 1, maximum_iterations=limit) == 2


def test_results_keep_the_first_structure():
    def body(state, pair):
        new = {"none": None, "b": [state["b"][0] + 1], "a": state["a"] * 2}
        return new, [pair.second, 7]

    start = [OrderedDict(a=1, b=(0,), none=None), Pair(np.float64(1), T(2.0).double())]
    state, pair = result = tfops.while_loop(lambda state, _: state["b"][0] < 2, body, start)
    assert (type(result), type(state), type(pair)) == (list, OrderedDict, Pair)
    assert state == {"a": 4, "b": (2,), "none": None}
    assert pair == (7, 7)


@pytest.mark.parametrize("body", [lambda x: x + 1, lambda x: (x + 1,), lambda x: [x + 1]])
def test_a_single_variable(body):
    assert tfops.while_loop(lambda x: x < 3, body, [0]) == [3]


def test_shapes_may_change_eagerly():
    grown = tfops.while_loop(lambda x: len(x) < 5, lambda x: x.repeat(2), [torch.ones(1)])
    assert grown[0].shape == (8,)


def test_vmap_members_stop_at_different_steps(device):
    def double(x):
        return tfops.while_loop(lambda x: x < 20, lambda x: 2 * x, [x])[0]

    assert vmap(double)(T([3, 11], device=device)).tolist() == [24, 22]
    assert vmap(double)(torch.zeros(0, device=device)).shape == (0,)
    limits = T([0, 3, 1], device=device)
    limited = vmap(lambda limit: power(T(2.0, device=device), 2, maximum_iterations=limit))
    assert limited(limits).tolist() == [1, 4, 2]


def roots(x, w):
    return tfops.while_loop(lambda x: x > 1, lambda x: w * (x - 1).sqrt(), [x])[0]


def roots_in_python(x, w):
    while x > 1:
        x = w * (x - 1).sqrt()
    return x


def test_a_stopped_member_leaks_no_nan():
    xs, w = T([[1.25, 26.0, 0.5], [0.25, 0.5, 0.75]]).double(), T(1.0).double()
    assert vmap(grad(roots), (0, None))(xs[0], w)[0] == 1
    both = grad(roots, (0, 1))
    expected = T([grad(roots_in_python, (0, 1))(x, w * 0.9) for x in xs.flatten()]).T
    nested = vmap(vmap(both, (0, None)), (0, None))(xs, w * 0.9)
    assert_close(torch.stack(nested).flatten(1), expected)
    flat = vmap(roots, (0, None))
    assert_close(grad(lambda w: flat(xs.flatten(), w).sum())(w * 0.9), expected[1].sum())
    assert_close(jacfwd(flat, 1)(xs.flatten(), w * 0.9), expected[1])


def recurrence(xs, length, w):
    inputs = TensorArray(xs.dtype, len(xs), clear_after_read=True).unstack(xs)

    def step(i, h, out):
        h = torch.tanh(h * w + inputs.read(i) * w + xs[i])
        return i + 1, h, out.write(i, h)

    start = 0, torch.zeros_like(xs[0]), TensorArray(xs.dtype, len(xs), element_shape=xs.shape[1:])
    _, h, out = tfops.while_loop(lambda i, *_: i < length, step, start)
    return out.stack() + h


def test_vmap_never_reads_past_a_members_length(device):
    lengths = T([2, 4, 1, 3], device=device)
    xs = torch.randn(4, 4, 2, dtype=torch.float64, device=device)
    xs[torch.arange(4, device=device) >= lengths[:, None]] = torch.nan
    w = T(0.7, dtype=torch.float64, device=device)
    function = grad(lambda *args: recurrence(*args).sin().sum(), (0, 2))
    members = [function(x, length, w) for x, length in zip(xs, lengths, strict=True)]
    expected = tuple(map(torch.stack, zip(*members, strict=True)))
    assert_close(vmap(function, (0, 0, None))(xs, lengths, w), expected)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, -i],
        lambda x, i: x[..., i],
        lambda x, i: x[None, 1, i, ::2],
        lambda x, i: x[i, ..., i + 1],
    ],
)
def test_indexing_by_a_counter_under_vmap_of_grad(pick):
    def loss(x, n):
        def step(i, total):
            return i + 1, total + pick(x, i).flatten().cumsum(0).sin().sum()

        return tfops.while_loop(lambda i, _: i < n, step, (0, 0.0))[1]

    x, counts = torch.randn(3, 3, 4), T([1, 3])
    expected = torch.stack([grad(loss)(x, n) for n in counts])
    assert_close(vmap(grad(loss), (None, 0))(x, counts), expected)


def test_a_stopped_member_keeps_its_random_result():
    def draw(_):
        return tfops.while_loop(lambda x: x < 0.8, lambda x: torch.rand(()), [0.0])[0]

    assert (vmap(draw, randomness="different")(torch.zeros(50)) >= 0.8).all()


def test_vmap_members_grow_their_own_arrays():
    def count(n):
        start = 0, TensorArray(torch.int64, 1, dynamic_size=True, element_shape=())
        array = tfops.while_loop(lambda i, a: i < n, lambda i, a: (i + 1, a.write(i, i + 1)), start)
        return array[1].size(), array[1].read(array[1].size() - 1)

    assert [part.tolist() for part in vmap(count)(T([2, 0, 4]))] == [[2, 1, 4], [2, 0, 4]]


LOOPS = {
    "while_loop": lambda xs, w: recurrence(xs, 2, w),
    "map_fn": lambda xs, w: tfops.map_fn(lambda x: (x * w).sin(), xs),
    "scan": lambda xs, w: tfops.scan(lambda a, x: (a * w + x).sin(), xs, reverse=True),
    "foldl": lambda xs, w: tfops.foldl(lambda a, x: (a * w + x).sin(), xs, w),
    "foldr": lambda xs, w: tfops.foldr(lambda a, x: (a * w + x).sin(), xs),
}


@pytest.mark.parametrize("name", LOOPS)
def test_derivatives_and_vmap(name, device):
    loop = LOOPS[name]
    xs, w = (torch.randn(s, dtype=torch.float64, device=device) for s in [(3, 2), (2,)])
    inputs = xs.requires_grad_(), w.requires_grad_()
    assert gradcheck(loop, inputs, check_forward_ad=True)
    assert gradgradcheck(loop, inputs, check_fwd_over_rev=True)
    ws = torch.stack([w, -w])
    assert_close(vmap(loop, (None, 0))(xs, ws), torch.stack([loop(xs, w), loop(xs, -w)]))


@pytest.mark.parametrize(
    "loop",
    [
        lambda x: tfops.while_loop(lambda x: False, torch.sin, [x], back_prop=False)[0],
        lambda x: tfops.map_fn(torch.sin, x, back_prop=False),
        lambda x: tfops.scan(torch.add, x, back_prop=False),
        lambda x: tfops.foldl(
            lambda a, v: a.write(0, v), x, TensorArray(x.dtype, 1), back_prop=False
        ).stack(),
    ],
)
def test_back_prop_false(loop):
    assert not loop(torch.ones(2, requires_grad=True)).requires_grad
    assert not jvp(loop, (torch.ones(2),), (torch.ones(2),))[1].any()


def test_a_step_may_change_its_accumulator_in_place():
    xs = torch.ones(3)
    assert tfops.scan(lambda a, x: a.add_(x), xs).tolist() == [1, 2, 3]
    assert xs.tolist() == [1, 1, 1]


def test_lists_arrays_and_numbers():
    assert tfops.foldl(torch.add, [1, 2, 3]) == 6
    assert tfops.foldl(torch.add, np.array([0.0]), 0.1).item() == 0.1
    assert tfops.map_fn(lambda x: 1, np.arange(2), torch.int64).tolist() == [1, 1]


def test_no_slices():
    xs = torch.ones(0, 3, requires_grad=True)
    mapped = tfops.map_fn(lambda x: {"log": x.log(), "top": x.argmax()}, xs)
    assert_close(mapped, {"log": torch.ones(0, 3), "top": torch.ones(0).long()})
    assert torch.autograd.grad(mapped["log"].sum(), xs)[0].shape == (0, 3)
    assert tfops.scan(torch.add, xs).shape == (0, 3)
    assert tfops.scan(torch.add, xs, torch.ones(2, 3)).shape == (0, 2, 3)
    assert tfops.foldr(torch.add, xs, 5.0) == 5


ONES = torch.ones(2)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: tfops.while_loop(1, abs, [0]), "cond must be callable, got int"),
        (lambda: tfops.while_loop(abs, abs, ONES), "list or tuple, got Tensor"),
        (lambda: tfops.while_loop(abs, abs, []), "at least one value"),
        (lambda: tfops.while_loop(abs, abs, [1.0]), "must return a bool, got torch.float32"),
        (lambda: tfops.while_loop(lambda x: x > 0, abs, [ONES]), r"one bool, got shape \[2\]"),
        (lambda: power(1, 1, maximum_iterations=-1), "must not be negative, got -1"),
        (lambda: power(1, 1, parallel_iterations=0), "must be positive, got 0"),
        (
            lambda: tfops.while_loop(lambda *_: True, lambda a, b: (a,), (0, {"k": 1})),
            r"structure \(\*, \{'k': \*\}\), got \(\*\)",
        ),
        (
            lambda: tfops.while_loop(lambda a: True, lambda a: 1, [TensorArray(torch.int64, 1)]),
            "leaf 0 of body's result must be a TensorArray, got int",
        ),
        (lambda: tfops.map_fn(abs, (ONES, ONES[:1])), r"got shapes \[\[2\], \[1\]\]"),
        (lambda: tfops.map_fn(abs, T(1)), r"got shapes \[\[\]\]"),
        (lambda: tfops.map_fn(abs, ONES, torch.int64), r"dtypes \[torch.int64\], got"),
        (lambda: tfops.map_fn(torch.arange, T([1, 2])), r"\[1\] for slice 0 and \[2\] for slice 1"),
        (lambda: tfops.scan(lambda a, x: (a, x), ONES), r"structure \*, got \(\*, \*\)"),
        (lambda: tfops.foldl(torch.add, ONES[:0]), "pass an initializer"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()

"""Edge values and gradients, worked out by hand, for the native kernels and the portable form."""

import itertools
import math

import pytest
import torch
from torch.func import jacfwd, jacrev, vmap
from torch.testing import assert_close

from tests.helpers.op_info import FLOATS, INTEGERS
from tests.helpers.segment.reference import REDUCTIONS, function
from torch_tfops._core.primitive import PRIMITIVES

INF, NAN, LOWEST = math.inf, math.nan, torch.finfo(torch.float32).min


@pytest.fixture(autouse=True, params=["native", "portable"])
def _form(request, device, monkeypatch):
    if request.param == "portable":
        # Keeps each primitive's rules, and replaces the kernel beneath them.
        library = torch.library.Library("tfops", "IMPL")
        for name in "add", "reduce", "spread", "reduce_jvp", "reduce_vjp":
            op = f"_segment_{name}"
            library.impl(op, PRIMITIVES[op].portable, "BackendSelect")
    with torch.device(device):
        yield
    if request.param == "portable":
        library._destroy()


def assert_equal(found, expected):
    assert_close(found, torch.tensor(expected, dtype=found.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("reduction", "data", "ids", "value", "gradient"),
    [
        ("sum", [2, 9, 4, 5], [0, -1, 1, 0], [7, 4], [1, 0, 1, 1]),
        ("mean", [-4, -6, -1, 8], [0, 0, 2, -7], [-5, 0, -1], [0.5, 0.5, 1, 0]),
        ("sqrt_n", [1, 2, 3, 4, 9], [1, 1, 1, 1, -1], [0, 5], [0.5, 0.5, 0.5, 0.5, 0]),
        ("max", [-4, -6, -1], [0, 0, 2], [-4, LOWEST, -1], [1, 0, 1]),
        ("max", [7, 7, 2], [0, 0, 0], [7], [0.5, 0.5, 0]),
        ("max", [7, 7], [0, -1], [7], [1, 0]),
        ("max", [-INF, -INF, LOWEST], [0, 0, 1], [LOWEST, LOWEST], [0, 0, 1]),
        ("max", [INF, 1, INF], [0, 0, 0], [INF], [0.5, 0, 0.5]),
        ("min", [INF, 0.0, -0.0], [0, 1, 1], [-LOWEST, 0, -LOWEST], [0, 0.5, 0.5]),
        ("prod", [4, 0, 5], [0, 0, 0], [0, 1], [0, 20, 0]),
        ("prod", [0, 0, 5, 2, 3], [0, 0, 0, 1, 1], [0, 6], [0, 0, 0, 3, 2]),
        ("prod", [0, 2, 3], [-1, 0, 0], [6], [0, 3, 2]),
        ("sum", [1e-45, 1e-45], [0, 0], [3e-45], [1, 1]),
        ("sum", [1, 2], [-1, -1], [], [0, 0]),
        ("mean", [1, 2], [-1, -1], [], [0, 0]),
        ("max", [1, 2], [-1, -1], [], [0, 0]),
        ("prod", [1, 2], [-1, -1], [], [0, 0]),
    ],
)
def test_value_and_gradient(reduction, data, ids, value, gradient):
    def reduce(data):
        return function(reduction)(data, ids, len(value))

    data = torch.tensor(data, dtype=torch.float32, requires_grad=True)
    out = reduce(data)
    assert_equal(out, value)
    assert_equal(-torch.autograd.grad(out, data, -torch.ones_like(out))[0], gradient)
    for jacobian in jacrev, jacfwd:
        assert_equal(jacobian(reduce)(data).sum(0), gradient)


@pytest.mark.parametrize("reduction", ["min", "max"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 3, 40])
def test_nan_wins_in_any_order_and_gets_no_gradient(reduction, dtype, width):
    for values in itertools.permutations([NAN, 1.0, INF, -INF]):
        data = torch.tensor([*values, 5], dtype=dtype)[:, None].repeat(1, width).requires_grad_()
        out = function(reduction)(data, [0, 0, 0, 0, 1], 2)
        assert_equal(out, [[NAN] * width, [5] * width])
        assert_equal(torch.autograd.grad(out.sum(), data)[0], [[0] * width] * 4 + [[1] * width])


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_dropped_nan_reaches_nothing(reduction):
    def loss(data):
        return function(reduction)(data, [0, -1, 0, -2], 1).square().sum()

    data, clean = torch.tensor([2, NAN, 3, INF]), torch.tensor([2.0, 1, 3, 1])
    assert loss(data) == loss(clean)
    for derivative in jacrev(loss), jacfwd(loss), jacrev(jacrev(loss)), jacfwd(jacrev(loss)):
        assert torch.equal(derivative(data), derivative(clean))
    out, pull_back = torch.func.vjp(lambda x: function(reduction)(x, [0, -1, 0, -2], 1), data)
    assert_equal(pull_back(out * NAN)[0][1::2], [0, 0])


@pytest.mark.parametrize("zeros", range(5))
def test_higher_product_derivatives_with_zeros(zeros):
    data = torch.tensor([0.0] * zeros + [2, 3, 5, 7][zeros:], dtype=torch.float64)
    for order in 1, 2, 3, 4:
        # Differentiating by distinct factors leaves the product of the rest.
        expected = torch.zeros((4,) * order, dtype=torch.float64)
        for index in itertools.permutations(range(4), order):
            expected[index] = math.prod(data[i].item() for i in range(4) if i not in index)
        for transform in jacrev, jacfwd:
            derivative = lambda x: function("prod")(x, [0] * 4, 1)[0]  # noqa: E731
            for _ in range(order):
                derivative = transform(derivative)
            assert_close(derivative(data), expected)


def test_a_half_product_that_underflows_keeps_its_gradient():
    data = torch.tensor([2**-14, 2**-14], dtype=torch.float16)
    assert_equal(jacrev(lambda x: function("prod")(x, [0, 0], 1))(data), [[2**-14, 2**-14]])


def test_a_complex_product_gradient_is_conjugated():
    data = torch.tensor([1 + 2j, 3 - 1j], requires_grad=True)
    function("prod")(data, [0, 0], 1).backward(torch.tensor([1 + 0j]))
    assert_close(data.grad, torch.tensor([3 + 1j, 1 - 2j]))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_empty_segments_and_empty_value(dtype):
    limits = torch.finfo(dtype) if dtype in FLOATS else torch.iinfo(dtype)
    for reduction, start, other in ("max", limits.min, limits.max), ("min", limits.max, limits.min):
        data = torch.tensor([start, 3], dtype=dtype)
        assert function(reduction)(data, [0, 2], 3).tolist() == [start, start, 3]
        for value in 0, other, limits.max - 1 if dtype in INTEGERS else 1:
            found = function(reduction)(data, [0, 2], 3, empty_value=value)
            assert found.tolist() == [start, value, 3]


def test_empty_value_may_be_any_float_and_leaves_infinite_rows_alone():
    data = torch.tensor([-INF, 1], requires_grad=True)
    for value in -INF, NAN, 1.0:
        out = function("max")(data, [0, 2], 3, empty_value=value)
        assert_equal(out, [LOWEST, value, 1])
        assert_equal(torch.autograd.grad(out.sum(), data)[0], [0, 1])


def test_integers_wrap_but_their_means_do_not():
    data = torch.tensor([100] * 256, dtype=torch.int8)
    assert_equal(function("sum")(data[:2], [0, 0], 1), [-56])
    assert_close(function("mean")(data, [0] * 256, 1), torch.tensor([100.0]))
    assert_close(function("sqrt_n")(data, [0] * 256, 1), torch.tensor([1600.0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_accumulate_in_float32(dtype):
    data = torch.tensor([1, 0, 0, 0], dtype=dtype).repeat(4096)
    ids = torch.zeros(len(data), dtype=torch.int32)
    assert_equal(function("sum")(data, ids, 1), [4096])
    assert_equal(function("mean")(data[:800], ids[:800], 1), [0.25])


@pytest.mark.parametrize("count", [1, 30_000_000])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_long_sum_does_not_stall(count, is_sorted):
    ids = torch.zeros(20_000_000, dtype=torch.int32)
    ids[5] = 0 if is_sorted else -1
    assert function("mean")(torch.ones(len(ids)), ids, count)[0] == 1


def test_hessian_of_squared_sums():
    hessian = torch.func.hessian(lambda x: function("sum")(x, [0, 0, 1], 2).square().sum())
    assert_equal(hessian(torch.tensor([1.0, 2, 4])).sum(1), [4, 4, 2])


def test_vmap_over_ids_with_shared_data():
    data, ids = torch.tensor([1.0, 2, 4]), torch.tensor([[0, 0, 1], [1, 0, 1], [-1, -2, 0]])
    assert_equal(vmap(lambda ids: function("sum")(data, ids, 2))(ids), [[3, 4], [2, 5], [4, 0]])
    largest = vmap(lambda ids: function("max")(data, ids, 2, empty_value=-1))
    assert_equal(largest(ids), [[2, 4], [2, 4], [4, -1]])


def test_a_sum_may_be_changed_in_place_before_backward():
    data = torch.tensor([1.0, -3.0], requires_grad=True)
    function("sum")(data, [0, 1], 2).relu_().sum().backward()
    assert_equal(data.grad, [1, 0])

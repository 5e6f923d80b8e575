"""What stands for each primitive in a lowered program, run eagerly against the op and its rules."""

import math
from itertools import chain

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.op_table import (
    each_op,
    each_op_and_dtype,
    gradients,
    is_differentiable,
    outputs,
    primitive_calls,
    requiring_grad,
)
from torch_tfops._core.primitive import PRIMITIVES
from torch_tfops._dtensor.rules import COMPOSITES
from torch_tfops._torch.lowering import lowering

INF, NAN = math.inf, math.nan
LOWEST = torch.finfo(torch.float64).min


class Forms(TorchFunctionMode):
    """Swaps above autograd, so that torch differentiates the forms."""

    def __torch_function__(self, op, types, args=(), kwargs=None):
        if getattr(op, "namespace", None) != "tfops":
            return op(*args, **(kwargs or {}))
        with self:
            return (COMPOSITES.get(op) or PRIMITIVES[op._opname].lower)(*args, **(kwargs or {}))


def lowered(function, differentiable=True):
    def call(*args):
        with lowering(differentiable), Forms():
            return function(*args)

    return call


def weights(like):
    """Some are 0, which must hide an infinite slope."""
    return (torch.arange(like.numel()) % 4 - 1).reshape(like.shape).to(like)


def derivatives(function, args, order):
    args = requiring_grad(args)
    found = [outputs(function(*args))]
    for _ in range(order):
        grads = gradients(found[-1], args, weights, create_graph=True)[0]
        found.append(grads or [torch.zeros_like(x) for x in filter(is_differentiable, args)])
    return found


def check(function, args, order=1):
    """Where the op's own gradient is NaN, any other will do."""
    value, *expected = derivatives(function, args, order)
    same_value, *found = derivatives(lowered(function), args, order)
    assert_close(same_value, value, equal_nan=True)
    for theirs, ours in zip(chain(*found), chain(*expected), strict=True):
        assert_close(theirs[~ours.isnan()], ours[~ours.isnan()])
    with torch.no_grad():
        assert_close(outputs(lowered(function, False)(*args)), value, equal_nan=True)


@each_op_and_dtype()
def test_values(info, dtype):
    for args in info.samples(dtype, "cpu"):
        expected = info.function(*args)
        for differentiable in False, True:
            assert_close(lowered(info.function, differentiable)(*args), expected)


@each_op(differentiable=True)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_two_orders_of_gradients(info, dtype):
    order = 1 if dtype.is_complex and "prod" in info.name else 2
    for args in info.samples(dtype, "cpu") if dtype in info.dtypes else ():
        check(info.function, args, order)


def drawn_from(values, like):
    if not is_differentiable(like):
        return like
    return torch.tensor(values, dtype=like.dtype)[torch.randint(len(values), like.shape)]


@each_op(differentiable=True)
def test_ties_and_zeros(info):
    for _ in range(4):
        check(info.function, [drawn_from([-1, 0, 0, 2, 6], x) for x in info.sample(size=2)])


@each_op(differentiable=True)
def test_infinities_and_nans(info):
    if info.name.endswith("grad") or "norm" in info.name:
        return  # where every gradient in the point is infinite or NaN
    for values in [-INF, -INF, LOWEST, 0, 1, NAN], [-INF, -INF, -INF, 1], [INF, -2, 3, 1, 0.5]:
        check(info.function, [drawn_from(values, x) for x in info.sample(size=3)])


@each_op(differentiable=True)
def test_the_primitives_of_the_backward_pass(info):
    args = [drawn_from([1, 1, 2, 6], x) for x in info.sample()]
    for op, operands in primitive_calls(info, args):
        if not (op._opname.endswith(("vjp", "jvp")) and "prod" in operands):
            check(op, operands)


@pytest.mark.parametrize("shape", [(2, 5, 6, 3), (1, 4, 1, 2)])
@pytest.mark.parametrize("nans", [False, True])
@pytest.mark.parametrize(
    "window",
    [
        (3, 2, "SAME"),
        (2, 1, "SAME", "NCHW"),
        (2000, 1, "SAME"),
        (3, 1, [[0, 0], *[[2, 1]] * 2, [0, 0]]),
    ],
    ids=str,
)
def test_windows_that_hold_no_number(window, nans, shape):
    for values in [-INF, NAN], [-INF] * 5 + [LOWEST], [-INF, 0, 0, NAN, INF]:
        x = drawn_from(values, torch.empty(shape, dtype=torch.float64))
        check(lambda x: tfops.max_pool(x, *window, propagate_nans=nans), [x])


@pytest.mark.parametrize("reduce", ["sum", "mean", "sqrt_n", "prod", "min", "max", "logsumexp"])
def test_edges_that_are_dropped_or_lose(reduce):
    def passing(table, weights):
        return tfops.segment_reduce(table, segments, reduce, indices=indices, weights=weights)

    segments, indices = tfops.Segments([0, 0, 0, -1, 2, 2, -1], 4), [0, 1, 1, 3, 2, 0, 99]
    table = torch.tensor([[1.0, 0.0], [2.0, -3.0], [-INF, INF], [NAN, NAN]])
    check(passing, [table, torch.tensor([2, 1, 1, NAN, 1, 3, INF])])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_product_that_is_out_of_range(dtype):
    def product(x):
        return lowered(tfops.unsorted_segment_prod)(x, [0] * len(x), 1)

    large = torch.finfo(dtype).max ** 0.7
    for factors, others in [
        ([large, -large], [-large, large]),
        ([1 / large, 1 / large], [1 / large, 1 / large]),
        ([large, 0, large, 0], [0, 0, 0, 0]),
        ([large, 0, large], [0, INF, 0]),
        ([-INF, 3], [3, -INF]),
    ]:
        x = torch.tensor(factors, dtype=dtype, requires_grad=True)
        (found,) = torch.autograd.grad(product(x), x, create_graph=True)
        assert_close(found, torch.tensor(others, dtype=dtype), rtol=1e-6, atol=0)
        with pytest.raises(RuntimeError, match="Double backward is unsupported"):
            found.sum().backward()


def test_the_gradient_of_a_product_is_right_and_has_no_derivative():
    x = drawn_from([0, -2, 3, 0.1, INF], torch.empty(40, 3)).requires_grad_()
    ids = torch.randint(-1, 12, (40,))
    args = torch.randn(12, 3), x, torch.zeros(12, 3), ids, "prod"
    found = lowered(torch.ops.tfops._segment_reduce_vjp.default)(*args)
    assert_close(found, torch.ops.tfops._segment_reduce_vjp(*args), equal_nan=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        found.sum().backward()


def test_tied_infinities_in_a_softmax_get_their_gradient():
    x = torch.tensor([INF, INF, 1, INF, 2], requires_grad=True)
    out = lowered(tfops.unsorted_segment_softmax)(x, [0, 0, 0, 1, 1], 2)
    assert out.tolist() == [0.5, 0.5, 0, 1, 0]
    (found,) = torch.autograd.grad(out, x, torch.arange(5.0))
    assert_close(found, torch.tensor([-0.25, 0.25, 0, 0, 0]))


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (tfops.sqrt, 0.0, -INF),
        (tfops.rsqrt, 0.0, INF),
        (tfops.rsqrt, 1e-30, INF),
        (tfops.reciprocal, 1e-30, INF),
        (tfops.reciprocal, -1e-30, -INF),
    ],
)
def test_the_second_derivative_where_the_first_is_infinite(function, point, expected):
    x = torch.tensor([point, point], requires_grad=True)
    (slopes,) = torch.autograd.grad(
        lowered(function)(x), x, torch.tensor([2.0, 0]), create_graph=True
    )
    assert slopes[0].isinf() and slopes[1] == 0
    assert torch.autograd.grad(slopes, x, torch.ones(2))[0].tolist() == [expected, 0]


def test_a_long_sum_does_not_stall():
    ones = torch.ones(()).expand(2**24 + 2**20)
    ids = torch.zeros((), dtype=torch.int64).expand(ones.shape)
    assert lowered(tfops.unsorted_segment_sum)(ones, ids, 1).item() == len(ones)

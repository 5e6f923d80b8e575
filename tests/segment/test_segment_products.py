"""The derivative of a product in each factor, where the whole product is out of range."""

import math

import pytest
import torch
from torch.func import jacfwd, jacrev
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.op_info import COMPLEX
from torch_tfops.segment._rows import _portable

pytestmark = pytest.mark.kernel

INF = math.inf
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64, *COMPLEX], ids=str
)


def by_backward(function):
    def derivative(x):
        leaf = x.clone().requires_grad_()
        out = function(leaf)
        return torch.autograd.grad(out, leaf, torch.ones_like(out))[0].conj()

    return derivative


def by_tangents(function):
    def derivative(x):
        tangents = torch.eye(len(x), dtype=x.dtype, device=x.device)
        return torch.cat([torch.func.jvp(function, (x,), (tangent,))[1] for tangent in tangents])

    return derivative


def gathered(x, weights=None):
    segments = tfops.Segments(torch.zeros(len(x), dtype=torch.int64, device=x.device), 1)
    return tfops.segment_reduce(x, segments, "prod", indices=[*range(len(x))], weights=weights)


PRODUCTS = {
    "unsorted": lambda x: tfops.unsorted_segment_prod(x, [0] * len(x), 1),
    "sorted": lambda x: tfops.segment_prod(x, [0] * len(x), 1),
    "gathered": gathered,
}


def factors_and_others(dtype):
    unit, limits = (1j if dtype.is_complex else -1), torch.finfo(dtype)
    large = 2.0 ** (math.frexp(limits.max)[1] * 3 // 4)
    for size in large, 1 / large, limits.max / 2, limits.tiny * limits.eps:
        yield [size, unit * size], [unit * size, size]
        yield [size, 0, size, 0], [0, 0, 0, 0]
    yield [large, limits.tiny * limits.eps], [limits.tiny * limits.eps, large]
    for size in (
        2.0 ** (math.frexp(limits.max)[1] * 3 // 8),
        2.0 ** (math.frexp(limits.tiny)[1] // 2),
    ):
        yield [size, unit * size, 3 * size], [3 * unit * size**2, 3 * size**2, unit * size**2]
        yield [size, 0, unit * size], [0, unit * size**2, 0]


@each_dtype
@pytest.mark.parametrize("mode", [by_backward, by_tangents])
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_only_the_whole_product_is_out_of_range(product, mode, dtype, kernel_device):
    for case in factors_and_others(dtype):
        factors, others = torch.tensor(case, dtype=dtype, device=kernel_device)
        assert_close(mode(product)(factors), others, rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("size", [1e30, 1e-30])
@pytest.mark.parametrize("transform", [by_backward, jacrev, jacfwd])
def test_weights_are_factors_too(transform, size, device):
    derivative = transform(lambda x: gathered(x[: len(x) // 2], x[len(x) // 2 :]))
    found = derivative(torch.tensor([size, size], device=device))
    assert_close(found.flatten().cpu(), torch.tensor([size, size]), rtol=1e-6, atol=0)
    size **= 0.4
    found = derivative(torch.full((4,), size, device=device))
    assert_close(found.flatten().cpu(), torch.full((4,), size**3), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("factor", "count"), [(1.3, 339), (-0.6, 1000), (1.4, 2000)])
def test_a_long_gathered_product(factor, count, device):
    data = torch.full((count,), factor, device=device)
    expected = (data.double() ** (count - 1)).float()
    assert_close(by_backward(gathered)(data), expected, rtol=1e-4, atol=0)


def test_a_row_in_products_of_every_size(device):
    data = torch.tensor([2.0**100, 2.0**90, 1, 2.0**-100, 2.0**-90], device=device)
    segments = tfops.Segments(torch.arange(4, device=device).repeat_interleave(2), 4)
    indices = [0, 1, 0, 2, 3, 4, 3, 0]
    found = by_backward(lambda x: tfops.segment_reduce(x, segments, "prod", indices=indices))(data)
    assert torch.equal(found, data[[1, 0, 0, 0, 3]])


def native_vjp(data, ids, count):
    result = tfops.unsorted_segment_prod(data, ids, count)
    return torch.ops.tfops._segment_reduce_vjp(torch.ones_like(result), data, result, ids, "prod")


def portable_vjp(data, ids, count):
    result = _portable.reduce(data, ids, count, "prod", None)
    return _portable.reduce_vjp(torch.ones_like(result), data, result, ids, "prod")


each_form = pytest.mark.parametrize("vjp", [native_vjp, portable_vjp])


@each_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 3, 5, 19, 300])
def test_factors_of_any_size_in_any_order(vjp, dtype, width, kernel_device):
    """Powers of two, whose products are sums of exponents."""
    rows, count, reach = 200, 40, math.frexp(torch.finfo(dtype).max)[1]
    ids = torch.randint(count, (rows,))
    exponents = torch.randint(1 - reach, reach, (rows, width)) // (1 + 30 * (ids[:, None] % 2))
    is_zero = torch.rand(rows, width) < 0.02

    def of_others(values):
        return values.new_zeros(count, width).index_add_(0, ids, values)[ids] - values

    def power(exponents, is_zero):
        return exponents.double().exp2().masked_fill(is_zero, 0).to(dtype)

    exponents = exponents.masked_fill(is_zero, 0)
    found = vjp(power(exponents, is_zero).to(kernel_device), ids.to(kernel_device), count)
    assert torch.equal(found.cpu(), power(of_others(exponents), of_others(is_zero.long()) > 0))


@each_form
def test_a_long_product_that_comes_back_into_range(vjp, kernel_device, set_threads):
    set_threads(3)
    data = torch.tensor([2.0**100, 2.0**-100], device=kernel_device).repeat_interleave(50_000)
    assert torch.equal(vjp(data, torch.zeros_like(data).long(), 1), 1 / data)


@each_form
def test_an_infinite_factor_gets_the_product_of_the_others(vjp, kernel_device):
    data = torch.tensor([-INF, 3, INF, INF, -2, 0, INF], device=kernel_device)
    ids = torch.tensor([0, 0, 1, 1, 1, 2, 2], device=kernel_device)
    assert vjp(data, ids, 3).tolist() == [3, -INF, -INF, -INF, INF, INF, 0]


@each_dtype
def test_the_portable_form_where_the_whole_is_out_of_range(dtype, device):
    for case in factors_and_others(dtype):
        factors, others = torch.tensor(case, dtype=dtype, device=device)
        found = portable_vjp(factors, torch.zeros(len(factors), device=device).long(), 1)
        assert_close(found.conj(), others, rtol=4 * torch.finfo(dtype).eps, atol=0)

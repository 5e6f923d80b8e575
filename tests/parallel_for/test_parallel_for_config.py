"""Reductions across the iterations of `pfor`."""

import functools

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

import torch_tfops as tfops

T = torch.tensor


def reductions(x):
    def loop_fn(i, pfor_config):
        row = x[i]
        return (
            row / pfor_config.reduce_sum(row.exp()),
            row - pfor_config.reduce_mean(row),
            pfor_config.reduce_concat(row) @ row,
            pfor_config.reduce(lambda rows, places: rows.amax(0) * places[-1], row, i),
        )

    return tfops.pfor(loop_fn, x.shape[0])


def by_arithmetic(x):
    return x / x.exp().sum(0), x - x.mean(0), x @ x.T, (x.amax(0) * (len(x) - 1)).expand_as(x)


@pytest.mark.parametrize("rows", [1, 3])
def test_values(rows, device):
    x = torch.randn(rows, 2, device=device)
    assert_close(reductions(x), by_arithmetic(x))


def test_transforms_around_the_loop():
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(reductions, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(reductions, x)

    def gradients(function):
        return vmap(grad(lambda x: sum(out.sin().sum() for out in function(x))))

    batch = torch.randn(4, 3, 2, dtype=torch.float64)
    assert_close(gradients(reductions)(batch), gradients(by_arithmetic)(batch))


def test_each_of_two_nested_loops_reduces_over_its_own_iterations():
    x = torch.randn(2, 3)

    def row(i, pfor_config):
        outer = pfor_config

        def element(j, pfor_config):
            return (
                outer.reduce_concat(x[i, j]),
                pfor_config.reduce_sum(x[i, j]),
                outer.reduce_sum(j),
            )

        return tfops.pfor(element, 3)

    expected = x.T.expand(2, 3, 2), x.sum(1, True).expand(2, 3), T([[0, 2, 4]] * 2)
    assert_close(tfops.pfor(row, 2), expected)


def test_constants_integers_and_no_iterations():
    def loop_fn(i, pfor_config):
        small = (100 + i).to(torch.int8)
        means = pfor_config.reduce_mean(-i * i), pfor_config.reduce_mean(small)
        return pfor_config.reduce_sum(2.0), pfor_config.reduce_sum(i.int()), *means

    expected = T(6.0), T(3).int(), T(-1), T(101, dtype=torch.int8)
    assert_close(tfops.pfor(loop_fn, 3), tuple(value.expand(3) for value in expected))
    assert_close(tfops.pfor(loop_fn, 0), tuple(value.expand(0) for value in expected))


def test_which_functions_get_a_config():
    def scaled(scale, i, pfor_config=None):
        return i if pfor_config is None else scale * pfor_config.reduce_sum(i)

    class Callable:
        def __call__(self, i, *, pfor_config):
            return pfor_config.reduce_sum(i)

    assert tfops.pfor(functools.partial(scaled, 2), 3).tolist() == [6, 6, 6]
    assert tfops.pfor(functools.partial(scaled, 2, pfor_config=None), 3).tolist() == [0, 1, 2]
    assert tfops.pfor(Callable(), 3).tolist() == [3, 3, 3]
    assert tfops.pfor(torch.neg, 2).tolist() == [0, -1]


def test_a_reduction_needs_all_iterations_at_once():
    def total(i, pfor_config):
        return pfor_config.reduce_sum(i)

    assert tfops.pfor(total, 3, parallel_iterations=3).tolist() == [3, 3, 3]
    assert tfops.pfor(lambda i, pfor_config: int(i), 3, parallel_iterations=2).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="all 3 iterations at once, but parallel_iterations is 2"):
        tfops.pfor(total, 3, parallel_iterations=2)
    for may_loop in True, False:
        with pytest.raises(ValueError, match=r"a loop cannot run its reductions: .*item"):
            tfops.pfor(lambda i, pfor_config: total(i, pfor_config) + i.item(), 3, may_loop)


def test_other_refusals():
    def inner_gradient(i, pfor_config):
        return grad(pfor_config.reduce_sum)(i.float())

    with pytest.raises(ValueError, match="inside loop_fn cannot pass through a reduction"):
        tfops.pfor(inner_gradient, 2)
    with pytest.raises(ValueError, match=r"reduce_sum: x must hold numbers, got torch\.bool"):
        tfops.pfor(lambda i, pfor_config: pfor_config.reduce_sum(i > 0), 2)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_compiled(backend):
    torch.compiler.reset()
    compiled = torch.compile(reductions, backend=backend, fullgraph=True, dynamic=True)
    for rows in 3, 4:
        x = torch.randn(rows, 2, requires_grad=True)
        found, expected = compiled(x), by_arithmetic(x)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(sum(map(torch.sum, y)), x) for y in (found, expected)))


@pytest.mark.parametrize("strict", [False, True])
def test_exported(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return tfops.pfor(lambda i, pfor_config: pfor_config.reduce_sum(x * i), 3)

    program = torch.export.export(Model(), (torch.ones(2),), strict=strict)
    assert "tfops._" not in str(program)
    assert program.module()(T([1.0, 2.0])).tolist() == [[3, 6]] * 3


def test_a_module_or_a_decorated_function_gets_the_config():
    class Body(torch.nn.Module):
        def forward(self, i, pfor_config=None):
            return i + pfor_config.reduce_sum(i)

    for body in Body(), torch.no_grad()(Body().forward):
        assert tfops.pfor(body, 3).tolist() == [3, 4, 5]

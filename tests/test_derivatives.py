"""Every op's derivatives, in every mode, against finite differences."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad, gradcheck
from torch.autograd.gradcheck import gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp
from torch.testing import assert_close

from tests.helpers.op_table import (
    bind_constants,
    each_op,
    each_op_and_dtype,
    is_differentiable,
    loss_of,
    outputs,
    requiring_grad,
)

in_double_precision = each_op_and_dtype(
    lambda info, dtype: info.differentiable and dtype in (torch.float64, torch.complex128)
)
each_differentiable_op = each_op(differentiable=True)


def scalar_loss(info, device):
    """A loss, as a function of all the differentiable arguments in one vector, and that vector."""
    function, inputs = bind_constants(info.function, info.sample(device=device))

    def loss(x):
        parts = x.split([part.numel() for part in inputs])
        return loss_of(function(*map(torch.Tensor.reshape_as, parts, inputs)))

    return loss, torch.cat([part.flatten() for part in inputs])


def central_differences(function, x, step=1e-6):
    steps = step * torch.eye(x.numel(), dtype=x.dtype, device=x.device).reshape(-1, *x.shape)
    slopes = torch.stack([(function(x + h) - function(x - h)) / (2 * step) for h in steps], dim=-1)
    return slopes.reshape(*slopes.shape[:-1], *x.shape)


@in_double_precision
def test_first_and_second_order(info, dtype, device):
    for args in info.samples(dtype, device):
        function, inputs = bind_constants(info.function, requiring_grad(args))
        assert gradcheck(function, inputs, check_forward_ad=True)
        assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


@in_double_precision
def test_derivatives_of_the_forward_derivative(info, dtype, device):
    function, inputs = bind_constants(info.function, info.sample(dtype, device))
    count = len(inputs)
    both = requiring_grad([*inputs, *map(torch.randn_like, inputs)])

    def floats(*inputs):
        return [out for out in outputs(function(*inputs)) if is_differentiable(out)]

    assert gradcheck(lambda *args: tuple(jvp(floats, args[:count], args[count:])[1]), both)


def check_every_nesting(info, order, device):
    loss, x = scalar_loss(info, device)
    lower = loss
    for _ in range(order - 1):
        lower = jacrev(lower)
    expected = central_differences(lower, x)
    assert expected.abs().max() > 0.01
    for transforms in itertools.product([jacrev, jacfwd], repeat=order):
        derivative = loss
        for transform in transforms:
            derivative = transform(derivative)
        assert_close(derivative(x), expected, rtol=1e-6, atol=1e-6)


@each_differentiable_op
@pytest.mark.parametrize("order", [1, 2])
def test_every_nesting_of_jacrev_and_jacfwd(info, order, device):
    check_every_nesting(info, order, device)


@each_op(slow=True, differentiable=True)
def test_third_derivatives(info, device):
    check_every_nesting(info, 3, device)


@each_differentiable_op
def test_vectorized_autograd_functional(info, device):
    loss, x = scalar_loss(info, device)
    expected = central_differences(loss, x)
    for strategy in "reverse-mode", "forward-mode":
        found = torch.autograd.functional.jacobian(loss, x, vectorize=True, strategy=strategy)
        assert_close(found, expected, rtol=1e-6, atol=1e-6)
    found = torch.autograd.functional.hessian(loss, x, vectorize=True)
    assert_close(found, central_differences(grad(loss), x), rtol=1e-6, atol=1e-6)


@each_differentiable_op
def test_hessian(info, device):
    loss, x = scalar_loss(info, device)
    assert_close(hessian(loss)(x), central_differences(grad(loss), x), rtol=1e-6, atol=1e-6)


@each_differentiable_op
def test_no_grad_inside_a_transform_stops_the_gradient(info, device):
    loss, x = scalar_loss(info, device)

    def scaled(x):
        with torch.no_grad():
            constant = loss(x)
        return constant * x.square().sum()

    assert_close(grad(scaled)(x), 2 * loss(x) * x)
    assert_close(grad(lambda x: grad(scaled)(x).sum())(x), 2 * loss(x).expand_as(x))


@each_differentiable_op
def test_dual_tensors_under_no_grad(info, device):
    loss, x = scalar_loss(info, device)
    tangent = torch.randn_like(x)
    with torch.no_grad(), forward_ad.dual_level():
        found = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, tangent))).tangent
    assert_close(found, (central_differences(loss, x) * tangent).sum())


@each_differentiable_op
def test_the_torch_op_has_the_same_derivatives(info, device):
    function, inputs = bind_constants(info.op, requiring_grad(info.sample(device=device)))
    assert gradcheck(function, inputs, check_forward_ad=True)

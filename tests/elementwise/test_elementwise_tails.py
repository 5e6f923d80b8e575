"""First and second derivatives far from 0, and at the points where a formula divides by 0."""

import math

import pytest
import torch
from torch.func import jacfwd, jacrev
from torch.testing import assert_close

import torch_tfops as tfops

FAR = [17.0, 30.0, 60.0]
BOTH = FAR + [-x for x in FAR]
WIDE = [1e-12, 1e-6, 1e6, 1e12]


def logistic(x):
    return 1 / (1 + math.exp(-x))


# Sigmoid and selu take their slopes from their results, as TensorFlow does, so each has one tail
# that is exact.
DERIVATIVES = {
    "softplus": (BOTH, logistic, lambda x: logistic(x) * logistic(-x)),
    "sigmoid": (
        BOTH[3:],
        lambda x: logistic(x) * logistic(-x),
        lambda x: logistic(x) * logistic(-x) * -math.tanh(x / 2),
    ),
    "selu": (FAR, lambda x: 1.0507009873554805, lambda x: 0),
    "softsign": (
        [*BOTH, 1e12],
        lambda x: (1 + abs(x)) ** -2,
        lambda x: -math.copysign(2, x) * (1 + abs(x)) ** -3,
    ),
    "sqrt": (WIDE, lambda x: 0.5 * x**-0.5, lambda x: -0.25 * x**-1.5),
    "rsqrt": (WIDE, lambda x: -0.5 * x**-1.5, lambda x: 0.75 * x**-2.5),
    "reciprocal": (WIDE, lambda x: -(x**-2), lambda x: 2 * x**-3),
    "square": (WIDE, lambda x: 2 * x, lambda x: 2),
    "sin": (BOTH, math.cos, lambda x: -math.sin(x)),
}
each_mode = pytest.mark.parametrize("derive", [jacrev, jacfwd])


@each_mode
@pytest.mark.parametrize("name", DERIVATIVES)
def test_tails_in_float32(name, derive, device):
    points, *formulas = DERIVATIVES[name]
    function = getattr(tfops, name)
    for formula in formulas:
        function = derive(function)
        found = torch.vmap(function)(torch.tensor(points, device=device))
        assert_close(found.cpu(), torch.tensor([*map(formula, points)]).float(), rtol=1e-5, atol=0)


@each_mode
@pytest.mark.parametrize("exponent", [1, 2, 3])
def test_every_derivative_of_a_whole_power_at_zero(exponent, derive, device):
    def function(x):
        return tfops.pow(x, float(exponent))

    for order in range(1, 5):
        function = derive(function)
        expected = math.factorial(exponent) if order == exponent else 0
        assert function(torch.zeros((), device=device)) == expected

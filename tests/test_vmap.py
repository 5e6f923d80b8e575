"""Every op under vmap, against a loop. The fallback that would loop for us is switched off."""

import itertools

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

from op_table import each_op, is_differentiable


def value(function):
    return function


def gradient(function):
    return grad(lambda *args: function(*args).clamp(-1e3, 1e3).sin().sum())


def tangent(function):
    return lambda x, *rest: jvp(lambda x: function(x, *rest), (x,), (x.cos(),))[1]


def variant(arg):
    """Another valid argument of the same shape."""
    if is_differentiable(arg):
        return torch.randn_like(arg)
    return arg.flatten()[torch.randperm(arg.numel())].reshape(arg.shape)


def choices_of_in_dims(args):
    options = [(None, 0, -1) if isinstance(arg, torch.Tensor) else (None,) for arg in args]
    return [dims for dims in itertools.product(*options) if set(dims) != {None}]


def add_batch(args, in_dims, size):
    return [
        arg if dim is None else torch.stack([variant(arg) for _ in range(size)], dim)
        for arg, dim in zip(args, in_dims, strict=True)
    ]


def loop(function, in_dims, size):
    def member(args, index):
        pairs = zip(args, in_dims, strict=True)
        return [arg if dim is None else arg.select(dim, index) for arg, dim in pairs]

    return lambda *args: torch.stack([function(*member(args, index)) for index in range(size)])


@each_op
@pytest.mark.parametrize("transform", [value, gradient, tangent])
def test_any_arguments_on_any_dimension(info, transform, device):
    for spelling, args in itertools.product(
        [info.function, info.op], info.samples(torch.float64, device)
    ):
        function = transform(spelling)
        for in_dims in choices_of_in_dims(args):
            batch = add_batch(args, in_dims, 3)
            assert_close(vmap(function, in_dims)(*batch), loop(function, in_dims, 3)(*batch))


@each_op
@pytest.mark.parametrize("transform", [value, gradient, tangent])
def test_nested(info, transform, device):
    args, function = info.sample(device=device), transform(info.function)
    for inner, outer in itertools.product(choices_of_in_dims(args), repeat=2):
        batch = add_batch(add_batch(args, inner, 2), outer, 3)
        expected = loop(loop(function, inner, 2), outer, 3)(*batch)
        assert_close(vmap(vmap(function, inner), outer)(*batch), expected)


@each_op
def test_gradient_of_a_vmap(info, device):
    args = info.sample(device=device)
    for in_dims in choices_of_in_dims(args):
        batch = add_batch(args, in_dims, 3)
        expected = gradient(loop(info.function, in_dims, 3))(*batch)
        assert_close(gradient(vmap(info.function, in_dims))(*batch), expected)


@each_op
def test_an_empty_batch(info, device):
    args = info.sample(device=device)
    for in_dims in choices_of_in_dims(args):
        pairs = zip(add_batch(args, in_dims, 1), in_dims, strict=True)
        batch = [arg if dim is None else arg.narrow(dim, 0, 0) for arg, dim in pairs]
        assert vmap(info.function, in_dims)(*batch).shape == (0, *info.function(*args).shape)

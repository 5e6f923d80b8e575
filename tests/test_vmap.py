"""Every op under vmap, against a loop. The fallback that would loop for us is switched off."""

import itertools
import random

import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from tests.helpers.op_table import (
    bind_constants,
    differentiable_positions,
    each_op,
    is_differentiable,
    loss_of,
    outputs,
    variant,
)


def value(function):
    return function


def gradient(function):
    def of_every_input(*args):
        return grad(lambda *args: loss_of(function(*args)), differentiable_positions(args))(*args)

    return of_every_input


def tangent(function):
    def along_every_input(*args):
        bound, inputs = bind_constants(function, args)

        def floats(*inputs):
            return [out for out in outputs(bound(*inputs)) if is_differentiable(out)]

        return jvp(floats, inputs, tuple(x.cos() for x in inputs))[1]

    return along_every_input


def transforms(info):
    return [value, gradient, tangent] if info.differentiable else [value]


def choices_of_in_dims(args):
    """Every subset of the tensors: on each end if there are few, and else on alternating ends."""
    positions = [index for index, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    options = [(None, 0, -1) if index in positions else (None,) for index in range(len(args))]
    choices = [dims for dims in itertools.product(*options) if set(dims) != {None}]
    if len(positions) <= 2:
        return choices
    ends = [[dim for dim in dims if dim is not None] for dims in choices]
    return [
        dims for dims, used in zip(choices, ends, strict=True) if used == ([-1, 0] * 9)[: len(used)]
    ]


def add_batch(info, args, in_dims, size):
    return [
        arg if dim is None else torch.stack([variant(info, index, arg) for _ in range(size)], dim)
        for index, (arg, dim) in enumerate(zip(args, in_dims, strict=True))
    ]


def add_two_batches(info, args, inner, outer):
    members = [add_batch(info, args, inner, 2) for _ in range(3)]
    for member in members:
        for index, dim in enumerate(inner):
            if dim is None:
                member[index] = variant(info, index, args[index])
    stacks = zip(zip(*members, strict=True), outer, strict=True)
    return [parts[0] if dim is None else torch.stack(parts, dim) for parts, dim in stacks]


def loop(function, in_dims, size):
    def member(args, index):
        pairs = zip(args, in_dims, strict=True)
        return [arg if dim is None else arg.select(dim, index) for arg, dim in pairs]

    def looped(*args):
        results = [function(*member(args, index)) for index in range(size)]
        return tree_map(lambda *parts: torch.stack(parts), *results)

    return looped


def check_against_a_loop(info, spelling, args):
    for transform, in_dims in itertools.product(transforms(info), choices_of_in_dims(args)):
        function, batch = transform(spelling), add_batch(info, args, in_dims, 3)
        assert_close(vmap(function, in_dims)(*batch), loop(function, in_dims, 3)(*batch))


@each_op()
def test_any_arguments_on_any_dimension(info, device):
    for args in info.samples(torch.float64, device):
        check_against_a_loop(info, info.function, args)


@each_op()
def test_the_torch_op(info, device):
    check_against_a_loop(info, info.op, info.sample(device=device))


@each_op(slow=True)
def test_nested(info, device):
    args = info.sample(device=device)
    pairs = list(itertools.product(choices_of_in_dims(args), repeat=2))
    pairs = random.Random(0).sample(pairs, min(len(pairs), 64))
    for transform, (inner, outer) in itertools.product(transforms(info), pairs):
        function, batch = transform(info.function), add_two_batches(info, args, inner, outer)
        expected = loop(loop(function, inner, 2), outer, 3)(*batch)
        assert_close(vmap(vmap(function, inner), outer)(*batch), expected)


@each_op(differentiable=True)
def test_gradient_of_a_vmap(info, device):
    args = info.sample(device=device)
    for in_dims in choices_of_in_dims(args):
        batch = add_batch(info, args, in_dims, 3)
        expected = gradient(loop(info.function, in_dims, 3))(*batch)
        assert_close(gradient(vmap(info.function, in_dims))(*batch), expected)


@each_op()
def test_an_empty_batch(info, device):
    args = info.sample(device=device)
    expected = [(0, *out.shape) for out in outputs(info.function(*args))]
    for in_dims in choices_of_in_dims(args):
        pairs = zip(add_batch(info, args, in_dims, 1), in_dims, strict=True)
        batch = [arg if dim is None else arg.narrow(dim, 0, 0) for arg, dim in pairs]
        assert [out.shape for out in outputs(vmap(info.function, in_dims)(*batch))] == expected

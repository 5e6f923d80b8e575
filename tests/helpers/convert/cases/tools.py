"""Declares a case, and draws its inputs."""

from typing import NamedTuple

import tensorflow as tf
import torch

raw = tf.raw_ops
_generator = torch.Generator().manual_seed(0)


class Case(NamedTuple):
    function: object
    inputs: tuple
    gradients: bool  # false where TensorFlow has none
    is_free: bool  # whether it can be traced with no fixed size


CASES = {}


def case(name, function, *inputs, gradients=True, is_free=True):
    assert name not in CASES
    CASES[name] = Case(function, inputs, gradients, is_free)


def normal(*shape):
    return torch.randn(shape, generator=_generator)


def unit(*shape):
    return torch.rand(shape, generator=_generator) * 0.8 + 0.1


def ids(high, *shape, low=0):
    return torch.randint(low, high, shape, generator=_generator, dtype=torch.int32)


def ties(*shape):
    return ids(3, *shape, low=-2).float()


def each(names, *keywords, **attrs):
    """Calls several raw ops on the same inputs, which take these keywords."""

    def call(*inputs):
        arguments = dict(zip(keywords, inputs, strict=True))
        return [getattr(raw, name)(**arguments, **attrs) for name in names.split()]

    return call


def gradient_of(function):
    """So that the graph holds the gradient ops."""

    def call(*inputs):
        floats = [x for x in inputs if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = [tf.sin(y) for y in tf.nest.flatten(function(*inputs))]
        return [tf.convert_to_tensor(x) for x in tape.gradient(outputs, floats)]

    return call

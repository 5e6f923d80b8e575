"""Generated windows against real TensorFlow, on data full of ties."""

import functools
import random

import pytest
import torch

import torch_tfops as tfops
from tests.helpers.pooling.reference import make_data, random_case

pytest.importorskip("tensorflow")

import tensorflow as tf

from tests.helpers.tensorflow_parity import assert_matches_tensorflow


def cases(keep, count=40):
    source = random.Random(1)
    found = (random_case(source) for _ in range(1000))
    return [case for case in found if keep(case)][:count]


def has_named_padding(case):
    # Without oneDNN, TensorFlow's 3-D windows are misplaced if a stride exceeds its window.
    has_gaps = any(stride > size for stride, size in zip(case.strides, case.ksize, strict=True))
    return isinstance(case.padding, str) and not (len(case.ksize) == 3 and has_gaps)


def make_input(case):
    # Its 3-D gradient also goes to every element that nearly ties.
    if len(case.ksize) == 3:
        return torch.randperm(torch.Size(case.shape).numel()).reshape(case.shape) / 1024
    return make_data(case.shape, torch.float32)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_same_and_valid(name):
    for case in cases(lambda case: has_named_padding(case) and not case.dilations):
        data_format = ("NWC", "NHWC", "NDHWC")[len(case.ksize) - 1]
        args = make_input(case), case.ksize, case.strides, case.padding, data_format
        # Its average's gradient miscounts a window that passes both ends of the input.
        overhangs = any(k > size + 1 for k, size in zip(case.ksize, case.shape[1:], strict=False))
        gradients = name == "max_pool" or not overhangs
        assert_matches_tensorflow(getattr(tfops, name), getattr(tf.nn, name), args, gradients)


def test_explicit_padding():
    for case in cases(lambda case: not isinstance(case.padding, str) and len(case.ksize) == 2):
        args = make_input(case), case.ksize, case.strides, [(0, 0), *case.padding, (0, 0)]
        assert_matches_tensorflow(tfops.max_pool, tf.nn.max_pool, args)


@pytest.mark.parametrize("kind", ["MAX", "AVG"])
def test_dilations(kind):
    for case in cases(lambda case: case.dilations, 15):
        args = make_input(case), case.ksize, kind, None, "VALID", None, case.dilations
        assert_matches_tensorflow(tfops.pool, tf.nn.pool, args)


@pytest.mark.parametrize("with_batch", [False, True])
def test_argmax(with_batch):
    ours, theirs = (
        functools.partial(library.max_pool_with_argmax, include_batch_in_index=with_batch)
        for library in (tfops, tf.nn)
    )
    for case in cases(lambda case: has_named_padding(case) and len(case.ksize) == 2, 20):
        assert_matches_tensorflow(
            ours, theirs, (make_input(case), case.ksize, case.strides, case.padding)
        )


def test_across_channels():
    args = torch.randn(2, 3, 4, 12), [1, 1, 1, 3], [1, 1, 1, 3], "SAME"
    assert_matches_tensorflow(tfops.max_pool, tf.nn.max_pool, args, gradients=False)

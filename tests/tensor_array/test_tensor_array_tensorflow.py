"""The same programs, run on torch_tfops and inside a real `tf.function`."""

import functools

import pytest
import torch

import torch_tfops as tfops
from tests.helpers.op_info import random_tensor

pytest.importorskip("tensorflow")

import tensorflow as tf

from tests.helpers.tensorflow_parity import assert_matches_tensorflow


def holes_and_rewrites(lib, xs, w):
    old = lib.TensorArray(xs.dtype, 4).write(0, xs[0]).write(2, w)
    new = old.write(2, xs[1] * w)
    return old.stack(), new.stack(), new.read(2) + new.read(2), new.read(3), new.size()


def growth(lib, xs, w):
    array = lib.TensorArray(xs.dtype, 1, dynamic_size=True).write(3, w)
    shrunk = lib.TensorArray(xs.dtype, 9, dynamic_size=True).unstack(xs)
    return array.stack(), array.size(), shrunk.stack(), shrunk.size()


def gather_and_scatter(lib, xs, w):
    array = lib.TensorArray(xs.dtype, 5).scatter([4, 0, 2], xs * w)
    return array.gather([2, 1, 4]), array.identity().concat()


def ragged(lib, xs, w):
    array = lib.TensorArray(xs.dtype, 3, infer_shape=False).split(xs * w, [2, 0, 1])
    return array.read(0), array.read(1), array.concat()


def empty(lib, xs, w):
    array = lib.TensorArray(xs.dtype, 0, element_shape=(2, 3))
    return array.stack(), array.concat(), lib.map_fn(lambda x: x, xs[:0] * 1), xs * w


def while_loop(lib, xs, w):
    inputs = lib.TensorArray(xs.dtype, 3).unstack(xs)

    def step(i, state):
        h = state["h"] * w + inputs.read(i)
        return i + 1, {"out": state["out"].write(i, h), "h": h}

    start = 0, {"h": w, "out": lib.TensorArray(xs.dtype, 0, dynamic_size=True)}
    _, end = lib.while_loop(lambda i, _: i < 3, step, start, maximum_iterations=2)
    single = lib.while_loop(lambda h: h[0] != h[0], lambda h: (h * w,), [w])
    return end["h"], end["out"].stack(), *single


def map_fn(lib, xs, w):
    signature = {"sum": xs.dtype, "product": xs.dtype}
    mapped = lib.map_fn(
        lambda pair: {"sum": pair[0] + pair[1], "product": pair[0] * w},
        (xs, xs * xs),
        fn_output_signature=signature,
    )
    return mapped["sum"], mapped["product"]


def scan(lib, xs, w):
    def step(total, x):
        return total * w + x

    pairs = lib.scan(lambda pair, x: (pair[1], pair[0] * x), xs, (w, w * w), reverse=True)
    return lib.scan(step, xs), lib.scan(step, xs, w), lib.scan(step, xs, reverse=True), *pairs


def folds(lib, xs, w):
    def step(total, x):
        return total * w + x

    paired = lib.foldl(lambda total, pair: total * pair[0] + pair[1], (xs, xs * xs), w)
    return lib.foldl(step, xs), lib.foldr(step, xs), lib.foldr(step, xs, w), paired


@pytest.mark.parametrize(
    "program",
    [
        holes_and_rewrites,
        growth,
        gather_and_scatter,
        ragged,
        empty,
        while_loop,
        map_fn,
        scan,
        folds,
    ],
)
@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.int32, pytest.param(torch.float32, marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_values_dtypes_and_gradients(program, dtype):
    theirs = tf.function(lambda xs, w: program(tf, xs, w), autograph=False)
    args = random_tensor((3, 2), dtype), random_tensor((2,), dtype)
    assert_matches_tensorflow(functools.partial(program, tfops), theirs, args)

"""Checks that several ways to run a loop agree, and times each."""

import functools
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def report(
    ways: Mapping[str, Callable[..., Any]], in_tensorflow: Any, inputs: Sequence[Tensor]
) -> None:
    calls = {name: functools.partial(way, *inputs) for name, way in ways.items()}
    if in_tensorflow is not None:
        import tensorflow as tf

        constants = [tf.constant(tensor.numpy()) for tensor in inputs]
        function = tf.function(in_tensorflow, autograph=False)
        calls["tf.function"] = functools.partial(function, *constants)
    expected = calls["eager"]()
    for name, call in calls.items():
        found = [torch.tensor(result.numpy()) for result in call()]
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
        print(f"{name}: {1e3 * min(timeit.repeat(call, number=1, repeat=3)):.1f} ms")
    print(f"{len(calls)} ways agree")

"""Times pooling on the CPU, beside torch, TensorFlow and JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import tensorflow as tf

from benchmarks import harness
from benchmarks.peers_jax import run_jax
from benchmarks.peers_tensorflow import run_tensorflow
from benchmarks.pooling.workloads import (
    CORE,
    OTHER_SHAPES,
    Workload,
    make_inputs,
    named_passes,
    torch_contenders,
)


def _in_tensorflow(workload: Workload) -> Callable[[Any], Any]:
    kind, _, window, stride, data_format, _ = workload
    if kind == "argmax":
        return lambda x: tf.nn.max_pool_with_argmax(x, window, stride, "SAME")[0]
    return lambda x: getattr(tf.nn, f"{kind}_pool")(x, window, stride, "SAME", data_format)


def _in_jax(workload: Workload) -> Callable[[Any], Any]:
    def per_dimension(*sizes: int) -> tuple[int, ...]:
        return (1, 1, *sizes) if workload.channels_first else (1, *sizes, 1)

    rank = len(workload.sizes)
    windows = per_dimension(*[workload.window] * rank), per_dimension(*[workload.stride] * rank)

    def pool(x: Any) -> Any:
        if workload.kind == "max":
            return jax.lax.reduce_window(x, -float("inf"), jax.lax.max, *windows, "SAME")
        ones = jax.numpy.ones(per_dimension(*workload.sizes))
        total, count = (
            jax.lax.reduce_window(terms, 0.0, jax.lax.add, *windows, "SAME") for terms in (x, ones)
        )
        return total / count

    return pool


def cases(workloads: list[Workload], wanted: str) -> Iterator[harness.Case]:
    for name, workload, backward in named_passes(workloads, wanted):
        input, grad, moved = make_inputs(workload, backward)
        contenders = torch_contenders(workload, input, grad)
        contenders["TensorFlow"] = run_tensorflow(_in_tensorflow(workload), (input,), (), grad)
        if workload.kind != "argmax" and input.element_size() == 4:  # JAX has neither by default
            contenders["JAX"] = run_jax(_in_jax(workload), (input,), (), grad)
        yield harness.Case(name, moved, contenders)


TABLES = [
    harness.table_of("Pooling", functools.partial(cases, CORE), "1.8, and no case slower"),
    harness.table_of(
        "Pooling: other shapes", functools.partial(cases, OTHER_SHAPES), "1.8, and no case slower"
    ),
]

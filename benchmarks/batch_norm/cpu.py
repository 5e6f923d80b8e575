"""Times fused batch norm on the CPU, beside torch, TensorFlow and JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf

from benchmarks import harness
from benchmarks.batch_norm.workloads import (
    CORE,
    EPSILON,
    OTHER_SHAPES,
    SMALL,
    Workload,
    named_inputs,
    torch_contenders,
)
from benchmarks.peers_jax import run_jax
from benchmarks.peers_tensorflow import run_tensorflow


def _in_tensorflow(workload: Workload, training: bool) -> Callable[..., Any]:
    options = EPSILON, workload.data_format, training
    return lambda *args: tf.compat.v1.nn.fused_batch_norm(*args, *options)[0]


def _in_jax(workload: Workload, training: bool) -> Callable[..., Any]:
    summed = tuple(axis for axis in range(len(workload.shape)) if axis != workload.axis)

    def normalize(x: Any, *vectors: Any) -> Any:
        scale, offset, mean, variance = (jnp.expand_dims(vector, summed) for vector in vectors)
        return (x - mean) * (scale * jax.lax.rsqrt(variance + EPSILON)) + offset

    def train(x: Any, scale: Any, offset: Any, *unused: Any) -> Any:
        return normalize(x, scale, offset, x.mean(summed), x.var(summed))

    return train if training else normalize


def cases(workloads: list[Workload], wanted: str) -> Iterator[harness.Case]:
    for name, workload, inputs in named_inputs(workloads, wanted):
        contenders = torch_contenders(workload, inputs)
        x, scale, offset, mean, variance, grad = inputs
        arguments, training = ((x, scale, offset), (mean, variance), grad), grad is not None
        contenders["TensorFlow"] = run_tensorflow(_in_tensorflow(workload, training), *arguments)
        contenders["JAX"] = run_jax(_in_jax(workload, training), *arguments)
        yield harness.Case(name, inputs.bytes_moved, contenders)


TABLES = [
    harness.table_of("Batch norm", functools.partial(cases, CORE), "1.5, and no case slower"),
    harness.table_of(
        "Batch norm: other shapes",
        functools.partial(cases, OTHER_SHAPES),
        "1.5, and no case slower",
    ),
    harness.table_of("Batch norm under 4 MB", functools.partial(cases, SMALL), "no case slower"),
]

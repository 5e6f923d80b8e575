"""Times fused batch norm on the CPU, beside torch, TensorFlow and JAX."""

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
from benchmarks.peers import run_jax, run_tensorflow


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


def run(wanted: str, rounds: int) -> None:
    harness.report("Batch norm: core workloads", cases(CORE, wanted), rounds)
    harness.report("Batch norm: other shapes", cases(OTHER_SHAPES, wanted), rounds)
    harness.report("Batch norm: small inputs", cases(SMALL, wanted), rounds)

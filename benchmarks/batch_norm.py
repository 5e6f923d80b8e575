"""Times fused batch norm on the CPU, beside torch, TensorFlow and JAX."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf

from benchmarks import harness
from benchmarks.batch_norm_workloads import (
    CORE,
    EPSILON,
    OTHER_SHAPES,
    SMALL,
    Inputs,
    Workload,
    named_inputs,
    torch_contenders,
)

tf.get_logger().setLevel("ERROR")  # it takes each new case for retracing


def _run_tensorflow(workload: Workload, inputs: Inputs) -> harness.Contender:
    @tf.function
    def run(x: Any, scale: Any, offset: Any, mean: Any, variance: Any, grad: Any = None) -> Any:
        options = EPSILON, workload.data_format, grad is not None
        with tf.GradientTape() as tape:
            if grad is not None:
                tape.watch([x, scale, offset])
            y = tf.compat.v1.nn.fused_batch_norm(x, scale, offset, mean, variance, *options)[0]
        return (y,) if grad is None else (y, *tape.gradient(y, [x, scale, offset], grad))

    args = [tf.constant(tensor.numpy()) for tensor in inputs if tensor is not None]
    return lambda: run(*args)


def _run_jax(workload: Workload, inputs: Inputs) -> harness.Contender:
    summed = tuple(axis for axis in range(len(workload.shape)) if axis != workload.axis)

    def normalize(x: Any, *vectors: Any) -> Any:
        scale, offset, mean, variance = (jnp.expand_dims(vector, summed) for vector in vectors)
        return (x - mean) * (scale * jax.lax.rsqrt(variance + EPSILON)) + offset

    def train(x: Any, scale: Any, offset: Any) -> Any:
        return normalize(x, scale, offset, x.mean(summed), x.var(summed))

    @jax.jit
    def run(*args: Any) -> tuple[Any, ...]:
        if inputs.grad is None:
            return (normalize(*args),)
        y, pull_back = jax.vjp(train, *args[:3])
        return y, *pull_back(args[-1])

    args = [jnp.asarray(tensor.numpy()) for tensor in inputs if tensor is not None]
    return lambda: jax.block_until_ready(run(*args))


def cases(workloads: list[Workload], wanted: str) -> Iterator[harness.Case]:
    for name, workload, inputs in named_inputs(workloads, wanted):
        contenders = torch_contenders(workload, inputs)
        contenders["TensorFlow"] = _run_tensorflow(workload, inputs)
        contenders["JAX"] = _run_jax(workload, inputs)
        yield harness.Case(name, inputs.bytes_moved, contenders)


def run(wanted: str, rounds: int) -> None:
    harness.report("Core workloads", cases(CORE, wanted), rounds)
    harness.report("Other shapes", cases(OTHER_SHAPES, wanted), rounds)
    harness.report("Small inputs", cases(SMALL, wanted), rounds)

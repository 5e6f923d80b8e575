"""Times pooling on the CPU, beside torch, TensorFlow and JAX."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import tensorflow as tf
import torch

from benchmarks import harness
from benchmarks.peers import run_jax, run_tensorflow
from benchmarks.pooling.workloads import (
    CORE,
    OTHER_SHAPES,
    Workload,
    make_inputs,
    named_passes,
    torch_contenders,
)


def _in_tensorflow(workload: Workload) -> Callable[[Any], Any]:
    kind, _, window, stride, data_format = workload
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
        contenders["JAX"] = run_jax(_in_jax(workload), (input,), (), grad)
        yield harness.Case(name, moved, contenders)


def report_overhead(rounds: int) -> None:
    workload = Workload("max", (1, 8, 8, 8), 3, 2)
    contenders = torch_contenders(workload, torch.randn(workload.shape), None)
    print("\n### Overhead\n")
    for name, seconds in harness.race(dict(contenders), rounds).items():
        print(f"- max 1x8x8x8, {name}: {1e6 * seconds:.1f} µs")


def run(wanted: str, rounds: int) -> None:
    harness.report("Pooling: core workloads", cases(CORE, wanted), rounds)
    harness.report("Pooling: other shapes", cases(OTHER_SHAPES, wanted), rounds)
    if wanted in "overhead":
        report_overhead(rounds)

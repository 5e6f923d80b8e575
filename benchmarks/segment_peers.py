"""The CPU contenders: torch's, TensorFlow and JAX."""

from typing import Any

import jax
import tensorflow as tf
from torch import Tensor

from benchmarks.harness import Contender
from benchmarks.segment_torch_peers import torch_contenders

tf.get_logger().setLevel("ERROR")  # it takes each new case for retracing


def contenders(
    reduction: str, data: Tensor, ids: Tensor, count: int, grad: Tensor | None
) -> dict[str, Contender]:
    """With `grad`, each contender also runs backward from it."""
    found = torch_contenders(reduction, data, ids, count, grad)
    found["TensorFlow"] = _run_tensorflow(reduction, data, ids, count, grad)
    if grad is None or reduction != "prod":  # JAX has no gradient for repeated ids
        found["JAX"] = _run_jax(reduction, data, ids, count, grad)
    return found


def _run_tensorflow(
    reduction: str, data: Tensor, ids: Tensor, count: int, grad: Tensor | None
) -> Contender:
    reduce = getattr(tf.math, f"unsorted_segment_{reduction}")

    @tf.function
    def run(x: Any, segment_ids: Any, upstream: Any = None) -> tuple[Any, ...]:
        if upstream is None:
            return (reduce(x, segment_ids, count),)
        with tf.GradientTape() as tape:
            tape.watch(x)
            out = reduce(x, segment_ids, count)
        return out, tape.gradient(out, x, upstream)

    arguments = [tf.constant(tensor.numpy()) for tensor in (data, ids, grad) if tensor is not None]
    return lambda: run(*arguments)


def _run_jax(
    reduction: str, data: Tensor, ids: Tensor, count: int, grad: Tensor | None
) -> Contender:
    is_sorted = bool((ids.diff() >= 0).all())

    def reduce(x: Any, segment_ids: Any) -> Any:
        op = getattr(jax.ops, "segment_sum" if reduction == "mean" else f"segment_{reduction}")
        out = op(x, segment_ids, count, indices_are_sorted=is_sorted)
        if reduction == "mean":
            sizes = jax.numpy.bincount(segment_ids, length=count).clip(min=1)
            return out / sizes.reshape(-1, *[1] * (x.ndim - 1))
        # JAX leaves -inf in an empty segment.
        return out.clip(min=jax.numpy.finfo(out.dtype).min) if reduction == "max" else out

    @jax.jit
    def run(x: Any, segment_ids: Any, upstream: Any = None) -> tuple[Any, ...]:
        if upstream is None:
            return (reduce(x, segment_ids),)
        out, pull_back = jax.vjp(lambda x: reduce(x, segment_ids), x)
        return out, *pull_back(upstream)

    arguments = [jax.numpy.array(t.numpy()) for t in (data, ids, grad) if t is not None]
    return lambda: jax.block_until_ready(run(*arguments))

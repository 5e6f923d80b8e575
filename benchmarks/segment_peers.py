"""The CPU contenders: torch's, TensorFlow and JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import tensorflow as tf
from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmarks.harness import Contender
from benchmarks.segment_torch_peers import Tensors, torch_contenders

tf.get_logger().setLevel("ERROR")  # it takes each new case for retracing


def contenders(
    reduction: str, data: Tensor, ids: Tensor, count: int, grad: Tensor | None
) -> dict[str, Contender]:
    """With `grad`, each contender also runs backward from it."""
    found = torch_contenders(reduction, data, ids, count, grad)
    in_tensorflow = getattr(tf.math, f"unsorted_segment_{reduction}")
    found["TensorFlow"] = run_tensorflow(
        lambda *args: in_tensorflow(*args, count), (data,), (ids,), grad
    )
    if grad is None or reduction != "prod":  # JAX has no gradient for repeated ids
        in_jax = functools.partial(_reduce_in_jax, reduction, count, bool((ids.diff() >= 0).all()))
        found["JAX"] = run_jax(in_jax, (data,), (ids,), grad)
    return found


def run_tensorflow(
    function: Callable[..., Any], inputs: Tensors, constants: Tensors, grad: Tensor | None
) -> Contender:
    """Calls `function` on the inputs and constants, and with `grad` differentiates the inputs."""

    @tf.function
    def run(leaves: Any, others: Any, upstream: Any) -> tuple[Any, ...]:
        if upstream is None:
            return (function(*leaves, *others),)
        with tf.GradientTape() as tape:
            tape.watch(leaves)
            out = function(*leaves, *others)
        return out, *map(tf.convert_to_tensor, tape.gradient(out, leaves, upstream))

    arguments = tree_map_only(Tensor, lambda x: tf.constant(x.numpy()), (inputs, constants, grad))
    return lambda: run(*arguments)


def run_jax(
    function: Callable[..., Any], inputs: Tensors, constants: Tensors, grad: Tensor | None
) -> Contender:
    @jax.jit
    def run(leaves: Any, others: Any, upstream: Any) -> tuple[Any, ...]:
        if upstream is None:
            return (function(*leaves, *others),)
        out, pull_back = jax.vjp(lambda *leaves: function(*leaves, *others), *leaves)
        return out, *pull_back(upstream)

    arguments = tree_map_only(
        Tensor, lambda x: jax.numpy.array(x.numpy()), (inputs, constants, grad)
    )
    return lambda: jax.block_until_ready(run(*arguments))


def _reduce_in_jax(reduction: str, count: int, is_sorted: bool, x: Any, ids: Any) -> Any:
    op = getattr(jax.ops, "segment_sum" if reduction == "mean" else f"segment_{reduction}")
    out = op(x, ids, count, indices_are_sorted=is_sorted)
    if reduction == "mean":
        sizes = jax.numpy.bincount(ids, length=count).clip(min=1)
        return out / sizes.reshape(-1, *[1] * (x.ndim - 1))
    # JAX leaves -inf in an empty segment.
    return out.clip(min=jax.numpy.finfo(out.dtype).min) if reduction == "max" else out

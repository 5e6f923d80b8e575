"""The CPU contenders: torch's, TensorFlow and JAX."""

import functools
from typing import Any

import jax
import tensorflow as tf
from torch import Tensor

from benchmarks.harness import Contender
from benchmarks.peers import run_jax, run_tensorflow
from benchmarks.segment.torch_peers import torch_contenders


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


def _reduce_in_jax(reduction: str, count: int, is_sorted: bool, x: Any, ids: Any) -> Any:
    op = getattr(jax.ops, "segment_sum" if reduction == "mean" else f"segment_{reduction}")
    out = op(x, ids, count, indices_are_sorted=is_sorted)
    if reduction == "mean":
        sizes = jax.numpy.bincount(ids, length=count).clip(min=1)
        return out / sizes.reshape(-1, *[1] * (x.ndim - 1))
    # JAX leaves -inf in an empty segment.
    return out.clip(min=jax.numpy.finfo(out.dtype).min) if reduction == "max" else out

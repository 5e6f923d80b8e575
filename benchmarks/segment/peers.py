"""The CPU contenders: torch's, TensorFlow and JAX."""

import functools

import jax
import tensorflow as tf
from torch import Tensor

from benchmarks.harness import Contender
from benchmarks.peers_jax import run_jax
from benchmarks.peers_tensorflow import run_tensorflow
from benchmarks.segment.jax_peers import reduce_in_jax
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
        is_sorted = bool((ids.diff() >= 0).all())
        in_jax = functools.partial(reduce_in_jax, reduction, count, is_sorted, jax)
        found["JAX"] = run_jax(in_jax, (data,), (ids,), grad)
    return found

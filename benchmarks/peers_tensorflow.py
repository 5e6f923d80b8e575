"""Turns a function of TensorFlow's into a contender, as `harness.run_torch` does."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmarks.harness import Contender, Tensors

tf.get_logger().setLevel("ERROR")  # it takes each new case for retracing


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

"""Turns a function of JAX's into a contender, as `harness.run_torch` does."""

from collections.abc import Callable
from typing import Any

import jax
from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmarks.harness import Contender, Tensors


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

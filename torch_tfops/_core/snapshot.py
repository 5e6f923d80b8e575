"""A copy that a compiler cannot remove."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.primitive import NoDerivative
from torch_tfops._dtensor.rules import replicated


class Snapshot(NoDerivative):
    """In place of a `clone`, a compiled graph would save its input for backward.

    If that is a NumPy array's memory, autograd would not notice a later change to it.
    """

    schema = "_snapshot(Tensor x) -> Tensor"
    has_native_kernels = reads_on_host = False
    sharding = staticmethod(replicated)

    @staticmethod
    def portable(x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def fake(x: Tensor) -> Tensor:
        return x.new_empty(x.shape)

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor) -> tuple[Tensor, int]:
        return Snapshot.op(x), dims.x

"""Keeps a value that one vmap member does not use from putting NaN into its gradient.

Run alone, the member would not differentiate that value. In a batch it gets a gradient of zeros
instead, and zero times an infinite slope is NaN.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch.tracing import number_of, pytree

_Grads = Sequence[Tensor | None]


def ignore_unused_values(results: Any, first_node: int) -> None:
    """Hooks the autograd nodes behind `results` whose sequence number is at least `first_node`."""
    waiting = [x.grad_fn for leaf in pytree.tree_leaves(results) for x in _levels(leaf)]
    seen: set[Any] = {None}
    while waiting:
        node: Any = waiting.pop()
        if node not in seen and node.next_functions and number_of(node) >= first_node:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if not node.name().startswith(_LINEAR):
                node.register_hook(_without_nans_from_zeros)


# These nodes only move or add gradients.
_LINEAR = (
    *("Add", "Sub", "Neg", "Clone", "Where", "Sum", "Mean", "View", "Reshape", "Expand", "Select"),
    *("Slice", "Index", "Squeeze", "Unsqueeze", "Permute", "Transpose", "Stack", "Cat", "Unbind"),
)


def _levels(tensor: Tensor) -> Iterator[Tensor]:
    """Each `torch.func` transform records a graph of its own."""
    yield tensor
    if (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
        yield from _levels(inner)


def _without_nans_from_zeros(outgoing: _Grads, incoming: _Grads) -> _Grads | None:
    if len(incoming) != 1 or incoming[0] is None:
        return None
    is_zero = incoming[0] == 0
    return tuple(
        torch.where(x.isnan() & (is_zero if x.shape == is_zero.shape else is_zero.all()), 0, x)
        if x is not None and x.layout == torch.strided and x.device == is_zero.device
        else x
        for x in outgoing
    )

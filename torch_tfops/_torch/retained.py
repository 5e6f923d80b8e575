"""Keeps a backward pass that we run for our own ends out of the `grad` of the caller's tensors.

Even `torch.autograd.grad` adds to the `grad` of every tensor with `retain_grad()` that it passes.
Torch cannot list those, so the first Jacobian searches the heap, and has `retain_grad` note
the later ones.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch import patches

_RETAINING: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def retaining_behind(output: Tensor) -> list[Tensor]:
    """The tensors with `retain_grad()` that a backward pass from `output` can reach."""
    _start_noting()
    tensors = [ref() for ref in _RETAINING.valuerefs()]
    if not tensors:
        return []
    nodes: list[Any] = [output.grad_fn]
    seen = {output.grad_fn, None}
    while nodes and nodes[-1] is not None:
        earlier = {node for node, _ in nodes.pop().next_functions} - seen
        seen |= earlier
        nodes += earlier
    return [x for x in tensors if x is not None and x.grad_fn is not None and x.grad_fn in seen]


@contextlib.contextmanager
def keeping_grads(tensors: list[Tensor]) -> Iterator[None]:
    """Torch replaces the `grad` of such a tensor, and never changes it in place."""
    grads = [tensor.grad for tensor in tensors]
    try:
        yield
    finally:
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = grad


@patches.wraps("retain_grad")
def _note_later_tensors(retain_grad: Any, tensor: Tensor) -> None:
    retain_grad(tensor)
    _note(tensor)


@functools.cache
def _start_noting() -> None:
    _note_later_tensors()
    with torch._C.DisableTorchFunction():
        for item in gc.get_objects():
            if issubclass(type(item), Tensor):  # isinstance would run code of proxy objects
                _note(item)


def _note(tensor: Tensor) -> None:
    if tensor.retains_grad:
        _RETAINING[id(tensor)] = tensor

"""Elementwise primitives can be cut along any dimension, with no communication."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops.distributed._shards import Layout, Rule
from torch_tfops.elementwise._forward_primitives import Power, Unary
from torch_tfops.elementwise._primitives import Gradient


def _layout(*args: Any) -> Layout:
    """A dimension is named by its place in the result, unless it is broadcast."""
    shapes = [arg.shape for arg in args if isinstance(arg, Tensor)]
    whole = torch.broadcast_shapes(*shapes)
    names = [
        [
            dim if size == whole[dim] else None
            for dim, size in enumerate(shape, len(whole) - len(shape))
        ]
        for shape in shapes
    ]
    return Layout(names, [range(len(whole))], keeps_format=True)


RULES = {primitive: Rule(_layout) for primitive in (Gradient, Unary, Power)}

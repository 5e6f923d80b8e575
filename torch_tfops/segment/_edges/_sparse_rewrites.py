"""Lets Inductor add the sparse gradients of a table that a graph uses more than once.

It takes the operands of a fallback for dense ones, so it expects a dense result from torch's `add`.
"""

import torch
from torch import Tensor
from torch.fx import Node

from torch_tfops._core.composite import LIBRARY, define
from torch_tfops._torch.rewriting import rewrites, value
from torch_tfops.segment._edges._sparse_primitives import no_rows


def _fake(first: Tensor, second: Tensor) -> Tensor:
    return no_rows(first, first.shape[0])


_ADD = define(
    "_segment_sparse_add(Tensor first, Tensor second) -> Tensor", torch.Tag.cudagraph_unsafe
)
LIBRARY.impl(_ADD, torch.add, "CompositeExplicitAutograd")
torch.library.register_fake(_ADD, _fake, lib=LIBRARY)


@rewrites(torch.ops.aten.add.Tensor)
def _sum_of_sparse_gradients(node: Node) -> None:
    if not node.kwargs and all(getattr(value(x), "is_sparse", False) for x in node.args):
        node.target = _ADD  # in place, since a replacement is traced with dense tensors

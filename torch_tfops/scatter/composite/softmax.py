"""Softmax within segments."""

import torch
from torch import Tensor

from torch_tfops.scatter import _ops, _shortcuts
from torch_tfops.scatter._fx import fx_leaf
from torch_tfops.scatter.composite._exponentials import shifted

__all__ = ["scatter_log_softmax", "scatter_softmax"]


@fx_leaf
def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax of floats within each segment. See `scatter_sum` for the arguments.

    As in `torch.softmax`, a segment of only -inf is NaN, and so is one with a NaN or +inf.

    Example:
        >>> tfops.scatter.scatter_softmax(torch.tensor([9e9, 1.0, 9e9]), torch.tensor([1, 0, 1]))
        tensor([0.5000, 1.0000, 0.5000])
    """
    op = "scatter_softmax"
    if not torch.jit.is_scripting():
        found = _shortcuts.softmax(op, src, index, dim, dim_size)
        if found is not None:
            return found
    below, shift, _ = shifted(op, src, index, dim, dim_size, 0.0, torch.inf)
    terms = below.exp_()
    totals = _ops.add(op, terms, index, dim, shift.size(dim))
    return (terms * _ops.take(op, totals.reciprocal(), index, dim)).to(src.dtype)


@fx_leaf
def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The log of `scatter_softmax`, with `eps` added to its divisor. Only -inf stays -inf.

    Example:
        >>> tfops.scatter.scatter_log_softmax(torch.tensor([-9e9, -9e9]), torch.tensor([0, 0]))
        tensor([-0.6931, -0.6931])
    """
    op = "scatter_log_softmax"
    below, shift, _ = shifted(op, src, index, dim, dim_size, eps, torch.inf)
    totals = _ops.add(op, below.exp(), index, dim, shift.size(dim)) + eps
    logs = totals.masked_fill(totals == 0, 1.0).log()
    return (below + _ops.take(op, -logs, index, dim)).to(src.dtype)

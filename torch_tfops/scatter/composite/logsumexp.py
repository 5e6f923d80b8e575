"""The log of the sum of exponentials within segments."""

import torch
from torch import Tensor

from torch_tfops.scatter import _ops
from torch_tfops.scatter._fx import fx_leaf
from torch_tfops.scatter._reductions import size_for
from torch_tfops.scatter.composite._exponentials import shifted

__all__ = ["scatter_logsumexp"]


@fx_leaf
def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """`log(sum(exp(src)))` of each segment, without overflow. See `scatter_sum` for the arguments.

    `eps` is added to the sum, once its largest term is scaled to 1. What `out` holds is one more
    element. An empty segment is 0, or keeps what `out` holds. A segment of only -inf is -inf.

    Example:
        >>> tfops.scatter.scatter_logsumexp(torch.tensor([1000.0, 1000.0]), torch.tensor([1, 1]))
        tensor([   0.0000, 1000.6932])
    """
    op = "scatter_logsumexp"
    size = size_for(op, src, dim, out, dim_size)
    below, shift, winners = shifted(op, src, index, dim, size, eps, 0.0)
    totals = _ops.add(op, below.exp_(), index, dim, shift.size(dim))
    has_no_terms = totals == 0
    logs = (totals.masked_fill(has_no_terms, 1.0) + eps).log() + shift
    if out is not None:
        held = out.to(logs.dtype, copy=True)
        return out.copy_(torch.where(has_no_terms, held, torch.logaddexp(held, logs)))
    limits = torch.zeros_like(logs).masked_fill(winners != src.size(dim), -torch.inf)
    return torch.where(has_no_terms, limits, logs).to(src.dtype)

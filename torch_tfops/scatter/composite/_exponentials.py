"""What softmax and logsumexp share."""

import torch
from torch import Tensor

from torch_tfops.scatter import _ops
from torch_tfops.scatter._checks import check_floats
from torch_tfops.segment._internal import widened


def shifted(
    op: str, src: Tensor, index: Tensor, dim: int, size: int | None, eps: float, top: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`src` less its segment's max, that max with 0 for -inf and `top` for +inf, and its place."""
    check_floats(op, src)
    wide = widened(src)
    # The shift cancels out of a result, but for the part of `eps` in a sum that is at least 1.
    shift, winners = _ops.extremum(
        op, wide if eps > 1e-11 else wide.detach(), index, dim, size, True
    )
    shift = torch.nan_to_num(shift, posinf=top, neginf=0.0)
    return wide - _ops.take(op, shift, index, dim), shift, winners

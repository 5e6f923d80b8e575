"""The standard deviation within segments."""

from torch import Tensor

from torch_tfops.scatter import _ops
from torch_tfops.scatter._checks import check_floats
from torch_tfops.scatter._fx import fx_leaf
from torch_tfops.scatter._reductions import counts, size_for, written
from torch_tfops.segment._internal import widened

__all__ = ["scatter_std"]


@fx_leaf
def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each segment. See `scatter_sum` for the arguments.

    The squared deviations, and what `out` holds, are divided by 1e-6 more than the count, which is
    less 1 if `unbiased`, and at least 1. A result of 0 passes no gradient. Integers give floats.

    Example:
        >>> tfops.scatter.scatter_std(torch.tensor([1.0, 5.0, 3.0]), torch.tensor([0, 1, 0]))
        tensor([1.4142, 0.0000])
    """
    op = "scatter_std"
    floats = src if src.is_floating_point() else src * 1.0
    check_floats(op, floats)
    wide = widened(floats)
    means = _ops.add(op, wide, index, dim, size_for(op, floats, dim, out, dim_size), True)
    size, deviations = means.size(dim), wide + _ops.take(op, -means, index, dim)
    squares = _ops.add(op, deviations.square(), index, dim, size)
    if out is not None:
        squares = squares + out
    divisors = (counts(op, src, index, dim, size) - (1 if unbiased else 0)).clamp(min=1)
    variances = squares / (divisors.to(wide.dtype) + 1e-6)
    is_zero = variances == 0
    roots = variances.masked_fill(is_zero, 1.0).sqrt().masked_fill(is_zero, 0.0)
    return written(roots.to(floats.dtype), out)

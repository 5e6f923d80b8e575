"""Reductions by a sorted index, along its last dimension. Any other order is right too."""

from torch import Tensor

from torch_tfops.scatter import _ops, _reductions
from torch_tfops.scatter._checks import as_index, checked_out_size, last_dim
from torch_tfops.scatter._fx import fx_leaf

__all__ = [
    "gather_coo",
    "segment_add_coo",
    "segment_coo",
    "segment_max_coo",
    "segment_mean_coo",
    "segment_min_coo",
    "segment_sum_coo",
]


@fx_leaf
def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter_sum` along the last dimension of `index`, which has the first dimensions of `src`.

    Example:
        >>> tfops.scatter.segment_sum_coo(torch.tensor([-8, 3, -4]), torch.tensor([0, 2, 2]))
        tensor([-8,  0, -1])
    """
    op = "segment_sum_coo"
    return _reductions.total(op, src, index, _dim(op, src, index), out, dim_size)


segment_add_coo = segment_sum_coo


@fx_leaf
def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter_mean` along the last dimension of `index`, but integers are rounded toward 0.

    Example:
        >>> tfops.scatter.segment_mean_coo(torch.tensor([-8, 3, -4]), torch.tensor([0, 2, 2]))
        tensor([-8,  0,  0])
    """
    op = "segment_mean_coo"
    return _reductions.mean(op, src, index, _dim(op, src, index), out, dim_size, "trunc")


@fx_leaf
def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter_min` along the last dimension of `index`.

    Example:
        >>> tfops.scatter.segment_min_coo(torch.tensor([-8, 3, -4]), torch.tensor([0, 2, 2]))
        (tensor([-8,  0, -4]), tensor([0, 3, 2]))
    """
    op = "segment_min_coo"
    return _reductions.extremum(op, src, index, _dim(op, src, index), out, dim_size, "min")


@fx_leaf
def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter_max` along the last dimension of `index`.

    Example:
        >>> tfops.scatter.segment_max_coo(torch.tensor([-8, 3, -4]), torch.tensor([0, 2, 2]))
        (tensor([-8,  0,  3]), tensor([0, 3, 1]))
    """
    op = "segment_max_coo"
    return _reductions.extremum(op, src, index, _dim(op, src, index), out, dim_size, "max")


@fx_leaf
def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The values of `segment_sum_coo`, or of the function that `reduce` names.

    Example:
        >>> tfops.scatter.segment_coo(torch.tensor([-8, 3, -4]), torch.tensor([0, 2, 2]))
        tensor([-8,  0, -1])
    """
    how = reduce.lower()
    if how in ("sum", "add"):
        return segment_sum_coo(src, index, out, dim_size)
    if how == "mean":
        return segment_mean_coo(src, index, out, dim_size)
    if how == "max":
        return segment_max_coo(src, index, out, dim_size)[0]
    if how == "min":
        return segment_min_coo(src, index, out, dim_size)[0]
    raise ValueError(f"segment_coo: reduce must be sum, add, mean, min or max, got '{reduce}'")


@fx_leaf
def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Gives each index its segment's element of `src`. `out` is overwritten.

    Example:
        >>> tfops.scatter.gather_coo(torch.tensor([-8, 3, -4]), torch.tensor([0, 2, 2]))
        tensor([-8, -4, -4])
    """
    op = "gather_coo"
    dim = _dim(op, src, index)
    taken = _ops.take(op, src, index, dim)
    if out is not None:
        checked_out_size(op, src, dim, out, taken.size(dim))
    return _reductions.written(taken, out)


def _dim(op: str, src: Tensor, index: Tensor) -> int:
    return last_dim(op, "index", as_index(op, "index", index, src), src)

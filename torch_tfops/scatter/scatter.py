"""Reductions by an index in any order."""

from torch import Tensor

from torch_tfops.scatter import _reductions
from torch_tfops.scatter._fx import fx_leaf
from torch_tfops.scatter.utils import broadcast

__all__ = [
    "broadcast",
    "scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_sum",
]


@fx_leaf
def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Sums the elements of `src` that share an index along `dim`. An empty segment is 0.

    Args:
        src: Numbers, or bools, whose sum is their "or". Halves are added in float32.
        index: Integers in any order. If it is 1-D it lies along `dim`. Otherwise it has the first
            dimensions of `src`, or size 1 in place of any. One out of range raises IndexError.
        out: Receives the result, and takes part with what it holds. It sets `dim_size`.
        dim_size: The result's size along `dim`; by default, one more than the largest index.

    Example:
        >>> tfops.scatter.scatter_sum(torch.tensor([3, -8, 4]), torch.tensor([2, 0, 2]))
        tensor([-8,  0,  7])
    """
    return _reductions.total("scatter_sum", src, index, dim, out, dim_size)


scatter_add = scatter_sum


@fx_leaf
def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """As `scatter_sum`, with products. An empty segment is 1, and gradients are right at zeros.

    Example:
        >>> tfops.scatter.scatter_mul(torch.tensor([3, -8, 4]), torch.tensor([2, 0, 2]))
        tensor([-8,  1, 12])
    """
    return _reductions.product("scatter_mul", src, index, dim, out, dim_size)


@fx_leaf
def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """As `scatter_sum`, divided by the number of elements of `src`. Integers are rounded down.

    Example:
        >>> tfops.scatter.scatter_mean(torch.tensor([3, -8, 4]), torch.tensor([2, 0, 2]))
        tensor([-8,  0,  3])
    """
    return _reductions.mean("scatter_mean", src, index, dim, out, dim_size, "floor")


@fx_leaf
def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The smallest element of each segment, and its position. This mirrors `scatter_max`.

    Example:
        >>> tfops.scatter.scatter_min(torch.tensor([3, -8, 4]), torch.tensor([2, 0, 2]))
        (tensor([-8,  0,  3]), tensor([1, 3, 0]))
    """
    return _reductions.extremum("scatter_min", src, index, dim, out, dim_size, "min")


@fx_leaf
def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The largest element of each segment, and its position. See `scatter_sum` for the arguments.

    The first element wins a tie, and gets the whole gradient. NaNs are left out. An empty segment
    gives 0 at position `src.size(dim)`, which is also the position where `out` is not beaten.

    Example:
        >>> tfops.scatter.scatter_max(torch.tensor([3, -8, 4]), torch.tensor([2, 0, 2]))
        (tensor([-8,  0,  4]), tensor([1, 3, 2]))
    """
    return _reductions.extremum("scatter_max", src, index, dim, out, dim_size, "max")


@fx_leaf
def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The values of `scatter_sum`, or of the function that `reduce` names.

    Example:
        >>> tfops.scatter.scatter(torch.tensor([3, -8, 4]), torch.tensor([2, 0, 2]), reduce="max")
        tensor([-8,  0,  4])
    """
    how = reduce.lower()
    if how in ("sum", "add"):
        return scatter_sum(src, index, dim, out, dim_size)
    if how == "mean":
        return scatter_mean(src, index, dim, out, dim_size)
    if how == "max":
        return scatter_max(src, index, dim, out, dim_size)[0]
    if how == "min":
        return scatter_min(src, index, dim, out, dim_size)[0]
    if how == "mul":
        return scatter_mul(src, index, dim, out, dim_size)
    raise ValueError(f"scatter: reduce must be sum, add, mul, mean, min or max, got '{reduce}'")

"""Reductions over the runs between offsets, along the last dimension of `indptr`."""

import torch
from torch import Tensor

from torch_tfops.scatter import _ops, _reductions
from torch_tfops.scatter._checks import are_equal, as_index, checked_out_size, last_dim
from torch_tfops.scatter._fx import fx_leaf
from torch_tfops.scatter._reductions import written
from torch_tfops.segment._internal import aligned

__all__ = [
    "gather_csr",
    "segment_add_csr",
    "segment_csr",
    "segment_max_csr",
    "segment_mean_csr",
    "segment_min_csr",
    "segment_sum_csr",
]


@fx_leaf
def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Sums each run `src[..., indptr[i]:indptr[i + 1]]`. An empty one is 0.

    Args:
        indptr: Has the first dimensions of `src`, or size 1 in place of any, and then the offsets.
            They must not decrease, or leave `src`. Elements in no run get a gradient of 0.
        out: Is overwritten by the result.

    Example:
        >>> tfops.scatter.segment_sum_csr(torch.tensor([-8, 3, -4]), torch.tensor([0, 1, 1, 3]))
        tensor([-8,  0, -1])
    """
    op = "segment_sum_csr"
    sums = _ops.attempt_runs(op, src, indptr, False) if out is None else None
    if sums is not None:
        return sums
    ids, dim, size = _runs(op, src, indptr, out)
    return written(_ops.add(op, src, ids, dim, size, False, True), out)


segment_add_csr = segment_sum_csr


@fx_leaf
def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """As `segment_sum_csr`, divided by each run's length. Integers are rounded toward 0.

    Example:
        >>> tfops.scatter.segment_mean_csr(torch.tensor([-8, 3, -4]), torch.tensor([0, 1, 1, 3]))
        tensor([-8,  0,  0])
    """
    op = "segment_mean_csr"
    means = _ops.attempt_runs(op, src, indptr, True) if out is None else None
    if means is not None:
        return means
    ids, dim, size = _runs(op, src, indptr, out)
    return written(_reductions.mean(op, src, ids, dim, None, size, "trunc", True), out)


@fx_leaf
def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """As `segment_sum_csr`, with the results of `scatter_min`.

    Example:
        >>> tfops.scatter.segment_min_csr(torch.tensor([-8, 3, -4]), torch.tensor([0, 1, 1, 3]))
        (tensor([-8,  0, -4]), tensor([0, 3, 2]))
    """
    return _extremum("segment_min_csr", src, indptr, out, False)


@fx_leaf
def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """As `segment_sum_csr`, with the results of `scatter_max`.

    Example:
        >>> tfops.scatter.segment_max_csr(torch.tensor([-8, 3, -4]), torch.tensor([0, 1, 1, 3]))
        (tensor([-8,  0,  3]), tensor([0, 3, 1]))
    """
    return _extremum("segment_max_csr", src, indptr, out, True)


@fx_leaf
def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """The values of `segment_sum_csr`, or of the function that `reduce` names.

    Example:
        >>> tfops.scatter.segment_csr(torch.tensor([-8, 3, -4]), torch.tensor([0, 1, 1, 3]))
        tensor([-8,  0, -1])
    """
    how = reduce.lower()
    if how in ("sum", "add"):
        return segment_sum_csr(src, indptr, out)
    if how == "mean":
        return segment_mean_csr(src, indptr, out)
    if how == "max":
        return segment_max_csr(src, indptr, out)[0]
    if how == "min":
        return segment_min_csr(src, indptr, out)[0]
    raise ValueError(f"segment_csr: reduce must be sum, add, mean, min or max, got '{reduce}'")


@fx_leaf
def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each element of `src` over its run.

    The result ends at the largest offset, or where `out` does. A position in no run is 0, or keeps
    what `out` holds.

    Example:
        >>> tfops.scatter.gather_csr(torch.tensor([-8, 3, -4]), torch.tensor([0, 1, 1, 3]))
        tensor([-8, -4, -4])
    """
    op = "gather_csr"
    indptr = as_index(op, "indptr", indptr, src)
    dim = last_dim(op, "indptr", indptr, src)
    if not are_equal(src.size(dim), _run_count(indptr)):
        raise ValueError(
            f"{op}: indptr of shape {list(indptr.shape)} must have a run for each element along "
            f"dimension {dim} of src, which has shape {list(src.shape)}"
        )
    ids = _ops.run_ids(op, src, indptr, _reductions.size_for(op, src, dim, out, None))
    taken = _ops.take(op, src, ids, dim, True)
    if out is None:
        return taken
    return out.copy_(torch.where(aligned(ids < 0, src.dim(), dim), out, taken))


def _extremum(
    op: str, src: Tensor, indptr: Tensor, out: Tensor | None, largest: bool
) -> tuple[Tensor, Tensor]:
    ids, dim, size = _runs(op, src, indptr, out)
    best, winners = _ops.extremum(op, src, ids, dim, size, largest, True)
    return written(best, out), winners


def _runs(op: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> tuple[Tensor, int, int]:
    """The id of each element, the dimension, and the number of runs."""
    indptr = as_index(op, "indptr", indptr, src)
    dim, size = last_dim(op, "indptr", indptr, src), _run_count(indptr)
    if out is not None:
        checked_out_size(op, src, dim, out, size)
    return _ops.run_ids(op, src, indptr, src.shape[dim]), dim, size


def _run_count(indptr: Tensor) -> int:
    count = indptr.shape[-1] - 1
    return max(count, 0) if isinstance(count, int) else count  # a traced size is no int

"""What the three kinds of reduction share: the meaning of `out`, and the dtypes that need care.

A result is complete before `out` is written, so an error leaves `out` as it was.
"""

import torch
from torch import Tensor

from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.scatter import _ops
from torch_tfops.scatter._checks import as_index, checked_out_size, fitted
from torch_tfops.segment._internal import checked_slots, widened


def total(
    op: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
) -> Tensor:
    if out is None:
        if src.dtype == torch.bool:
            return _ops.add(op, src.long(), index, dim, size) > 0
        return _ops.add(op, src, index, dim, size)
    size = checked_out_size(op, src, dim, out)
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole statement)
        if _touches_little(src, index, dim, out):
            slots = checked_slots(src, fitted(op, src, index, dim), dim, size, False, op)
            return out.scatter_add_(dim, slots.expand_as(src), src)
    wide = src.long() if src.dtype == torch.bool else src
    return out.add_(_ops.add(op, wide, index, dim, size).to(out.dtype))


def _touches_little(src: Tensor, index: Tensor, dim: int, out: Tensor) -> bool:
    """Whether a table of sums would cost far more than adding `src` straight into `out`."""
    if not all(is_ordinary(tensor) and tensor.is_cpu for tensor in (src, index, out)):
        return False
    is_exact = index.dtype in (torch.int64, torch.int32) and src.itemsize > 2
    return is_exact and out.numel() > 4 * src.numel() + 2**16


def mean(
    op: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: int | None,
    rounding: str,
    may_drop: bool = False,
) -> Tensor:
    is_integer = not (src.is_floating_point() or src.is_complex())
    if out is None and not is_integer:
        return _ops.add(op, src, index, dim, size, True, may_drop)
    if src.dtype == torch.bool:
        raise ValueError(f"{op}: src must be numbers, got torch.bool")
    wide, size = src.long() if is_integer else widened(src), size_for(op, src, dim, out, size)
    totals = _ops.add(op, wide, index, dim, size, False, may_drop)
    divisors = counts(op, src, index, dim, totals.size(dim), may_drop).clamp(min=1)
    if out is not None:
        totals = totals + out
    means = totals // divisors if is_integer else totals / divisors  # ONNX's `div` is in float32
    if is_integer and rounding == "trunc":
        means = means + ((means < 0) & (means * divisors != totals))
    return written(means.to(src.dtype), out)


def product(
    op: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
) -> Tensor:
    products = _ops.product(op, src, index, dim, size_for(op, src, dim, out, size))
    return products if out is None else out.copy_(out.clone() * products)


def extremum(
    op: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, how: str
) -> tuple[Tensor, Tensor]:
    if out is None:
        return _ops.extremum(op, src, index, dim, size, how == "max")
    size = checked_out_size(op, src, dim, out)
    best, winners = _ops.extremum(op, src, index, dim, size, how == "max")
    beats = (winners != src.size(dim)) & (best > out if how == "max" else best < out)
    return out.copy_(torch.where(beats, best, out)), winners.masked_fill(~beats, src.size(dim))


def counts(
    op: str, src: Tensor, index: Tensor, dim: int, size: int, may_drop: bool = False
) -> Tensor:
    """The number of elements in each segment, in a shape that broadcasts against a result."""
    ids = fitted(op, src, as_index(op, "index", index, src), dim)
    return _ops.add(op, torch.ones_like(ids, dtype=torch.int64), ids, dim, size, False, may_drop)


def size_for(op: str, src: Tensor, dim: int, out: Tensor | None, size: int | None) -> int | None:
    if out is None:
        return size
    return checked_out_size(op, src, dim, out)


def written(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)

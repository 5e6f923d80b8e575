"""Reductions and running totals. Over no axes, TensorFlow reduces nothing, and torch everything."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import helper, tfops, torch
from torch_tfops.convert._table.arithmetic import truncated_quotient
from torch_tfops.convert._table.registry import op


def _reduce(x: Tensor, method: str, axes: Any, keep_dims: bool) -> Tensor:
    options = {"keepdim": True} if keep_dims else {}
    if not isinstance(axes, list):
        return reduce_over(x, method, axes, **options)
    return getattr(x, method)(axes, **options) if axes else x


@helper
def reduce_over(x: Tensor, method: str, axes: Any, **options: Any) -> Tensor:
    return x if axes == [] else getattr(x, method)(axes, **options)


def _is_integer(x: Tensor) -> bool:
    return isinstance(x.dtype, torch.dtype) and not (
        x.dtype.is_floating_point or x.dtype.is_complex
    )


@op("Sum")
def reduce_sum(input: Tensor, axes: list[int], *, keep_dims: bool) -> Tensor:
    if _is_integer(input):
        return integer_sum(input, axes, keep_dims).to(input.dtype)
    return _reduce(input, "sum", axes, keep_dims)


@helper
def integer_sum(x: Tensor, axes: Any, keepdim: bool) -> Tensor:
    """In int64. ONNX Runtime adds those as float64, so there each half is summed apart."""
    if axes == []:
        return x.long()
    if x.dtype != torch.int64 or not torch.compiler.is_exporting():
        return x.long().sum(axes, keepdim)
    return (x // 2**32).sum(axes, keepdim) * 2**32 + (x % 2**32).sum(axes, keepdim)


@op("Mean")
def reduce_mean(input: Tensor, axes: list[int], *, keep_dims: bool) -> Tensor:
    if not _is_integer(input):
        if _are_fixed(input, axes):
            return _reduce(input, "mean", axes, keep_dims)
        return mean_over(input, axes, keep_dims)
    total, count = (integer_sum(x, axes, keep_dims) for x in (input, torch.ones_like(input)))
    return truncated_quotient(total, count.clamp(min=1)).to(input.dtype)


def _are_fixed(x: Tensor, axes: Any) -> bool:
    """Whether these axes have sizes that are known, and not 0."""
    if not isinstance(axes, list) or not all(isinstance(n, int) for n in (x.ndim, *axes)):
        return False
    return all(isinstance(size := x.shape[axis], int) and size > 0 for axis in axes)


@helper
def mean_over(x: Tensor, axes: Any, keepdim: bool) -> Tensor:
    if axes == []:
        return x
    mean = x.mean(axes, keepdim)
    if not torch.compiler.is_exporting():
        return mean
    is_empty = torch.full((), x.numel(), dtype=torch.int64, device=x.device) <= 0
    return torch.where(is_empty, torch.nan, mean)  # ONNX Runtime would give 0


@op("Prod")
@helper
def reduce_prod(input: Tensor, axes: list[int], *, keep_dims: bool) -> Tensor:
    for axis in sorted({axis % input.ndim for axis in axes}, reverse=True):
        if input.dtype in (torch.int32, torch.int64) and torch.compiler.is_exporting():
            # ONNX Runtime multiplies integers as float64, and clamps where TensorFlow wraps.
            fits = input.double().prod(axis).abs() < min(2**53, torch.iinfo(input.dtype).max)
            input = tfops.export.checked(input, fits, "a product of integers is too large")
        input = input.prod(axis, keepdim=keep_dims, dtype=input.dtype)
    return input


@op("Max")
def reduce_max(input: Tensor, axes: list[int], *, keep_dims: bool) -> Tensor:
    return _extreme(input, "amax", axes, keep_dims)


@op("Min")
def reduce_min(input: Tensor, axes: list[int], *, keep_dims: bool) -> Tensor:
    return _extreme(input, "amin", axes, keep_dims)


def _extreme(input: Tensor, method: str, axes: list[int], keep_dims: bool) -> Tensor:
    return input if isinstance(axes, list) and not axes else extreme(input, method, axes, keep_dims)


@helper
def extreme(x: Tensor, method: str, axes: list[int], keepdim: bool) -> Tensor:
    """Of no elements, it is the dtype's limit. Traced floats raise there, if a size is free."""
    low: float
    high: float
    axes = axes if isinstance(axes, list) else [axes]
    if not axes:
        return x
    if not x.is_floating_point():
        low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    elif (x.numel() == 0) is True:  # and so never for a symbolic size
        low, high = -torch.inf, torch.inf
    elif torch.compiler.is_exporting():  # ONNX Runtime skips NaN
        nans = torch.where(x.isnan(), x.detach(), 0).sum(axes, keepdim)
        return getattr(x, method)(axes, keepdim) - nans
    else:
        return getattr(x, method)(axes, keepdim)
    for axis in axes:
        shape = list(x.shape)
        shape[axis] = 1
        x = torch.cat([x, x.new_full(shape, low if method == "amax" else high)], axis)
    return getattr(x, method)(axes, keepdim)


@op("All")
def reduce_all(input: Tensor, axes: list[int], *, keep_dims: bool) -> Tensor:
    return _reduce(input, "all", axes, keep_dims)


@op("Any")
def reduce_any(input: Tensor, axes: list[int], *, keep_dims: bool) -> Tensor:
    return any_of(input, axes, keep_dims)


@helper
def any_of(x: Tensor, axes: Any, keepdim: bool) -> Tensor:
    if axes == []:
        return x
    if torch.compiler.is_exporting():  # in ONNX, `any` of no elements is true
        return x.long().sum(axes, keepdim) > 0
    return x.any(axes, keepdim)


@op("EuclideanNorm")
def euclidean_norm(input: Tensor, axes: list[int], *, keep_dims: bool) -> Tensor:
    """The gradient at 0 is 0."""
    total = _reduce(input.abs().square(), "sum", axes, keep_dims)
    return (torch.where(total == 0, 1, total).sqrt() * (total != 0)).to(input.dtype)


@op("ArgMax")
def argmax(input: Tensor, dimension: int, *, output_type: torch.dtype) -> Tensor:
    return place_of_extreme(input, "argmax", dimension).to(output_type)


@op("ArgMin")
def argmin(input: Tensor, dimension: int, *, output_type: torch.dtype) -> Tensor:
    return place_of_extreme(input, "argmin", dimension).to(output_type)


@helper
def place_of_extreme(x: Tensor, method: str, axis: int) -> Tensor:
    """TensorFlow starts from the dtype's finite limit, and moves on only to a better value.

    So it passes over NaN, which torch would choose.
    """
    if x.is_floating_point():
        limit = torch.finfo(x.dtype).max * (-1 if method == "argmax" else 1)
        x = torch.where(x > limit if method == "argmax" else x < limit, x.detach(), limit)
    return getattr(x.byte() if x.dtype == torch.bool else x, method)(axis)


@helper
def running(
    x: Tensor, method: str, start: float, axis: int, exclusive: bool, reverse: bool
) -> Tensor:
    x = x.flip(axis) if reverse else x
    if exclusive:
        first = torch.full_like(x.narrow(axis, 0, min(x.shape[axis], 1)), start)
        x = torch.cat([first, x], axis).narrow(axis, 0, x.shape[axis])
    if method == "logcumsumexp" and torch.compiler.is_exporting():
        out = logsumexp_of_prefixes(x.movedim(axis, -1)).movedim(-1, axis)
    else:
        out = getattr(x, method)(axis).to(x.dtype)
    return out.flip(axis) if reverse else out


def logsumexp_of_prefixes(x: Tensor) -> Tensor:
    """ONNX export would scale all by one maximum, under which the smaller ones vanish."""
    places = torch.arange(x.shape[-1], device=x.device)
    rows = torch.where(places <= places.unsqueeze(1), x.unsqueeze(-2), -torch.inf)
    top = rows.detach().amax(-1, keepdim=True)
    terms = torch.where(rows.isinf() & (rows == top), 0, rows - top).exp()
    return terms.sum(-1).log() + top.squeeze(-1)


@op("Cumsum")
def cumsum(x: Tensor, axis: int, *, exclusive: bool, reverse: bool) -> Tensor:
    return running(x, "cumsum", 0, axis, exclusive, reverse)


@op("Cumprod")
def cumprod(x: Tensor, axis: int, *, exclusive: bool, reverse: bool) -> Tensor:
    return running(x, "cumprod", 1, axis, exclusive, reverse)


@op("CumulativeLogsumexp")
def cumulative_logsumexp(x: Tensor, axis: int, *, exclusive: bool, reverse: bool) -> Tensor:
    return running(x, "logcumsumexp", -torch.inf, axis, exclusive, reverse)

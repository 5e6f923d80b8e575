"""The op behind `embedding_bag`, and the short way for its usual calls."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_tensor
from torch_tfops._core.composite import composite
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.tracing import is_static, may_be_differentiated
from torch_tfops.embedding._lookup import as_factors, integers, is_making_a_program, look_up
from torch_tfops.embedding._primitives import Bags, DivideDerivative
from torch_tfops.segment._internal import (
    GROUPED,
    Add,
    CheckedIndices,
    Distinct,
    Edges,
    Gather,
    SparseLookup,
    Spread,
    TakeAlong,
    attempt_edges,
    integer_vector,
    is_prefix,
    reduce_edges,
)

OP = "embedding_bag"


def attempt(
    input: Any, table: Any, offsets: Any, mode: Any, sparse: Any, weights: Any, *options: Any
) -> Tensor | None:
    """The usual calls go straight to the kernels, which check them. Any other call gives None."""
    has_last, padding = options
    if not (is_ordinary(input) and is_ordinary(table) and table.ndim == 2):
        return None
    if type(sparse) is not bool or not (mode == "sum" or (mode == "mean" and weights is None)):
        return None
    if padding is not None and not (type(padding) is int and 0 <= padding < len(table)):
        return None
    if weights is not None and not (is_ordinary(weights) and weights.shape == input.shape):
        return None
    if input.ndim != 1:
        if input.ndim != 2 or offsets is not None or type(has_last) is not bool:
            return None
        input, offsets, has_last = input.flatten(), _offsets_of_rows(input), False
    if (bags := Bags.attempt(input, offsets, has_last, padding, OP)) is None:
        return None
    ids, order, ends = bags
    edges = input, ids, None if padding is None else order, ends
    weights = None if weights is None else weights.reshape(-1, 1)
    if sparse and table.requires_grad:
        return SparseLookup.attempt(table, weights, ends.numel(), *edges, mode, OP)
    return attempt_edges(OP, table, weights, edges, mode)


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    mode = _checked_mode(mode, scale_grad_by_freq, sparse, per_sample_weights)
    indices = _checked_indices(input, weight)
    weights = _checked_weights(per_sample_weights, input, weight)
    padding = _checked_padding(padding_idx, weight.shape[0])
    has_last = include_last_offset and input.ndim == 1
    starts = _checked_offsets(offsets, input, weight, has_last)
    ids, order, ends = Bags.op(indices, starts, has_last, padding, OP)
    gather = Gather(
        OP, Edges(indices, ids, None if padding is None else order, ends), ends.shape[0]
    )
    if mode == "max":
        return _largest(gather, weight)
    if scale_grad_by_freq and (may_be_differentiated(weight) or is_making_a_program()):
        if sparse and may_be_differentiated(weight):
            raise NotImplementedError(f"{OP}: scale_grad_by_freq needs sparse=False, as in torch")
        gather, weight = _divided_by_frequency(gather, indices, weight)
    return look_up(gather, weight, weights, mode, sparse and not scale_grad_by_freq)


def _largest(gather: Gather, table: Tensor) -> Tensor:
    """Unlike a segment max, this gives the whole gradient to the first of several winners."""
    if not (may_be_differentiated(table) or is_making_a_program()):
        return reduce_edges(gather, table, None, "max")
    indices, ids, order, ends = gather.edges
    assert indices is not None
    winners = GROUPED(table.detach(), ids, ends, order, "argmax", indices)
    # An empty bag's winner is -1, and so is its row, which is dropped.
    rows = pad(indices, (1, 0), value=-1).gather(0, winners.flatten() + 1).view(winners.shape)
    return TakeAlong.op(table, rows, 0, table.shape[0], False, True, OP)


def _divided_by_frequency(gather: Gather, indices: Tensor, table: Tensor) -> tuple[Gather, Tensor]:
    """This takes a copy: of the table, or of the rows used if those are fewer."""
    rows, length = table.shape[0], indices.shape[0]
    counts = Add.op(torch.ones_like(indices), indices, rows, "sum")
    if is_static(rows) and is_static(length) and length < rows:
        table, counts = Spread.op(table, indices, "sum"), counts[indices]
        own_rows = torch.arange(length, device=table.device)
        gather = gather._replace(edges=gather.edges._replace(indices=own_rows))
    return gather, DivideDerivative.op(table, counts.clamp(min=1))


def _offsets_of_rows(input: Tensor) -> Tensor:
    return torch.arange(input.shape[0], device=input.device) * input.shape[1]


def _checked_mode(given: str, by_frequency: bool, sparse: bool, weights: Tensor | None) -> str:
    mode = given.lower()
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"{OP}: mode must be sum, mean or max, got {given!r}")
    if mode == "max" and (by_frequency or sparse):
        name = "sparse" if sparse else "scale_grad_by_freq"
        raise ValueError(f"{OP}: {name}=True needs mode sum or mean, got {given!r}")
    if weights is not None and mode != "sum":
        raise NotImplementedError(f"{OP}: per_sample_weights needs mode sum, got {given!r}")
    return mode


def _checked_indices(input: Tensor, table: Tensor) -> Tensor:
    """Returns `input` as one vector of rows of the table."""
    check_tensor(OP, "weight", table, dtypes.FLOATS)
    if table.ndim != 2:
        raise ValueError(f"{OP}: weight must be 2-D, got shape {list(table.shape)}")
    input = integers(OP, "input", input, "weight", table)
    if input.ndim not in (1, 2):
        raise ValueError(f"{OP}: input must be 1-D or 2-D, got shape {list(input.shape)}")
    return CheckedIndices.op(input.flatten(), None, table.shape[0], OP, "input", "weight")


def _checked_weights(weights: Tensor | None, input: Tensor, table: Tensor) -> Tensor | None:
    if weights is None:
        return None
    if weights.ndim != input.ndim or not is_prefix(OP, weights.shape, input.shape):
        raise ValueError(
            f"{OP}: per_sample_weights must have input's shape, {list(input.shape)}, "
            f"got {list(weights.shape)}"
        )
    return as_factors(OP, "per_sample_weights", weights, "weight", table)


def _checked_padding(padding: int | None, rows: int) -> int | None:
    if padding is None:
        return None
    if not -rows <= padding < rows:
        raise IndexError(f"{OP}: padding_idx is {padding}, but weight has {rows} rows")
    return padding + rows if padding < 0 else padding


def _checked_offsets(
    offsets: Tensor | None, input: Tensor, table: Tensor, has_last: bool
) -> Tensor:
    if input.ndim == 2:
        if offsets is not None:
            raise ValueError(f"{OP}: offsets must be None, since each row of a 2-D input is a bag")
        return _offsets_of_rows(input)
    if offsets is None:
        raise ValueError(f"{OP}: a 1-D input needs offsets, got None")
    offsets = integers(OP, "offsets", offsets, "weight", table)
    if has_last and offsets.shape == (0,):
        raise ValueError(f"{OP}: offsets must start at 0, but has no elements")
    return integer_vector(OP, "offsets", offsets, table)


def _renormalized_rows(
    input: Tensor, weight: Tensor, max_norm: float, norm_type: float
) -> tuple[Tensor, Tensor]:
    indices = _checked_indices(input, weight)
    if is_ordinary(indices) and indices.is_cpu:  # which only spares work, so no device waits for it
        indices = Distinct.op(indices, indices, weight.shape[0], OP)[0][0]
    rows = dtypes.widened(weight.index_select(0, indices))
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    factors = torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    return indices, dtypes.cast(rows * factors, weight.dtype)


# No op changes its arguments, so the function writes these rows for `max_norm`.
RENORMALIZED_ROWS = composite(
    "embedding_renormalized_rows(Tensor input, Tensor weight, float max_norm, float norm_type) "
    "-> (Tensor indices, Tensor rows)",
    _renormalized_rows,
)
EMBEDDING_BAG = composite(
    "embedding_bag(Tensor input, Tensor weight, Tensor? offsets=None, *, "
    'bool scale_grad_by_freq=False, str mode="mean", bool sparse=False, '
    "Tensor? per_sample_weights=None, bool include_last_offset=False, SymInt? padding_idx=None) "
    "-> Tensor",
    _embedding_bag,
)

"""Takes sparse and jagged tensors apart. Each stored entry counts, even a zero or a repeat."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tfops._torch.sparse import stored_entries
from torch_tfops._torch.tracing import assert_on_device, is_compiling

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.jagged)


class Entries(NamedTuple):
    ids: Tensor
    weights: Tensor | None
    # Where the entries lie: a row of coordinates for each dimension, or else one of CSR offsets.
    places: Tensor
    shape: list[int]  # whose last size means nothing


def entries_of(op: str, name: str, ids: Any, weights_name: str, weights: Any) -> Entries:
    _check_layout(op, name, ids)
    if ids.is_nested:
        values, offsets, factors = jagged_entries(op, name, ids, weights_name, weights)
        return Entries(values, factors, offsets, [ids.shape[0], 0])
    if weights is None:
        pattern, values = _parts(ids)
        return Entries(values, None, _places(ids, pattern), list(ids.shape))
    _check_layout(op, weights_name, weights)
    if weights.is_nested or weights.shape != ids.shape:
        raise ValueError(
            f"{op}: {weights_name} must have the shape of {name}, {list(ids.shape)}, "
            f"got {list(weights.shape)}"
        )
    if weights.layout != ids.layout:
        raise ValueError(
            f"{op}: {weights_name} must have the layout of {name}, {ids.layout}, "
            f"got {weights.layout}"
        )
    (pattern, values), (other, factors) = _parts(ids), _parts(weights)
    _check_same_places(op, name, pattern, weights_name, other)
    if weights.is_sparse and weights.requires_grad and torch.is_grad_enabled():
        # Torch differentiates the values of coalesced tensors only.
        factors = weights.coalesce().values()
        if len(factors) != len(values):
            raise ValueError(
                f"{op}: {weights_name} requires grad, so no two of its entries may have the same "
                f"indices; got {len(values)} entries in {len(factors)} places"
            )
        if not weights.is_coalesced():
            pattern, values = _parts(ids.coalesce())
    return Entries(values, factors, _places(ids, pattern), list(ids.shape))


def jagged_entries(
    op: str, name: str, ids: Any, weights_name: str, weights: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the values, their offsets with the last, and the values of the weights."""
    _check_jagged(op, name, ids)
    packed = ids.contiguous()
    if weights is None:
        return packed.values(), packed.offsets(), None
    _check_jagged(op, weights_name, weights)
    factors = weights.contiguous()
    _check_same_places(op, name, [packed.offsets()], weights_name, [factors.offsets()])
    return packed.values(), packed.offsets(), factors.values()


def _parts(tensor: Tensor) -> tuple[list[Tensor], Tensor]:
    if not tensor.is_sparse:
        return [tensor.crow_indices(), tensor.col_indices()], tensor.values().flatten()
    indices, values = stored_entries(tensor)
    return [indices], values


def _places(tensor: Tensor, pattern: list[Tensor]) -> Tensor:
    if tensor.is_sparse or tensor.ndim == 2:
        return pattern[0]
    # Each matrix of a batch has as many entries as the next.
    offsets, each = pattern[0].long().flatten(0, -2), pattern[1].shape[-1]
    count = math.prod(tensor.shape[:-2])
    starts = offsets[:, :-1] + torch.arange(count, device=offsets.device).unsqueeze(1) * each
    return torch.cat([starts.flatten(), starts.new_full((1,), count * each)])


def _check_layout(op: str, name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.layout not in _LAYOUTS:
        raise TypeError(f"{op}: {name} must be a COO, CSR or jagged tensor, got {_kind(value)}")
    if not value.is_nested and (value.dense_dim() > 0 or value.ndim == 0):
        raise ValueError(
            f"{op}: {name} must have sparse dimensions only, "
            f"got {value.sparse_dim()} sparse and {value.dense_dim()} dense"
        )


def _check_jagged(op: str, name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.layout != torch.jagged:
        raise TypeError(f"{op}: {name} must have the layout torch.jagged, got {_kind(value)}")
    if value.ndim != 2:
        raise ValueError(f"{op}: a jagged {name} must be 2-D, got {value.ndim} dimensions")


def _check_same_places(
    op: str, name: str, pattern: list[Tensor], other_name: str, other: list[Tensor]
) -> None:
    for ours, theirs in zip(pattern, other, strict=True):
        cannot_read = is_compiling() or (ours.is_cuda and ours.device == theirs.device)
        if cannot_read and ours.shape == theirs.shape:
            assert_on_device((ours == theirs).all(), f"{op}: {other_name} must match {name}")
        elif ours.device != theirs.device or not torch.equal(ours, theirs):
            raise ValueError(
                f"{op}: {other_name} must have the entries of {name}, in the same order and on the "
                f"same device, got {theirs} for {ours}. Note that to_sparse() leaves out zeros."
            )


def _kind(value: Any) -> Any:
    return value.layout if isinstance(value, Tensor) else type(value).__name__

"""How far a result or a gradient is from TensorFlow's."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_tfops.convert._reading.protos import as_torch

_SMALLEST_SCALE = 1e-4
_MASK = 1e9  # a value this large stands for infinity, and sets no scale for the others
_SMALLEST_NORM = 1e-6


def is_float(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def result_error(found: Tensor, wanted: Tensor) -> float:
    """For floats, a share of the largest value. For integers, the share of them that differ."""
    if found.shape != wanted.shape or found.dtype != wanted.dtype:
        return math.inf
    if not found.numel():
        return 0.0
    agrees = (found == wanted) | (found.isnan() & wanted.isnan())
    if not is_float(found):
        return 1 - float(agrees.double().mean())
    wide = torch.complex128 if found.is_complex() else torch.float64
    found, wanted = found.to(wide), wanted.to(wide)
    sizes = wanted.abs().nan_to_num(0, 0)
    scale = max(float(sizes.where(sizes < _MASK, 0).max()), _SMALLEST_SCALE)
    errors = torch.where(agrees, 0, (found - wanted).abs() / sizes.clamp(min=scale))
    return float(errors.nan_to_num(math.inf, math.inf).max())


def fingerprint(value: Any) -> int:
    """Equal for a weight and its transpose. Weights are paired by value, and never by our names."""
    tensor = value.detach() if isinstance(value, Tensor) else as_torch(value)
    if not tensor.numel():
        return 0
    flat = tensor.flatten().double().nan_to_num()
    return hash((flat.numel(), *(float(x) for x in (flat[0], flat[-1], *flat.aminmax()))))


def gradient_errors(
    ours: Mapping[str, tuple[Tensor, Tensor]],
    theirs: list[tuple[Tensor, Tensor | None]],
    smallest_share: float,
) -> dict[str, float | None]:
    """By name, a share of the gradient's norm, or None if TensorFlow gives no gradient.

    Both hold values with their gradients. One of ours for which they have no value is left out.
    A norm counts as at least `smallest_share` of the largest.
    """
    peers: dict[int, list[tuple[Tensor, Tensor | None]]] = {}
    for value, grad in theirs:
        peers.setdefault(fingerprint(value), []).append((value, grad))
    # A gradient that is 0 in theory, as that of a bias before a batch norm, is all rounding.
    norms = [float(x.double().nan_to_num(0, 0, 0).norm()) for _, x in theirs if x is not None]
    floor = max(smallest_share * max(norms, default=0), _SMALLEST_NORM)
    errors: dict[str, float | None] = {}
    for name, (value, grad) in ours.items():
        candidates = []
        for other, wanted in peers.get(fingerprint(value), ()):
            if _are_same(value, other):
                candidates.append((grad, wanted))
            if value.ndim == 2 and _are_same(value.T, other):
                candidates.append((grad.T, wanted))
        if candidates:
            found = [_distance(x, wanted, floor) for x, wanted in candidates if wanted is not None]
            # Equal weights, such as biases of zeros, cannot be told apart.
            is_unused = len(found) < len(candidates) and not grad.any()
            errors[name] = None if is_unused else min(found, default=None)
    return errors


def _are_same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first.nan_to_num(), second.nan_to_num())


def _distance(found: Tensor, wanted: Tensor, floor: float) -> float:
    """Norms forgive the few elements for which rounding flips a ReLU or a max."""
    is_known = wanted.isfinite()
    found, wanted = found[is_known].double(), wanted[is_known].double()
    return float((found - wanted).norm().nan_to_num(math.inf)) / max(float(wanted.norm()), floor)

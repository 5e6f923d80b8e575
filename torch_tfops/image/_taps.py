"""Which inputs each output of a resize reads along one axis, and with what weights.

Positions are worked out in float32 and in TensorFlow's order, since one that rounds the other way
reads another pixel.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tfops._torch.tracing import larger

# Both are `[outputs, taps]`.
Taps = tuple[Tensor, Tensor]
Filter = Callable[[Tensor], Tensor]

_LONGEST_REMEMBERED = 4096
_CUBIC_STEPS = 1024  # TensorFlow looks its bicubic weights up in a table of this length


class Axis(NamedTuple):
    inputs: int
    outputs: int
    align_corners: bool
    half_pixel_centers: bool
    device: torch.device


class FlatTaps(NamedTuple):
    """Tap `i` adds `weights[i]` times the input `sources[i]` to the output `targets[i]`."""

    sources: Tensor
    targets: Tensor  # which rise
    weights: Tensor
    outputs: int

    def transposed(self, inputs: int) -> "FlatTaps":
        targets, order = self.sources.sort(stable=True)
        return FlatTaps(self.targets[order], targets, self.weights[order], inputs)


def flat_taps(axis: Axis, method: str, antialias: bool) -> FlatTaps:
    if method == "nearest":
        sources = nearest(axis).unsqueeze(1)
        weights = torch.ones_like(sources, dtype=torch.float32)
    elif is_filtered(method, antialias):
        sources, weights = _filtered(axis, method, antialias)
    else:
        sources, weights = _UNFILTERED[method](axis)
    targets = torch.arange(axis.outputs, device=axis.device).unsqueeze(1).expand_as(sources)
    return FlatTaps(sources.flatten(), targets.flatten(), weights.flatten(), axis.outputs)


def remembered_taps(axis: Axis, method: str, antialias: bool) -> FlatTaps:
    """Working them out takes as long as resizing a small batch. What is kept is under 2 MB each."""
    is_small = max(axis.inputs, axis.outputs) <= _LONGEST_REMEMBERED
    return (_remembered if is_small else flat_taps)(axis, method, antialias)


@functools.lru_cache(32)
def _remembered(axis: Axis, method: str, antialias: bool) -> FlatTaps:
    with torch.inference_mode(False):  # a later call may save them for backward
        return flat_taps(axis, method, antialias)


def is_filtered(method: str, antialias: bool) -> bool:
    return method in FILTERS and (antialias or method not in _UNFILTERED)


def nearest(axis: Axis) -> Tensor:
    places = _places(axis, 0.5 if axis.half_pixel_centers else 0.0)
    below = places.floor()
    return _clamped(below + (places - below >= 0.5) if axis.align_corners else below, axis)


def _bilinear(axis: Axis) -> Taps:
    centers = _centers(axis)
    fraction = centers - centers.floor()
    sources = torch.stack([centers.floor(), centers.ceil()], 1)
    return _clamped(sources, axis), torch.stack([1 - fraction, fraction], 1)


def _bicubic(axis: Axis) -> Taps:
    centers = _centers(axis).unsqueeze(1)
    fraction = ((centers - centers.floor()) * _CUBIC_STEPS).round() / _CUBIC_STEPS
    steps = _count(4, axis) - 1
    sources, distances = centers.floor() + steps, (steps - fraction).abs()
    if not axis.half_pixel_centers:
        return _clamped(sources, axis), _cubic(distances, -0.75)
    inside = (sources >= 0) & (sources < axis.inputs)
    return _clamped(sources, axis), _normalized(_cubic(distances) * inside)


def _area(axis: Axis) -> Taps:
    starts, ends = _places(axis, 0.0).unsqueeze(1), _places(axis, 1.0).unsqueeze(1)
    scale = _scale(axis)
    first, last = starts.floor(), torch.maximum(ends.ceil() - 1, starts.floor())
    sources, shares = _spans(first, last, _most_inputs_for_each_output(axis) + 2, axis)
    overlaps = torch.minimum(sources + 1, ends) - torch.maximum(sources, starts)
    # Aligned corners give a single input no width.
    return _clamped(sources, axis), shares * (overlaps / scale).nan_to_num(1.0)


def _filtered(axis: Axis, method: str, antialias: bool) -> Taps:
    """With `antialias`, a filter is widened to cover all the inputs that an output replaces."""
    radius, function = FILTERS[method]
    scale = 1 / (
        torch.ones((), dtype=torch.float32, device=axis.device) * (axis.outputs / axis.inputs)
    )
    widening = scale.clamp(min=1) if antialias else 1.0
    centers = ((_count(axis.outputs, axis) + 0.5) * scale).unsqueeze(1)
    first = (centers - radius * widening - 0.5).ceil().clamp(0, axis.inputs - 1)
    last = (centers + radius * widening - 0.5).floor().clamp(0, axis.inputs - 1)
    most = math.ceil(2 * radius) * (_most_inputs_for_each_output(axis) if antialias else 1) + 1
    sources, shares = _spans(first, last, most, axis)
    distances = ((sources + 0.5 - centers) * (1 / widening)).abs()
    return sources.long(), _normalized(shares * function(distances) * (distances < radius))


def _count(count: int, axis: Axis) -> Tensor:
    return torch.arange(count, dtype=torch.float32, device=axis.device)


def _scale(axis: Axis) -> float:
    if axis.align_corners and axis.outputs > 1:
        return (axis.inputs - 1) / (axis.outputs - 1)
    return axis.inputs / axis.outputs


def _places(axis: Axis, offset: float) -> Tensor:
    """Where the point `offset` into each output lies among the inputs."""
    return (_count(axis.outputs, axis) + offset) * _scale(axis)


def _centers(axis: Axis) -> Tensor:
    return _places(axis, 0.5) - 0.5 if axis.half_pixel_centers else _places(axis, 0.0)


def _clamped(sources: Tensor, axis: Axis) -> Tensor:
    return sources.long().clamp(0, axis.inputs - 1)


def _normalized(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True)


def _most_inputs_for_each_output(axis: Axis) -> int:
    outputs = larger(axis.outputs - 1, 1) if axis.align_corners else axis.outputs
    return (axis.inputs + outputs - 1) // outputs


def _spans(first: Tensor, last: Tensor, taps: int, axis: Axis) -> Taps:
    """The sources from `first` to `last`, and each tap's share of its source's weight.

    A weight of 0 would turn an infinity into NaN, so spare taps repeat the last source. Their
    shares are 1/2, 1/4 and so on, which round nothing.
    """
    sources = first + _count(taps, axis)
    halvings = torch.minimum(sources + 1, first + (taps - 1)) - last
    return torch.minimum(sources, last), torch.exp2(-halvings.clamp(0, 64))


def _cubic(x: Tensor, a: float = -0.5) -> Tensor:
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    return torch.where(x <= 1, near, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a)


def _mitchell(x: Tensor) -> Tensor:
    near = (7 / 6 * x - 2) * x * x + 8 / 9
    return torch.where(x < 1, near, ((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9)


_UNFILTERED = {"bilinear": _bilinear, "bicubic": _bicubic, "area": _area}
# The radius, and the weight at a distance within it.
FILTERS: dict[str, tuple[float, Filter]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
    "mitchellcubic": (2, _mitchell),
    "gaussian": (1.5, lambda x: torch.exp(-2 * x * x)),
    "lanczos3": (3, lambda x: torch.sinc(x) * torch.sinc(x / 3)),
    "lanczos5": (5, lambda x: torch.sinc(x) * torch.sinc(x / 5)),
}

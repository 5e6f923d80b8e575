"""Resampling as weighted segment sums. Exported programs hold this too."""

import math

from torch import Tensor

from torch_tfops._torch.tracing import is_static
from torch_tfops.image._pixels import in_each
from torch_tfops.image._taps import FlatTaps
from torch_tfops.segment import sparse_segment_sum


def resample(images: Tensor, down: FlatTaps, across: FlatTaps) -> Tensor:
    """Columns cost more than rows, so they are mixed while the images are lowest."""
    heights, images = (images.shape[1], down.outputs), images.float()
    if all(map(is_static, heights)) and heights[0] < heights[1]:
        return _mix_rows(_mix_columns(images, across), down)
    return _mix_columns(_mix_rows(images, down), across)


def _mix_columns(images: Tensor, taps: FlatTaps) -> Tensor:
    """As the rows of a transposed copy, so that all lines share one set of indices."""
    mixed = _mix_rows(images.movedim(2, 0).unsqueeze(0), taps)
    return mixed.squeeze(0).movedim(0, 2).contiguous()


def _mix_rows(images: Tensor, taps: FlatTaps) -> Tensor:
    batch, height, *row = images.shape
    mixed = sparse_segment_sum(
        images.contiguous().view(batch * height, math.prod(row)),
        in_each(batch, height, taps.sources).flatten(),
        in_each(batch, taps.outputs, taps.targets).flatten(),
        batch * taps.outputs,
        weights=taps.weights.expand(batch, taps.weights.shape[0]).flatten(),
    )
    return mixed.reshape(batch, taps.outputs, *row)

"""How the primitives are told where windows lie. csrc/common/pooling/call.h has the same terms.

`axes` holds the fields of an `Axis` for each of 1 to 3 adjacent dimensions. `inner_dims` more
dimensions follow them, and any number come before.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

NO_TAP = 255


class Axis(NamedTuple):
    input: int
    output: int
    window: int
    stride: int
    dilation: int
    before: int  # the padding; what comes after follows from `output`


_FIELDS = len(Axis._fields)


def unpack(axes: Sequence[int]) -> list[Axis]:
    return [Axis(*axes[start : start + _FIELDS]) for start in range(0, len(axes), _FIELDS)]


def has_taps(axes: Sequence[int]) -> bool:
    """Whether a byte can number the elements of a window."""
    return math.prod(axes[2::_FIELDS]) <= NO_TAP


def input_shape(like: Tensor, axes: Sequence[int], inner_dims: int) -> list[int]:
    return _with_sizes(like, axes[0::_FIELDS], inner_dims)


def output_shape(like: Tensor, axes: Sequence[int], inner_dims: int) -> list[int]:
    return _with_sizes(like, axes[1::_FIELDS], inner_dims)


def _with_sizes(like: Tensor, sizes: Sequence[int], inner_dims: int) -> list[int]:
    end = like.ndim - inner_dims
    return [*like.shape[: end - len(sizes)], *sizes, *like.shape[end:]]

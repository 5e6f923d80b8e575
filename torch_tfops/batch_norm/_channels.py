"""The vocabulary of the batch norm primitives.

Each takes `axes`: the axes of `x`, in rising order, that index its channels. Sums run over the
others. An *array* has the shape and dtype of `x`. A *vector* has a value for each channel, in the
dtype that arithmetic on `x` is done in.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from torch_tfops._core import dtypes

Axes = Sequence[int]


def other_axes(x: Tensor, axes: Axes) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def per_channel(x: Tensor, axes: Axes) -> int:
    """The number of elements in each channel."""
    return math.prod([x.shape[axis] for axis in other_axes(x, axes)])


def total(array: Tensor, axes: Axes) -> Tensor:
    summed = other_axes(array, axes)
    return (array.sum(summed) if summed else array.clone()).contiguous()


def spread(vector: Tensor, x: Tensor, axes: Axes) -> Tensor:
    """A view of `vector` that broadcasts against `x`."""
    return spread_over(vector, x.shape, axes)


def spread_over(vector: Tensor, shape: Sequence[int], axes: Axes) -> Tensor:
    return vector.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])


def new_vector(x: Tensor, axes: Axes) -> Tensor:
    return x.new_empty([x.shape[axis] for axis in axes], dtype=dtypes.accumulator(x.dtype))

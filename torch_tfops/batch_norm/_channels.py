"""The vocabulary of the batch norm primitives.

Each takes `axes`: the axes of `x`, in rising order, that index its channels. Sums run over the
others. An *array* has the shape and dtype of `x`. A *vector* has a value for each channel, in the
dtype that arithmetic on `x` is done in.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.rules import all_batch_first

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
    return vector.reshape([size if axis in axes else 1 for axis, size in enumerate(x.shape)])


def new_vector(x: Tensor, axes: Axes) -> Tensor:
    return x.new_empty([x.shape[axis] for axis in axes], dtype=dtypes.accumulator(x.dtype))


def check_devices(x: Tensor, *others: Any) -> None:
    """For fake kernels, which are also given a meta tensor that stands beside real ones."""
    for other in others:
        if isinstance(other, Tensor) and other.device != x.device:
            raise ValueError(f"every tensor must be on x's device, {x.device}, got {other.device}")


def as_more_channels(
    op: Callable[..., Any], info: Any, in_dims: tuple[Any, ...], *args: Any
) -> tuple[Any, Any]:
    """The vmap rule of every primitive: the batch becomes the first of the channel axes."""
    *operands, axes = all_batch_first(args, in_dims, info.batch_size)
    out = op(*operands, [0, *(axis + 1 for axis in axes)])
    return out, (0 if isinstance(out, Tensor) else (0,) * len(out))

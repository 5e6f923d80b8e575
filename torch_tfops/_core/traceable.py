"""What portable forms need to be traced at any size, and to stay right in ONNX and AOTInductor."""

import torch
from torch import Tensor

from torch_tfops._torch.lowering import is_lowering
from torch_tfops._torch.tracing import assert_on_device, assert_on_sizes


def checked(integers: Tensor, is_bad: Tensor, message: str) -> Tensor:
    """Returns `integers`, by way of ops that fail if anything is bad. The result must be used.

    Where a runtime does not fail after all, they become zeros, which are harmless as indices.
    """
    faults = is_bad.long().sum()  # in ONNX, `any` of nothing is true
    assert_on_device(faults == 0, message)
    return integers * (zero_or_error(faults)[0] + (faults == 0).long())


def zero_or_error(faults: Tensor) -> Tensor:
    """A vector of one zero. If `faults` is not 0, it is scattered past the end of a row.

    ONNX has no assertions, and wraps negative indices. ONNX Runtime refuses this scatter on the
    CPU, and skips it on CUDA. A provider with no check at all writes to the spare row. Inductor
    leaves it to torch, which raises outside its threads.
    """
    rows, column = faults.new_zeros(2, 1), (faults != 0).long().view(1, 1)
    return rows.scatter_reduce(1, column, faults.new_zeros(1, 1), "amax")[0]


def size_from(count: Tensor) -> int:
    """A size that depends on data. `count` must have been checked."""
    size: int = count.item()  # type: ignore[assignment]
    assert_on_sizes(size >= 0)
    return size


def is_empty(tensor: Tensor) -> bool:
    """False if the sizes are symbolic, which the code that follows must then serve at 0 too."""
    return (tensor.numel() == 0) is True


def truncated_quotient(integers: Tensor, positive: Tensor | int) -> Tensor:
    """ONNX export would do `div` with a rounding mode in float32."""
    floor = integers // positive
    return floor + ((floor < 0) & (floor * positive != integers))


def add_at(totals: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`totals.index_add_`, which ONNX Runtime would run with a race between equal indices."""
    if not is_lowering():
        return totals.index_add_(dim, index, source)
    index = index[(..., *[None] * (source.ndim - dim - 1))]
    return totals.scatter_add(dim, index.expand(source.shape), source)


def change_of(x: Tensor) -> Tensor:
    """Zeros with the gradient of `x`. An infinity or NaN stays as it is, since it must."""
    point = x.detach()
    return x - torch.where(point.isfinite(), point, 0)


def with_gradient_of(changes: Tensor, result: Tensor) -> Tensor:
    """Returns `result`, if `changes` is 0 or else equals it, as a sum of `change_of` would."""
    return result.detach() - (0 - changes)  # adding 0.0 would lose the sign of -0.0


def zeros_with_gradient_of(x: Tensor) -> Tensor:
    """As `change_of`, but 0 at an infinity too, which no arithmetic can give with a gradient.

    A scatter keeps one of the values that share a place, and yet gives each of them the gradient.
    """
    zeros = torch.zeros_like(x)
    values = torch.stack([zeros, x, zeros], -1)  # so a zero stays, in either order of writing
    places = torch.zeros_like(values, dtype=torch.int64)
    kept = zeros.unsqueeze(-1).scatter(-1, places, values).squeeze(-1)
    # If a runtime keeps an infinity after all, the value is still 0, and the gradient NaN.
    return torch.where(kept == 0, kept * (1 + kept.detach()), 0)

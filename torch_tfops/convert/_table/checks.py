"""Assertions, and the checks on indices that compiled code and ONNX would leave out."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import DEVICE, helper, tfops, torch
from torch_tfops.convert._sizes import as_sizes, as_truth, is_natural
from torch_tfops.convert._table.registry import Index, op


@op("_Assert")
def assertion(condition: Index, *, message: str) -> Any:
    """Returns a token; see `_passes/checks.py`."""
    return as_sizes(True) if condition is True else check(as_truth(condition), message, DEVICE)


@helper
def check(condition: Any, message: str, device: Any = None) -> Tensor:
    """Raises unless `condition` holds. Returns a token, on which a result can be made to depend."""
    device = condition.device if isinstance(condition, Tensor) else device
    return tfops.export.checked(torch.ones((), dtype=torch.bool, device=device), condition, message)


@op("CheckNumerics", "CheckNumericsV2")
def check_numerics(tensor: Tensor, *, message: str) -> Tensor:
    return tfops.export.checked(tensor, tensor.isfinite(), f"{message}: found NaN or infinity")


@op("_Token")
@helper
def token_of(checked: Tensor) -> Tensor:
    """True, since `checked` has no NaN, and computed from it."""
    return checked.isnan().long().sum() == 0


@op("_After")
def after(value: Tensor, token: Index) -> Tensor:
    return value if token is True else after_check(value, token)


@helper
def after_check(value: Tensor, token: Any) -> Tensor:
    """A traced graph runs only the checks that a result depends on."""
    if not torch.compiler.is_compiling():
        return value
    return tfops.export.checked(value, token, "an assertion failed")


def not_negative(tensor: Tensor, number: Any, what: str) -> Tensor:
    """Returns `tensor`. Torch gives a meaning to some negative numbers that TensorFlow rejects."""
    if is_natural(number):
        return tensor
    return tfops.export.checked(tensor, as_truth(number >= 0), f"{what} must not be negative")


@helper
def in_range(indices: Tensor, size: int) -> Tensor:
    """For `index_select` and `gather`, which refuse a negative index only when they run eagerly."""
    if not torch.compiler.is_compiling():
        return indices
    return tfops.export.checked(indices, (indices >= 0) & (indices < size), "index out of range")

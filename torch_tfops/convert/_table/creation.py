"""New tensors: fills and ranges."""

from torch import Tensor

from torch_tfops.convert._recording import DEVICE, Value, helper, torch
from torch_tfops.convert._table.registry import Index, op, unary

unary(ZerosLike=torch.zeros_like, OnesLike=torch.ones_like)


@op("Fill")
def fill(dims: list[int], value: Index, *, T: torch.dtype) -> Tensor:
    if isinstance(value, Tensor) or (isinstance(value, Value) and value.static.dtype is not None):
        return value.expand(dims).contiguous()
    return torch.full(dims, value, dtype=T, device=DEVICE)


@op("Empty")
def empty(shape: list[int], *, dtype: torch.dtype, init: bool) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@op("Range")
def arange(start: float, limit: float, delta: float, *, Tidx: torch.dtype) -> Tensor:
    if Tidx.is_floating_point:
        return float_range(start, limit, delta, Tidx, DEVICE)
    return torch.arange(start, limit, delta, dtype=Tidx, device=DEVICE)


@helper
def float_range(
    start: float, limit: float, delta: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """TensorFlow counts the elements in their own precision, and torch in float64."""
    if delta != 1:
        ends = torch.tensor([start, limit, delta], dtype=dtype, device="cpu")
        count = ((ends[1] - ends[0]) / ends[2]).abs().ceil().long().item()
        return start + torch.arange(count, dtype=dtype, device=device) * delta
    return torch.arange(start, limit, dtype=dtype, device=device)


@op("LinSpace")
def linspace(start: Tensor, stop: Tensor, num: int) -> Tensor:
    return start.lerp(stop, torch.linspace(0, 1, num, dtype=start.dtype, device=DEVICE))

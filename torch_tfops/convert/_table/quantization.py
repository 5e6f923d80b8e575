"""Rounding to a grid, as quantisation-aware training does. `arithmetic.py` has `FakeQuant`."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import helper, torch
from torch_tfops.convert._table.registry import op


@op("QuantizeAndDequantizeV3")
@helper
def quantize_and_dequantize(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    bits: int,
    *,
    signed_input: bool,
    range_given: bool,
    narrow_range: bool,
    axis: int,
    round_mode: str = "HALF_TO_EVEN",
    clips_gradient: bool = False,
) -> Tensor:
    """The grid holds 0. The gradient is the identity, or that only inside the given range."""
    values, others = x.detach(), [dim for dim in range(x.ndim) if dim != axis]
    if range_given:
        shape = [-1 if dim == axis else 1 for dim in range(x.ndim)]
        low, high = low.detach().reshape(shape), high.detach().reshape(shape)
    elif others:
        low, high = values.amin(others, keepdim=True), values.amax(others, keepdim=True)
    else:
        low = high = values
    is_inside = (values >= low) & (values <= high)
    lowest = -(2 ** (bits - 1)) + narrow_range if signed_input else 0
    highest = 2 ** (bits - 1 if signed_input else bits) - 1

    # The side that needs the coarser grid sets it, and the other side's limit moves outward.
    largest = torch.finfo(x.dtype).max
    from_low = torch.where(lowest * low > 0, torch.full_like(low, lowest) / low, largest)
    from_high = torch.where(high > 0, torch.full_like(high, highest) / high, largest)
    by_low = from_low < from_high
    step = torch.where(by_low, low / (lowest or 1), high / highest)
    if range_given:
        values = values.clamp(low.where(by_low, lowest * step), high.where(~by_low, highest * step))
    scaled = values * from_low.minimum(from_high)
    rounded = (scaled.round() if round_mode == "HALF_TO_EVEN" else (scaled + 0.5).floor()) * step
    passed = (x - x.detach()).nan_to_num()
    return rounded + (passed.where(is_inside, 0) if clips_gradient else passed)


@op("QuantizeAndDequantizeV2")
def with_bits_as_attribute(x: Tensor, low: Tensor, high: Tensor, **attrs: Any) -> Tensor:
    del attrs["T"]
    return quantize_and_dequantize(x, low, high, attrs.pop("num_bits"), **attrs)


@op("QuantizeAndDequantizeV4")
def with_clipped_gradient(x: Tensor, low: Tensor, high: Tensor, **attrs: Any) -> Tensor:
    return with_bits_as_attribute(x, low, high, **attrs, clips_gradient=True)

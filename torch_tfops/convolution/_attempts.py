"""The usual 2-D convolution, which goes straight to torch. It is checked once for each shape."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_tfops._core.dtypes import FLOATS, FULL_FLOATS
from torch_tfops._core.windows import exact_steps
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.convolution._arguments import DEPTHWISE, as_call, as_grouped
from torch_tfops.convolution._convolve import as_weight, plan

# oneDNN reorders the filters in each call, which takes as long as applying them to this many.
_FEW_PIXELS = 256
_AS_PRODUCT = "a 1x1 filter is a matrix"


def attempt(op: str, input: Any, filters: Any, bias: Any, *options: Any) -> Tensor | None:
    """Returns None for a call that is not plain and channels-last, or that needs a copy."""
    strides, padding, data_format, dilations = options
    if not (is_ordinary(input) and type(padding) is str and (steps := exact_steps(strides))):
        return None
    if dilations is not None or not (data_format is None or data_format == "NHWC"):
        return None
    dtype, device = input.dtype, input.device
    if dtype not in FLOATS:
        return None
    for tensor in (filters,) if bias is None else (filters, bias):
        if not is_ordinary(tensor) or tensor.dtype != dtype or tensor.device != device:
            return None
    if input.is_cpu and (dtype not in FULL_FLOATS or torch.is_autocast_enabled("cpu")):
        return None
    shapes = input.shape, filters.shape, None if bias is None else bias.shape
    if (found := _remembered(op, shapes, steps, padding, input.is_cpu)) is None:
        return None
    if found is _AS_PRODUCT:
        return functional.linear(input, filters.flatten(0, 2).T, bias)
    weight = as_weight(as_grouped(filters) if op == DEPTHWISE else filters, -1, found[-1])
    return torch.conv2d(input.permute(0, 3, 1, 2), weight, bias, *found).permute(0, 2, 3, 1)


@functools.lru_cache(1024)
def _remembered(op: str, shapes: Any, strides: tuple[int, ...], padding: str, is_cpu: bool) -> Any:
    """Torch's stride, padding, dilation and groups, if the call needs no more; or `_AS_PRODUCT`."""
    tensors: Any = [
        None if shape is None else torch.empty(shape, device="meta") for shape in shapes
    ]
    input, filters, _, geometry, groups = as_call(op, 4, *tensors, strides, padding, None, None)
    if input.ndim != 4:
        return None
    pads, packed = plan(op, input.shape[1:3], filters, geometry)
    if packed or any(pad.needs_copy for pad in pads):
        return None
    is_pointwise = {*filters.shape[:2], *geometry.strides, groups} == {1} and op != DEPTHWISE
    if is_cpu and is_pointwise and math.prod(input.shape[:3]) <= _FEW_PIXELS:
        return _AS_PRODUCT
    return tuple(geometry.strides), tuple(pad.both_sides for pad in pads), (1, 1), groups

"""Convolutions and pooling, with their gradient ops."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from torch_tfops._core.windows import in_pairs
from torch_tfops.convert._recording import helper, tfops, torch
from torch_tfops.convert._table.registry import op

_Format = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]


def _spatial(values: Any, data_format: str) -> Any:
    """One number if all are equal, as people write it."""
    if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
        return values
    spatial = values[2:] if data_format[1] == "C" else values[1:-1]
    is_plain = sorted(values) == sorted([1, 1, *spatial])
    return spatial[0] if is_plain and len(set(spatial)) == 1 else values


def _options(
    strides: list[int],
    padding: str,
    data_format: str,
    explicit_paddings: list[int] | None,
    dilations: list[int] | None = None,
) -> dict[str, Any]:
    pads = in_pairs(explicit_paddings or []) if padding == "EXPLICIT" else padding
    options = {"strides": _spatial(strides, data_format), "padding": pads}
    if data_format[1] == "C":
        options["data_format"] = data_format
    if dilations and max(dilations) > 1:
        options["dilations"] = _spatial(dilations, data_format)
    return options


@helper
def transposed(function: Callable[..., Tensor], at: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `function` at `at`, which for a linear one may be zeros."""
    return torch.func.vjp(function, at)[1](grad)[0]


@helper
def filter_gradient(
    name: str, input: Tensor, sizes: list[int], grad: Tensor, **options: Any
) -> Tensor:
    return transposed(
        lambda f: getattr(tfops, name)(input, f, **options), grad.new_zeros(sizes), grad
    )


@helper
def input_gradient(
    name: str, sizes: list[int], filter: Tensor, grad: Tensor, **options: Any
) -> Tensor:
    return transposed(
        lambda x: getattr(tfops, name)(x, filter, **options), grad.new_zeros(sizes), grad
    )


def _convolution(name: str, takes_bias: bool = False) -> Callable[[Callable[..., Tensor]], None]:
    """Adds an op that has a convolution's attributes. They reach it as our functions take them.

    With `takes_bias`, it also adds the variant that `_passes/biases.py` gives one more input.
    """

    def decorate(function: Callable[..., Tensor]) -> None:
        def entry(
            *inputs: Any,
            strides: list[int],
            padding: str,
            dilations: list[int],
            data_format: _Format = "NDHWC",
            explicit_paddings: list[int] | None = None,
        ) -> Tensor:
            options = _options(strides, padding, data_format, explicit_paddings, dilations)
            count = function.__code__.co_argcount
            bias = {"bias": inputs[count]} if inputs[count:] else {}
            return function(*inputs[:count], **options, **bias)

        op(name, *[f"_Biased{name}"] * takes_bias, inputs_as=function)(entry)

    return decorate


@_convolution("Conv2D", takes_bias=True)
def conv2d(input: Tensor, filter: Tensor, **options: Any) -> Tensor:
    return tfops.conv2d(input, filter, **options)


@_convolution("Conv3D", takes_bias=True)
def conv3d(input: Tensor, filter: Tensor, **options: Any) -> Tensor:
    return tfops.conv3d(input, filter, **options)


@_convolution("DepthwiseConv2dNative", takes_bias=True)
def depthwise_conv2d(input: Tensor, filter: Tensor, **options: Any) -> Tensor:
    return tfops.depthwise_conv2d(input, filter, **options)


@_convolution("Conv2DBackpropInput", takes_bias=True)
def conv2d_transpose(sizes: list[int], filter: Tensor, grad: Tensor, **options: Any) -> Tensor:
    return tfops.conv2d_transpose(grad, filter, sizes, **options)


@_convolution("Conv3DBackpropInputV2", takes_bias=True)
def conv3d_transpose(sizes: list[int], filter: Tensor, grad: Tensor, **options: Any) -> Tensor:
    return tfops.conv3d_transpose(grad, filter, sizes, **options)


@_convolution("DepthwiseConv2dNativeBackpropInput")
def depthwise_transpose(sizes: list[int], filter: Tensor, grad: Tensor, **options: Any) -> Tensor:
    return input_gradient("depthwise_conv2d", sizes, filter, grad, **options)


@_convolution("Conv2DBackpropFilter")
def conv2d_filter(input: Tensor, sizes: list[int], grad: Tensor, **options: Any) -> Tensor:
    return filter_gradient("conv2d", input, sizes, grad, **options)


@_convolution("Conv3DBackpropFilterV2")
def conv3d_filter(input: Tensor, sizes: list[int], grad: Tensor, **options: Any) -> Tensor:
    return filter_gradient("conv3d", input, sizes, grad, **options)


@_convolution("DepthwiseConv2dNativeBackpropFilter")
def depthwise_filter(input: Tensor, sizes: list[int], grad: Tensor, **options: Any) -> Tensor:
    return filter_gradient("depthwise_conv2d", input, sizes, grad, **options)


@op("_Dilated")
def dilated(
    x: Tensor,
    filter: Tensor,
    rates: list[int],
    paddings: list[list[int]],
    crops: list[list[int]],
    *,
    is_depthwise: bool,
) -> Tensor:
    pads = [[paddings[dim][end] - crops[dim][end] for end in (0, 1)] for dim in (0, 1)]
    function = tfops.depthwise_conv2d if is_depthwise else tfops.conv2d
    return function(x, filter, 1, [[0, 0], *pads, [0, 0]], dilations=rates)


@op("MaxPool", "MaxPool3D")
def max_pool(
    input: Tensor,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: _Format,
    explicit_paddings: list[int] | None = None,
) -> Tensor:
    options = _options(strides, padding, data_format, explicit_paddings)
    return tfops.max_pool(input, _spatial(ksize, data_format), **options)


@op("MaxPoolV2")
def max_pool_v2(
    input: Tensor, ksize: list[int], strides: list[int], *, padding: str, data_format: _Format
) -> Tensor:
    return max_pool(input, ksize=ksize, strides=strides, padding=padding, data_format=data_format)


@op("AvgPool", "AvgPool3D")
def avg_pool(
    value: Tensor, *, ksize: list[int], strides: list[int], padding: str, data_format: _Format
) -> Tensor:
    options = _options(strides, padding, data_format, None)
    return tfops.avg_pool(value, _spatial(ksize, data_format), **options)


@op("MaxPoolWithArgmax")
def max_pool_with_argmax(
    input: Tensor,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    Targmax: torch.dtype,
    include_batch_in_index: bool,
) -> Any:
    options = "NHWC", Targmax, include_batch_in_index
    return tfops.max_pool_with_argmax(input, ksize, strides, padding, *options)


@op("MaxPoolGrad", "MaxPool3DGrad")
def max_pool_grad(
    input: Tensor,
    output: Tensor,
    grad: Tensor,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: _Format,
    explicit_paddings: list[int] | None = None,
) -> Tensor:
    pads = explicit_paddings or []
    return tfops.max_pool_grad(input, output, grad, ksize, strides, padding, pads, data_format)


@op("MaxPoolGradV2")
def max_pool_grad_v2(
    input: Tensor,
    output: Tensor,
    grad: Tensor,
    ksize: list[int],
    strides: list[int],
    *,
    padding: str,
    data_format: _Format,
) -> Tensor:
    return tfops.max_pool_grad(input, output, grad, ksize, strides, padding, [], data_format)


@op("MaxPoolGradWithArgmax")
def max_pool_grad_with_argmax(
    input: Tensor,
    grad: Tensor,
    argmax: Tensor,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    include_batch_in_index: bool,
) -> Tensor:
    start = 0 if include_batch_in_index else 1
    zeros = torch.zeros_like(input).flatten(start)
    return zeros.scatter_add(-1, argmax.long().flatten(start), grad.flatten(start)).view_as(input)


@op("MaxPoolGradGrad", "MaxPool3DGradGrad")
def max_pool_grad_grad(
    input: Tensor,
    output: Tensor,
    grad: Tensor,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: _Format,
) -> Tensor:
    return tfops.max_pool_grad_grad(input, output, grad, ksize, strides, padding, data_format)


@op("AvgPoolGrad", "AvgPool3DGrad")
def avg_pool_grad(
    shape: list[int],
    grad: Tensor,
    *,
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: _Format,
) -> Tensor:
    return tfops.avg_pool_grad(shape, grad, ksize, strides, padding, data_format)

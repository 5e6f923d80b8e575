"""The convolution functions. They check their arguments, and leave the arithmetic to torch."""

from typing import Any

from torch import Tensor

from torch_tfops._core.arguments import Sizes, TensorLike, as_tensor
from torch_tfops._core.windows import Padding
from torch_tfops.convolution._arguments import (
    DEPTHWISE,
    as_bias,
    as_call,
    as_geometry,
    as_operands,
    as_output_shape,
)
from torch_tfops.convolution._attempts import attempt
from torch_tfops.convolution._convolve import convolve, convolve_transposed


def arrange_filters(filters: TensorLike) -> Tensor:
    """`filters`, in the memory order from which a channels-last convolution needs no copy.

    The shape and values stay TensorFlow's. Use it once, on a parameter. Like a parameter in torch's
    own `channels_last` format, the result is dense but not contiguous.

    Example:
        >>> kernel = torch.nn.Parameter(tfops.arrange_filters(torch.randn(3, 3, 8, 16)))
        >>> kernel.shape, kernel.stride()
        (torch.Size([3, 3, 8, 16]), (24, 8, 1, 72))
    """
    filters = as_tensor("arrange_filters", "filters", filters)
    return filters.movedim(-1, 0).contiguous().movedim(0, -1)


def conv1d(
    input: TensorLike,
    filters: TensorLike,
    stride: Sizes | None,
    padding: Padding,
    data_format: str | None = "NWC",
    dilations: Sizes | None = None,
    *,
    bias: TensorLike | None = None,
) -> Tensor:
    """`conv2d` over one spatial dimension, with `filters` of `[width, in_channels, out_channels]`.

    `data_format` is "NWC" or "NCW".

    Example:
        >>> input = torch.tensor([1.0, 2.0, 3.0, 4.0]).reshape(1, 4, 1)
        >>> tfops.conv1d(input, torch.ones(3, 1, 1), stride=2, padding="SAME").flatten()
        tensor([6., 7.])
    """
    return _conv("conv1d", 3, input, filters, bias, stride, padding, data_format, dilations)


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NHWC",
    dilations: Sizes | None = None,
    *,
    bias: TensorLike | None = None,
) -> Tensor:
    """Slides `filters` over the two spatial dimensions of `input`, without flipping them.

    A filter that is larger than the padded input is an error, unless that input is empty.

    Args:
        input: Floats, int32 or int64, with any strides: one or more batch dimensions, then the
            spatial dimensions and the channels.
        filters: `[height, width, in_channels, out_channels]` in either data format, with the dtype
            of `input` unless autocast is on. If `input` has a multiple of `in_channels`, the
            convolution has that many groups.
        strides: The distance between windows: one number, one for each spatial dimension, or four
            in the order of `data_format`. None means 1.
        padding: "VALID" for none. "SAME" for `ceil(size / stride)` outputs, with any odd element
            of padding at the end. Or four `[before, after]` pairs in the order of `data_format`.
        data_format: "NHWC" or "NCHW".
        dilations: The distance between a window's elements, in the same forms as `strides`.
        bias: `[out_channels]`. The convolution adds it, which saves a pass over the result.

    Example:
        >>> input = torch.arange(16.0).reshape(1, 4, 4, 1)
        >>> tfops.conv2d(input, torch.ones(3, 3, 1, 1), strides=2, padding="SAME").squeeze()
        tensor([[45., 39.],
                [66., 50.]])
    """
    return _conv("conv2d", 4, input, filters, bias, strides, padding, data_format, dilations)


def conv3d(
    input: TensorLike,
    filters: TensorLike,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NDHWC",
    dilations: Sizes | None = None,
    *,
    bias: TensorLike | None = None,
) -> Tensor:
    """`conv2d` over three spatial dimensions, with `data_format` "NDHWC" or "NCDHW".

    `filters` is `[depth, height, width, in_channels, out_channels]`.

    Example:
        >>> tfops.conv3d(torch.zeros(8, 5, 6, 7, 3), torch.zeros(3, 3, 3, 3, 16), 2, "SAME").shape
        torch.Size([8, 3, 3, 4, 16])
    """
    return _conv("conv3d", 5, input, filters, bias, strides, padding, data_format, dilations)


def depthwise_conv2d(
    input: TensorLike,
    filter: TensorLike,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = None,
    dilations: Sizes | None = None,
    *,
    bias: TensorLike | None = None,
) -> Tensor:
    """Convolves each channel with filters of its own. See `conv2d` for the other arguments.

    Args:
        filter: `[height, width, channels, multiplier]`. Filter `m` of channel `c` gives the
            output's channel `c * multiplier + m`.
        dilations: If any is above 1, all strides must be 1.

    Example:
        >>> tfops.depthwise_conv2d([[[[1.0, 10.0]]]], [[[[2.0, 3.0], [4.0, 5.0]]]], 1, "VALID")
        tensor([[[[ 2.,  3., 40., 50.]]]])
    """
    return _conv(DEPTHWISE, 4, input, filter, bias, strides, padding, data_format, dilations)


def conv1d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: Sizes,
    strides: Sizes | None,
    padding: Padding = "SAME",
    data_format: str | None = "NWC",
    dilations: Sizes | None = None,
    *,
    bias: TensorLike | None = None,
) -> Tensor:
    """`conv2d_transpose` over one spatial dimension, with `data_format` "NWC" or "NCW".

    `filters` is `[width, out_channels, in_channels]`.

    Example:
        >>> input = torch.tensor([1.0, 10.0]).reshape(1, 2, 1)
        >>> tfops.conv1d_transpose(input, torch.ones(3, 1, 1), [1, 4, 1], 2).flatten()
        tensor([ 1.,  1., 11., 10.])
    """
    options = output_shape, strides, padding, data_format, dilations
    return _conv_transpose("conv1d_transpose", 3, input, filters, bias, *options)


def conv2d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: Sizes,
    strides: Sizes | None,
    padding: Padding = "SAME",
    data_format: str | None = "NHWC",
    dilations: Sizes | None = None,
    *,
    bias: TensorLike | None = None,
) -> Tensor:
    """The gradient of `conv2d` in its input: each pixel adds a copy of `filters` to the result.

    Elements that no window reaches are 0. See `conv2d` for the other arguments.

    Args:
        filters: `[height, width, out_channels, in_channels]`. If `output_shape` has a multiple of
            `out_channels`, the convolution has that many groups.
        output_shape: The result's whole shape. `conv2d` of that must have the shape of `input`.

    Example:
        >>> input, filters = torch.ones(1, 2, 2, 1), torch.ones(3, 3, 1, 1)
        >>> tfops.conv2d_transpose(input, filters, [1, 4, 4, 1], strides=2).squeeze()
        tensor([[1., 1., 2., 1.],
                [1., 1., 2., 1.],
                [2., 2., 4., 2.],
                [1., 1., 2., 1.]])
    """
    options = output_shape, strides, padding, data_format, dilations
    return _conv_transpose("conv2d_transpose", 4, input, filters, bias, *options)


def conv3d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: Sizes,
    strides: Sizes | None,
    padding: Padding = "SAME",
    data_format: str | None = "NDHWC",
    dilations: Sizes | None = None,
    *,
    bias: TensorLike | None = None,
) -> Tensor:
    """`conv2d_transpose` over three spatial dimensions, with `data_format` "NDHWC" or "NCDHW".

    `filters` is `[depth, height, width, out_channels, in_channels]`.

    Example:
        >>> input, filters = torch.zeros(8, 3, 3, 4, 16), torch.zeros(3, 3, 3, 2, 16)
        >>> tfops.conv3d_transpose(input, filters, [8, 5, 6, 7, 2], 2).shape
        torch.Size([8, 5, 6, 7, 2])
    """
    options = output_shape, strides, padding, data_format, dilations
    return _conv_transpose("conv3d_transpose", 5, input, filters, bias, *options)


def _conv(
    op: str, rank: int, input: TensorLike, filters: TensorLike, bias: Any, *options: Any
) -> Tensor:
    out = attempt(op, input, filters, bias, *options) if rank == 4 else None
    return convolve(op, *as_call(op, rank, input, filters, bias, *options)) if out is None else out


def _conv_transpose(
    op: str,
    rank: int,
    input: TensorLike,
    filters: TensorLike,
    bias: Any,
    shape: Sizes,
    *options: Any,
) -> Tensor:
    input, filters = as_operands(op, rank, input, "filters", filters)
    geometry = as_geometry(op, rank, *options)
    channels, sizes = as_output_shape(op, shape, input, filters, geometry)
    bias, groups = as_bias(op, bias, filters, channels), channels // filters.shape[-2]
    return convolve_transposed(op, input, filters, bias, geometry, groups, sizes)

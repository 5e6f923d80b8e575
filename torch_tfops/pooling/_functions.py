"""The pooling functions. They only put their arguments in order for the ops in `_ops`."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import Sizes, TensorLike, as_flag, as_sizes, as_tensor, as_text
from torch_tfops._core.windows import Padding, as_format, as_padding, as_steps
from torch_tfops.pooling import _ops


def max_pool(
    input: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = None,
    *,
    propagate_nans: bool = False,
) -> Tensor:
    """Takes the largest element of each window, over 1, 2 or 3 spatial dimensions.

    The first of equal elements, in row-major order, gets the gradient. Padding never wins.

    Args:
        input: Floats or integers with any strides: a batch, the spatial dimensions and channels.
        ksize: The window: one number, one for each spatial dimension, or one for each dimension.
            None means 1. To pool across channels, give them a window and an equal stride that
            divide their number, and give every other dimension 1.
        strides: The distance between windows, in the same forms.
        padding: "VALID" for none. "SAME" for `ceil(size / stride)` outputs, with any odd element
            of padding at the end. Or a `[before, after]` pair for each dimension, each less than
            the window.
        data_format: "NWC", "NHWC" or "NDHWC", which are the default, or "NCW", "NCHW" or "NCDHW".
            The result keeps the memory format of `input`.
        propagate_nans: If False, NaNs are skipped and get no gradient, and a window of only NaNs
            gives -inf. If True, any NaN gives NaN, and the first NaN gets the gradient.

    Example:
        >>> input = torch.tensor([1.0, 2.0, 9.0, 3.0]).reshape(1, 4, 1)
        >>> tfops.max_pool(input, ksize=3, strides=2, padding="SAME").flatten()
        tensor([9., 9.])
    """
    return _max_pool("max_pool", input, ksize, strides, padding, data_format, propagate_nans)


def max_pool1d(
    input: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NWC",
    *,
    propagate_nans: bool = False,
) -> Tensor:
    """`max_pool` for an input of 3 dimensions.

    Example:
        >>> tfops.max_pool1d([[[-5, -3, -8]]], 2, 2, "SAME", "NCW")
        tensor([[[-3, -8]]])
    """
    return _max_pool("max_pool1d", input, ksize, strides, padding, data_format, propagate_nans)


def max_pool2d(
    input: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NHWC",
    *,
    propagate_nans: bool = False,
) -> Tensor:
    """`max_pool` for an input of 4 dimensions.

    Example:
        >>> input = torch.tensor([[[[1.0, torch.nan], [4.0, 3.0]]]])
        >>> tfops.max_pool2d(input, 2, 2, "VALID", "NCHW")
        tensor([[[[4.]]]])
        >>> tfops.max_pool2d(input, 2, 2, "VALID", "NCHW", propagate_nans=True)
        tensor([[[[nan]]]])
    """
    return _max_pool("max_pool2d", input, ksize, strides, padding, data_format, propagate_nans)


def max_pool3d(
    input: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NDHWC",
    *,
    propagate_nans: bool = False,
) -> Tensor:
    """`max_pool` for an input of 5 dimensions.

    Example:
        >>> tfops.max_pool3d(torch.zeros(8, 5, 6, 7, 3), 3, (1, 2, 2), "SAME").shape
        torch.Size([8, 5, 3, 4, 3])
    """
    return _max_pool("max_pool3d", input, ksize, strides, padding, data_format, propagate_nans)


def avg_pool(
    input: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = None,
) -> Tensor:
    """Averages each window, over 1, 2 or 3 spatial dimensions. See `max_pool` for the arguments.

    Padding is not counted. `input` must be floats; float16 and bfloat16 are added in float32 and
    rounded once. There is no average across channels.

    Example:
        >>> input = torch.tensor([2.0, 4.0, 6.0, 12.0]).reshape(1, 4, 1)
        >>> tfops.avg_pool(input, ksize=3, strides=2, padding="SAME").flatten()
        tensor([4., 9.])
    """
    return _avg_pool("avg_pool", input, ksize, strides, padding, data_format)


def avg_pool1d(
    input: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NWC",
) -> Tensor:
    """`avg_pool` for an input of 3 dimensions.

    Example:
        >>> tfops.avg_pool1d([[[1.0, 3.0, 8.0]]], 2, 1, [[0, 0], [0, 0], [1, 0]], "NCW")
        tensor([[[1.0000, 2.0000, 5.5000]]])
    """
    return _avg_pool("avg_pool1d", input, ksize, strides, padding, data_format)


def avg_pool2d(
    input: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NHWC",
) -> Tensor:
    """`avg_pool` for an input of 4 dimensions.

    Example:
        >>> tfops.avg_pool2d([[[[1.0, 3.0, 8.0], [5.0, 7.0, 2.0]]]], 2, 2, "SAME", "NCHW")
        tensor([[[[4., 5.]]]])
    """
    return _avg_pool("avg_pool2d", input, ksize, strides, padding, data_format)


def avg_pool3d(
    input: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NDHWC",
) -> Tensor:
    """`avg_pool` for an input of 5 dimensions.

    Example:
        >>> tfops.avg_pool3d(torch.zeros(8, 5, 6, 7, 3), 2, 2, "VALID").shape
        torch.Size([8, 2, 3, 3, 3])
    """
    return _avg_pool("avg_pool3d", input, ksize, strides, padding, data_format)


def pool(
    input: TensorLike,
    window_shape: Sizes,
    pooling_type: str,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    data_format: str | None = None,
    dilations: Sizes | None = None,
    *,
    propagate_nans: bool = False,
) -> Tensor:
    """`max_pool` or `avg_pool` over the spatial dimensions, with windows that may have gaps.

    Args:
        pooling_type: "MAX" or "AVG".
        strides: At most `window_shape`.
        dilations: The distance between a window's elements. If any is above 1, `padding` must be
            "VALID" and all strides 1.
        propagate_nans: As for `max_pool`. An average always propagates them.

    Example:
        >>> input = torch.tensor([1, 7, 2, 0, 5]).reshape(1, 5, 1)
        >>> tfops.pool(input, [2], "MAX", dilations=[2]).flatten()
        tensor([2, 7, 5])
    """
    op = "pool"
    kind, pads = as_padding(op, padding)
    return _ops.POOL(
        as_tensor(op, "input", input),
        as_sizes(op, "window_shape", window_shape),
        as_text(op, "pooling_type", pooling_type),
        as_steps(op, "strides", strides),
        kind,
        as_format(op, data_format),
        as_steps(op, "dilations", dilations),
        explicit_paddings=pads,
        propagate_nans=as_flag(op, "propagate_nans", propagate_nans),
    )


def max_pool_with_argmax(
    input: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NHWC",
    output_dtype: torch.dtype = torch.int64,
    include_batch_in_index: bool = False,
    *,
    propagate_nans: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns `max_pool2d` of an NHWC input, and where each result came from.

    The element `[b, y, x, c]` has the index `(y * width + x) * channels + c`. A window of only NaNs
    gives the index of its first element.

    Args:
        output_dtype: The indices' dtype, torch.int64 or torch.int32.
        include_batch_in_index: Adds `b * height * width * channels`, to index the flattened input.

    Example:
        >>> input = torch.tensor([[3.0, 8.0], [8.0, 5.0]]).reshape(1, 2, 2, 1)
        >>> tfops.max_pool_with_argmax(input, 2, 2, "VALID")
        (tensor([[[[8.]]]]), tensor([[[[1]]]]))
    """
    op = "max_pool_with_argmax"
    if not isinstance(output_dtype, torch.dtype):
        raise TypeError(f"{op}: output_dtype must be torch.int32 or int64, got {output_dtype!r}")
    window, pads = _as_window(op, ksize, strides, padding, data_format)
    return _ops.MAX_POOL_WITH_ARGMAX(
        as_tensor(op, "input", input),
        *window,
        output_dtype,
        as_flag(op, "include_batch_in_index", include_batch_in_index),
        explicit_paddings=pads,
        propagate_nans=as_flag(op, "propagate_nans", propagate_nans),
    )


def max_pool_grad(
    orig_input: TensorLike,
    orig_output: TensorLike,
    grad: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    explicit_paddings: Sizes | None = (),
    data_format: str | None = "NHWC",
    *,
    propagate_nans: bool = False,
) -> Tensor:
    """The gradient of `max_pool`: adds `grad` to the element that each window takes.

    It takes `max_pool`'s arguments, with 1 to 3 spatial dimensions if `data_format` says so. It is
    differentiable in `grad`.

    Args:
        orig_output: The result of `max_pool`. Only its shape, dtype and device matter.
        grad: A tensor like `orig_output`.
        explicit_paddings: With `padding="EXPLICIT"`, the pairs of padding in one flat list.

    Example:
        >>> input = torch.tensor([[[1.0, 2.0, 9.0, 3.0]]])
        >>> output = tfops.max_pool(input, 3, 2, "SAME", "NCW")
        >>> tfops.max_pool_grad(input, output, [[[1.0, 10.0]]], 3, 2, "SAME", data_format="NCW")
        tensor([[[ 0.,  0., 11.,  0.]]])
    """
    op = "max_pool_grad"
    window, pads = _as_window(op, ksize, strides, padding, data_format)
    flat = [] if explicit_paddings is None else as_sizes(op, "explicit_paddings", explicit_paddings)
    if pads and flat:
        raise ValueError(f"{op}: explicit_paddings needs padding='EXPLICIT', got {padding!r}")
    return _ops.MAX_POOL_GRAD(
        *_as_tensors(op, orig_input, orig_output, grad),
        *window[:3],
        pads or flat,
        window[3],
        propagate_nans=as_flag(op, "propagate_nans", propagate_nans),
    )


def max_pool_grad_grad(
    orig_input: TensorLike,
    orig_output: TensorLike,
    grad: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NHWC",
    *,
    propagate_nans: bool = False,
) -> Tensor:
    """The transpose of `max_pool_grad`: takes `grad` at the element that each window takes.

    That is the window's first element that equals `orig_output`; if none does, the result is 0.
    NaN equals NaN only if `propagate_nans`. It is differentiable in `grad`, which is like
    `orig_input`.

    Example:
        >>> input = torch.tensor([[[1.0, 2.0, 9.0, 3.0]]])
        >>> output = tfops.max_pool(input, 2, 2, "VALID", "NCW")
        >>> tfops.max_pool_grad_grad(input, output, [[[5.0, 6.0, 7.0, 8.0]]], 2, 2, "VALID", "NCW")
        tensor([[[6., 7.]]])
    """
    op = "max_pool_grad_grad"
    window, pads = _as_window(op, ksize, strides, padding, data_format)
    return _ops.MAX_POOL_GRAD_GRAD(
        *_as_tensors(op, orig_input, orig_output, grad),
        *window,
        explicit_paddings=pads,
        propagate_nans=as_flag(op, "propagate_nans", propagate_nans),
    )


def avg_pool_grad(
    orig_input_shape: Sizes,
    grad: TensorLike,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None = "NHWC",
) -> Tensor:
    """The gradient of `avg_pool`: shares `grad` equally among the real elements of each window.

    It takes `avg_pool`'s arguments, with 1 to 3 spatial dimensions if `data_format` says so.

    Example:
        >>> tfops.avg_pool_grad([1, 1, 4], [[[3.0, 10.0]]], 3, 2, "SAME", "NCW")
        tensor([[[1., 1., 6., 5.]]])
    """
    op = "avg_pool_grad"
    window, pads = _as_window(op, ksize, strides, padding, data_format)
    shape = as_sizes(op, "orig_input_shape", orig_input_shape)
    return _ops.AVG_POOL_GRAD(shape, as_tensor(op, "grad", grad), *window, explicit_paddings=pads)


def _max_pool(
    op: str,
    input: Any,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None,
    propagate_nans: bool,
) -> Tensor:
    nans = as_flag(op, "propagate_nans", propagate_nans)
    if windows := _ops.usual_windows(op, input, ksize, strides, padding, data_format):
        return _ops.largest(input, windows, nans, is_usual=True)
    window, pads = _as_window(op, ksize, strides, padding, data_format)
    input = as_tensor(op, "input", input)
    return _ops.MAX_POOLS[op](input, *window, explicit_paddings=pads, propagate_nans=nans)


def _avg_pool(
    op: str,
    input: Any,
    ksize: Sizes | None,
    strides: Sizes | None,
    padding: Padding,
    data_format: str | None,
) -> Tensor:
    if windows := _ops.usual_windows(op, input, ksize, strides, padding, data_format):
        return _ops.average(input, windows, is_usual=True)
    window, pads = _as_window(op, ksize, strides, padding, data_format)
    return _ops.AVG_POOLS[op](as_tensor(op, "input", input), *window, explicit_paddings=pads)


def _as_tensors(
    op: str, orig_input: TensorLike, orig_output: TensorLike, grad: TensorLike
) -> tuple[Tensor, Tensor, Tensor]:
    input = as_tensor(op, "orig_input", orig_input)
    output = as_tensor(op, "orig_output", orig_output, input.device)
    return input, output, as_tensor(op, "grad", grad, input.device)


def _as_window(
    op: str, ksize: Sizes | None, strides: Sizes | None, padding: Padding, data_format: str | None
) -> tuple[tuple[Any, ...], list[Any]]:
    """Returns those four arguments in order, and `explicit_paddings`."""
    kind, pads = as_padding(op, padding)
    steps = as_steps(op, "ksize", ksize), as_steps(op, "strides", strides)
    return (*steps, kind, as_format(op, data_format)), pads

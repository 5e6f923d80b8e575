"""The gradients of pooling as functions of their own, as in `tf.raw_ops`."""

from torch import Tensor

from torch_tfops._core.arguments import Sizes, TensorLike, as_flag, as_sizes, as_tensor
from torch_tfops._core.windows import Padding
from torch_tfops.pooling import _ops
from torch_tfops.pooling._arguments import as_window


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
    window, pads = as_window(op, ksize, strides, padding, data_format)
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
    window, pads = as_window(op, ksize, strides, padding, data_format)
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
    window, pads = as_window(op, ksize, strides, padding, data_format)
    shape = as_sizes(op, "orig_input_shape", orig_input_shape)
    return _ops.AVG_POOL_GRAD(shape, as_tensor(op, "grad", grad), *window, explicit_paddings=pads)


def _as_tensors(
    op: str, orig_input: TensorLike, orig_output: TensorLike, grad: TensorLike
) -> tuple[Tensor, Tensor, Tensor]:
    input = as_tensor(op, "orig_input", orig_input)
    output = as_tensor(op, "orig_output", orig_output, input.device)
    return input, output, as_tensor(op, "grad", grad, input.device)

"""The batch norm functions. They only put their arguments in order for the ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from torch_tfops._core.arguments import (
    Number,
    Size,
    TensorLike,
    as_flag,
    as_float,
    as_size,
    as_tensor,
    as_text,
)
from torch_tfops.batch_norm import _ops
from torch_tfops.batch_norm._checks import as_optional_parameter, as_parameter


def fused_batch_norm(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    mean: TensorLike | None = None,
    variance: TensorLike | None = None,
    epsilon: Number = 0.001,
    data_format: str = "NHWC",
    is_training: bool = True,
    exponential_avg_factor: Number = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises each channel of `x`, and returns `(y, mean, variance)`. It mutates nothing.

    As in TensorFlow, statistics are constants: `mean` and `variance` get no gradient, and the
    returned ones carry none. `moments` and `batch_normalization` differentiate them.

    Args:
        x: 4-D or 5-D floats. `y` has the same dtype and memory format.
        scale, offset: A float for each channel. The returned statistics have the dtype of `scale`.
        mean, variance: Running statistics. Only training with a factor of 1 can do without them.
        epsilon: Added to the variance, as given.
        data_format: "NHWC" or "NDHWC" for channels last, "NCHW" or "NCDHW" for channels first.
        is_training: If true, `x` is normalised by its own mean and biased variance. If false, by
            `mean` and `variance`, copies of which are returned.
        exponential_avg_factor: Training returns `(1 - factor) * old + factor * new`, where the new
            variance is the unbiased one, or 0 for a single value. An empty batch returns NaN.

    Example:
        >>> x = torch.tensor([1.0, 5.0]).reshape(2, 1, 1, 1)
        >>> y, mean, variance = tfops.fused_batch_norm(x, [1.0], [0.0], epsilon=0)
        >>> y.flatten(), mean, variance
        (tensor([-1.,  1.]), tensor([3.]), tensor([8.]))
    """
    options = epsilon, data_format, is_training, exponential_avg_factor
    if out := _ops.attempt_fused(x, scale, offset, mean, variance, *options):
        return out
    op = "fused_batch_norm"
    x = as_tensor(op, "x", x)
    return _ops.FUSED(
        x,
        as_parameter(op, "scale", scale, x),
        as_parameter(op, "offset", offset, x),
        as_optional_parameter(op, "mean", mean, x),
        as_optional_parameter(op, "variance", variance, x),
        as_float(op, "epsilon", epsilon),
        as_text(op, "data_format", data_format),
        as_flag(op, "is_training", is_training),
        as_float(op, "exponential_avg_factor", exponential_avg_factor),
    )


def batch_norm_with_global_normalization(
    input: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    beta: TensorLike,
    gamma: TensorLike | None,
    variance_epsilon: Number,
    scale_after_normalization: bool,
) -> Tensor:
    """Returns `(input - mean) * gamma / sqrt(variance + variance_epsilon) + beta`.

    It is differentiable in all five tensors. The result has the dtype and memory format of `input`.

    Args:
        input: Floats whose last axis is the channels.
        mean, variance, beta, gamma: A float for each channel. Half inputs are computed in float32,
            and so are their parameters.
        variance_epsilon: Used as given, so 0 with a variance of 0 gives inf or NaN.
        scale_after_normalization: If false, `gamma` is not used, and may be None.

    Example:
        >>> x = torch.tensor([[1.0], [5.0]])
        >>> tfops.batch_norm_with_global_normalization(x, [3], [4], [10], [2], 0, True)
        tensor([[ 8.],
                [12.]])
    """
    op = "batch_norm_with_global_normalization"
    if scale_after_normalization is True and gamma is not None and beta is not None:
        out = _ops.attempt_inference(input, mean, variance, gamma, beta, variance_epsilon, -1)
        if out is not None:
            return out
    x = as_tensor(op, "input", input)
    return _ops.GLOBAL(
        x,
        as_parameter(op, "mean", mean, x),
        as_parameter(op, "variance", variance, x),
        as_parameter(op, "beta", beta, x),
        as_optional_parameter(op, "gamma", gamma, x),
        as_float(op, "variance_epsilon", variance_epsilon),
        as_flag(op, "scale_after_normalization", scale_after_normalization),
    )


def batch_norm_with_global_normalization_grad(
    t: TensorLike,
    m: TensorLike,
    v: TensorLike,
    gamma: TensorLike | None,
    backprop: TensorLike,
    variance_epsilon: Number,
    scale_after_normalization: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of `batch_norm_with_global_normalization`, from one pass over the data.

    `t`, `m` and `v` are its input, mean and variance. `backprop` is the gradient of its result, and
    has the shape and dtype of `t`.

    Returns:
        `(dx, dm, dv, db, dg)`, for the input, mean, variance, beta and gamma. Each has the dtype of
        its argument, and `db` that of `dg`, which is zeros without `scale_after_normalization`.

    Example:
        >>> x, grad = torch.tensor([[1.0], [5.0]]), torch.tensor([[1.0], [3.0]])
        >>> _, *others = tfops.batch_norm_with_global_normalization_grad(
        ...     x, [3], [4], [2], grad, 0, True
        ... )
        >>> others
        [tensor([-4.]), tensor([-0.5000]), tensor([4.]), tensor([2.])]
    """
    op = "batch_norm_with_global_normalization_grad"
    x = as_tensor(op, "t", t)
    if not isinstance(backprop, Tensor):
        backprop = as_parameter(op, "backprop", backprop, x)
        backprop = backprop if backprop.is_complex() else backprop.to(x.dtype)
    return _ops.GLOBAL_GRAD(
        x,
        as_parameter(op, "m", m, x),
        as_parameter(op, "v", v, x),
        as_optional_parameter(op, "gamma", gamma, x),
        backprop,
        as_float(op, "variance_epsilon", variance_epsilon),
        as_flag(op, "scale_after_normalization", scale_after_normalization),
    )


def batch_normalization(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    offset: TensorLike | None,
    scale: TensorLike | None,
    variance_epsilon: Number,
) -> Tensor:
    """Returns `(x - mean) * scale / sqrt(variance + variance_epsilon) + offset`.

    The tensors broadcast, so with `moments` this also makes layer, instance and group norm. It is
    differentiable in all of them, and the result has the dtype of `x`. `offset` and `scale` may be
    None. The mean is subtracted first, so a large one does not cancel.

    Example:
        >>> x = torch.tensor([[1.0, 5.0], [0.0, 8.0]])
        >>> tfops.batch_normalization(x, *tfops.moments(x, 1, keepdims=True), None, [1, 2], 0)
        tensor([[-1.,  2.],
                [-1.,  2.]])
    """
    op = "batch_normalization"
    x = as_tensor(op, "x", x)
    return _ops.BROADCAST(
        x,
        as_parameter(op, "mean", mean, x),
        as_parameter(op, "variance", variance, x),
        as_optional_parameter(op, "offset", offset, x),
        as_optional_parameter(op, "scale", scale, x),
        as_float(op, "variance_epsilon", variance_epsilon),
    )


def moments(
    x: TensorLike,
    axes: Size | Sequence[Size] | np.ndarray[Any, Any] | None,
    shift: TensorLike | None = None,
    keepdims: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the mean and the biased variance of `x` over `axes`, from one pass.

    The variance stays accurate however far the mean is from zero. Both results have the dtype of
    `x`: half types are rounded once, and integers truncate. With no elements, floats give NaN.

    Args:
        x: Floats or integers, with any strides.
        axes: An axis or several, which may be negative, or None for all.
        shift: Ignored, as in TensorFlow.
        keepdims: Whether `axes` stay in the results' shape, with size 1.

    Example:
        >>> tfops.moments(torch.tensor([[1.0, 2.0], [5.0, 2.0]]), [0])
        (tensor([3., 2.]), tensor([4., 0.]))
    """
    x = as_tensor("moments", "x", x)
    given: Any = list(range(x.ndim)) if axes is None else axes
    if isinstance(given, (Tensor, np.ndarray)):
        given = given.tolist()
    listed = given if isinstance(given, (list, tuple, range)) else [given]
    listed = [as_size("moments", "axes", axis) for axis in listed]
    return _ops.MOMENTS(x, listed, None, as_flag("moments", "keepdims", keepdims))

"""Normalisation by statistics that the caller gives: Python functions, and their torch ops."""

import torch
from torch import Tensor

from torch_tfops._core.arguments import (
    Number,
    TensorLike,
    as_flag,
    as_float,
    as_tensor,
    check_dense,
)
from torch_tfops._core.dtypes import cast, widened
from torch_tfops._core.registry import composite
from torch_tfops.batch_norm import _checks
from torch_tfops.batch_norm._channels import Axes
from torch_tfops.batch_norm._checks import as_optional_parameter, as_parameter
from torch_tfops.batch_norm._primitives import Normalize, normalize_gradients

_GLOBAL = "batch_norm_with_global_normalization"
_GLOBAL_GRAD = "batch_norm_with_global_normalization_grad"
_BROADCAST = "batch_normalization"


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
    x = as_tensor(_GLOBAL, "input", input)
    return _GLOBAL_OP(
        x,
        as_parameter(_GLOBAL, "mean", mean, x),
        as_parameter(_GLOBAL, "variance", variance, x),
        as_parameter(_GLOBAL, "beta", beta, x),
        as_optional_parameter(_GLOBAL, "gamma", gamma, x),
        as_float(_GLOBAL, "variance_epsilon", variance_epsilon),
        as_flag(_GLOBAL, "scale_after_normalization", scale_after_normalization),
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
    x = as_tensor(_GLOBAL_GRAD, "t", t)
    if not isinstance(backprop, Tensor):
        backprop = as_parameter(_GLOBAL_GRAD, "backprop", backprop, x)
        backprop = backprop if backprop.is_complex() else backprop.to(x.dtype)
    return _GLOBAL_GRAD_OP(
        x,
        as_parameter(_GLOBAL_GRAD, "m", m, x),
        as_parameter(_GLOBAL_GRAD, "v", v, x),
        as_optional_parameter(_GLOBAL_GRAD, "gamma", gamma, x),
        backprop,
        as_float(_GLOBAL_GRAD, "variance_epsilon", variance_epsilon),
        as_flag(_GLOBAL_GRAD, "scale_after_normalization", scale_after_normalization),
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
    x = as_tensor(_BROADCAST, "x", x)
    return _BROADCAST_OP(
        x,
        as_parameter(_BROADCAST, "mean", mean, x),
        as_parameter(_BROADCAST, "variance", variance, x),
        as_optional_parameter(_BROADCAST, "offset", offset, x),
        as_optional_parameter(_BROADCAST, "scale", scale, x),
        as_float(_BROADCAST, "variance_epsilon", variance_epsilon),
    )


def _global(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    beta: Tensor,
    gamma: Tensor | None,
    epsilon: float,
    scales: bool,
) -> Tensor:
    axis = _last_axis(_GLOBAL, "input", x)
    vectors = _checks.vectors(
        _GLOBAL, x, axis, mean=mean, variance=variance, gamma=gamma, beta=beta
    )
    mean, variance, scale, offset = vectors
    return Normalize.op(x, mean, variance, _scale(_GLOBAL, scale, scales), offset, epsilon, [axis])


def _global_grad(
    x: Tensor,
    m: Tensor,
    v: Tensor,
    gamma: Tensor | None,
    grad: Tensor,
    epsilon: float,
    scales: bool,
) -> tuple[Tensor, ...]:
    op, axis = _GLOBAL_GRAD, _last_axis(_GLOBAL_GRAD, "t", x)
    _checks.check_device(op, "backprop", grad, x)
    check_dense(op, "backprop", grad)
    if grad.shape != x.shape or grad.dtype != x.dtype:
        raise ValueError(
            f"{op}: backprop must be {x.dtype} of shape {list(x.shape)}, as t is, "
            f"got {grad.dtype} of shape {list(grad.shape)}"
        )
    mean, variance, scale = _checks.vectors(op, x, axis, m=m, v=v, gamma=gamma)
    scale = _scale(op, scale, scales)
    dx, dm, dv, dg, db = normalize_gradients(grad, x, mean, variance, scale, epsilon, [axis])
    dtype = m.dtype if gamma is None else gamma.dtype
    dg = dg if scales else torch.zeros_like(dg)
    return dx, cast(dm, m.dtype), cast(dv, v.dtype), cast(db, dtype), cast(dg, dtype)


def _last_axis(op: str, name: str, x: Tensor) -> int:
    _checks.check_floats(op, name, x)
    if x.ndim == 0:
        raise ValueError(f"{op}: {name} must have an axis of channels, got shape []")
    return x.ndim - 1


def _scale(op: str, gamma: Tensor | None, scales: bool) -> Tensor | None:
    if scales and gamma is None:
        raise ValueError(f"{op}: gamma is needed when scale_after_normalization is true, got None")
    return gamma if scales else None


def _broadcast(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    offset: Tensor | None,
    scale: Tensor | None,
    epsilon: float,
) -> Tensor:
    _checks.check_floats(_BROADCAST, "x", x)
    given = {"mean": mean, "variance": variance, "scale": scale, "offset": offset}
    parameters: list[Tensor | None] = []
    for name, tensor in given.items():
        if tensor is not None:
            tensor = _checks.parameter(_BROADCAST, name, tensor, x)
            x = _expanded_to_fit(x, name, tensor)
        parameters.append(tensor)

    axes = _varying_axes(x, parameters)
    if not all(_is_one(size) for axis, size in enumerate(x.shape) if axis not in axes):
        return _normalize(x, parameters, epsilon, axes)
    # As in layer norm, the parameters together vary along every axis. Expanding each of them to the
    # size of x would cost more than scaling and shifting afterwards.
    statistics, (scale, offset) = parameters[:2], parameters[2:]
    out = _normalize(widened(x), [*statistics, None, None], epsilon, _varying_axes(x, statistics))
    out = out if scale is None else out * scale
    return (out if offset is None else out + offset).to(x.dtype)


def _is_one(size: int) -> bool:
    """A symbolic size never broadcasts, and may be known only when the graph runs."""
    return (size == 1) is True


def _expanded_to_fit(x: Tensor, name: str, tensor: Tensor) -> Tensor:
    shape = [1] * (tensor.ndim - x.ndim) + list(x.shape)
    for axis, size in enumerate(tensor.shape, len(shape) - tensor.ndim):
        if _is_one(size) or size == shape[axis]:
            continue
        if not _is_one(shape[axis]):
            raise ValueError(
                f"{_BROADCAST}: {name} must broadcast with shape {list(x.shape)}, "
                f"got {list(tensor.shape)}"
            )
        shape[axis] = size
    return x if shape == list(x.shape) else x.expand(shape)


def _varying_axes(x: Tensor, parameters: list[Tensor | None]) -> list[int]:
    shapes = [tensor.shape for tensor in parameters if tensor is not None]
    sizes = [pair for shape in shapes for pair in enumerate(shape, x.ndim - len(shape))]
    return sorted({axis for axis, size in sizes if not _is_one(size)})


def _normalize(x: Tensor, parameters: list[Tensor | None], epsilon: float, axes: Axes) -> Tensor:
    shape = [x.shape[axis] for axis in axes]

    def as_vector(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or (tensor.ndim == len(axes) == 1 and not _is_one(tensor.shape[0])):
            return tensor
        padded = [1] * (x.ndim - tensor.ndim) + list(tensor.shape)
        return tensor.reshape([padded[axis] for axis in axes]).expand(shape)

    return Normalize.op(x, *map(as_vector, parameters), epsilon, axes)


_OPTIONS = "float variance_epsilon, bool scale_after_normalization"
_GLOBAL_OP = composite(
    f"{_GLOBAL}(Tensor input, Tensor mean, Tensor variance, Tensor beta, Tensor? gamma, "
    f"{_OPTIONS}) -> Tensor",
    _global,
)
_GLOBAL_GRAD_OP = composite(
    f"{_GLOBAL_GRAD}(Tensor t, Tensor m, Tensor v, Tensor? gamma, Tensor backprop, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _global_grad,
)
_BROADCAST_OP = composite(
    f"{_BROADCAST}(Tensor x, Tensor mean, Tensor variance, Tensor? offset, Tensor? scale, "
    "float variance_epsilon) -> Tensor",
    _broadcast,
)

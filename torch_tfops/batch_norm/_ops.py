"""The public ops in `torch.ops.tfops`. They check their arguments, and call primitives."""

import math
import reprlib
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_beside, check_tensor
from torch_tfops._core.composite import composite
from torch_tfops._core.dtypes import cast, widened
from torch_tfops._core.traceable import truncated_quotient
from torch_tfops._core.windows import channel_dim
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.tracing import may_be_differentiated
from torch_tfops.batch_norm import _checks
from torch_tfops.batch_norm._channels import Axes, other_axes, per_channel, spread, total
from torch_tfops.batch_norm._normalizing_primitives import (
    Normalize,
    NormalizeBatch,
    NormalizeMasked,
    Triple,
)
from torch_tfops.batch_norm._primitives import Moments, ready_to_broadcast
from torch_tfops.batch_norm._running_primitives import Running, attempt_training

_FUSED = "fused_batch_norm"
_AXES = {"NHWC": -1, "NDHWC": -1, "NCHW": 1, "NCDHW": 1}
_GLOBAL = "batch_norm_with_global_normalization"
_GLOBAL_GRAD = "batch_norm_with_global_normalization_grad"
_BROADCAST = "batch_normalization"


def _fused(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    epsilon: float = 0.001,
    data_format: str = "NHWC",
    is_training: bool = True,
    factor: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    axis, dtype = _channel_axis(x, data_format), scale.dtype
    reads_statistics = not is_training or factor != 1
    mean = _statistic("mean", mean, reads_statistics)
    variance = _statistic("variance", variance, reads_statistics)
    scale, offset, old_mean, old_variance = _checks.vectors(
        _FUSED, x, axis, scale=scale, offset=offset, mean=mean, variance=variance
    )
    # Backward keeps the statistics, so the caller gets copies that it may change in place.
    if is_training:
        old = (old_mean, old_variance) if reads_statistics else (None, None)
        count = per_channel(x, [axis])
        if found := attempt_training(x, scale, offset, *old, factor, count, epsilon, [axis]):
            y, new_mean, new_variance = found
        else:
            y, *batch = NormalizeBatch.op(x, scale, offset, epsilon, [axis])
            new_mean, new_variance = Running.op(*batch, *old, factor, count)
    else:
        new_mean, new_variance = old_mean.clone(), old_variance.clone()
        if (x.numel() == 0) is True:  # a symbolic size is not compared
            new_mean, new_variance = new_mean * math.nan, new_variance * math.nan
        y = Normalize.op(x, old_mean, old_variance, scale, offset, epsilon, [axis])
    return y, cast(new_mean, dtype), cast(new_variance, dtype)


def attempt_fused(x: Any, scale: Any, offset: Any, *args: Any) -> Triple | None:
    """The usual call goes straight to the kernels, which check it. Any other gives None."""
    mean, variance, epsilon, data_format, is_training, factor = args
    if not is_ordinary(x) or x.ndim not in (4, 5) or not (size := x.numel()):
        return None
    axis = _AXES.get(data_format) if type(data_format) is str else None
    if axis is None or scale is None or offset is None or type(factor) is not float:
        return None
    axes = [axis % x.ndim]
    if has_statistics := isinstance(mean, Tensor) and isinstance(variance, Tensor):
        if mean.requires_grad or variance.requires_grad:
            mean, variance = mean.detach(), variance.detach()
    elif mean is not None or variance is not None:
        return None
    if is_training is False and has_statistics:
        y = Normalize.attempt(x, mean, variance, scale, offset, epsilon, axes)
        copies = None if y is None else Running.attempt(mean, variance, None, None, 1.0, 1)
        return copies and (y, *copies)
    if is_training is not True or has_statistics == (factor == 1):
        return None
    count = size // x.shape[axis]
    return attempt_training(x, scale, offset, mean, variance, factor, count, epsilon, axes)


def attempt_inference(x: Any, *args: Any) -> Tensor | None:
    """Takes the mean, variance, scale, offset, epsilon and axis."""
    *operands, axis = args
    if not is_ordinary(x) or not -x.ndim <= axis < x.ndim:
        return None
    return Normalize.attempt(x, *operands, [axis % x.ndim])


def _channel_axis(x: Tensor, data_format: str) -> int:
    check_tensor(_FUSED, "x", x, dtypes.FLOATS)
    if x.ndim not in (4, 5):
        raise ValueError(f"{_FUSED}: x must be 4-D or 5-D, got shape {list(x.shape)}")
    return channel_dim(_FUSED, data_format, x.ndim, any_rank=True)


def _statistic(name: str, tensor: Tensor | None, is_needed: bool) -> Tensor | None:
    if tensor is None and is_needed:
        raise ValueError(
            f"{_FUSED}: {name} is needed when is_training is false or exponential_avg_factor is "
            "not 1, got None"
        )
    if tensor is None or (not is_needed and tensor.shape == (0,)):  # TensorFlow's raw op takes []
        return None
    return tensor.detach()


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
    check_beside(op, "backprop", grad, "the input", x)
    if grad.shape != x.shape or grad.dtype != x.dtype:
        raise ValueError(
            f"{op}: backprop must be {x.dtype} of shape {list(x.shape)}, as t is, "
            f"got {grad.dtype} of shape {list(grad.shape)}"
        )
    mean, variance, scale = _checks.vectors(op, x, axis, m=m, v=v, gamma=gamma)
    scale = _scale(op, scale, scales)
    point = Normalize(x=x, mean=mean, variance=variance, scale=scale, epsilon=epsilon, axes=[axis])
    dx, dm, dv, dg, db = point.gradients(grad)
    dtype = m.dtype if gamma is None else gamma.dtype
    dg = dg if scales else torch.zeros_like(dg)
    return dx, cast(dm, m.dtype), cast(dv, v.dtype), cast(db, dtype), cast(dg, dtype)


def _last_axis(op: str, name: str, x: Tensor) -> int:
    check_tensor(op, name, x, dtypes.FLOATS)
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
    check_tensor(_BROADCAST, "x", x, dtypes.FLOATS)
    given = {"mean": mean, "variance": variance, "scale": scale, "offset": offset}
    parameters: list[Tensor | None] = []
    shape = list(x.shape)
    for name, tensor in given.items():
        if tensor is not None:
            tensor = _checks.parameter(_BROADCAST, name, tensor, x)
            shape = _grown_to_fit(shape, name, tensor)
        parameters.append(tensor)
    if shape != list(x.shape):
        x = ready_to_broadcast(x, shape).expand(shape)

    axes = _varying_axes(x, parameters)
    if not all(_is_one(size) for axis, size in enumerate(x.shape) if axis not in axes):
        return _normalize(x, parameters, epsilon, axes)
    # As in layer norm, the parameters together vary along every axis. Expanding each of them to the
    # size of x would cost more than scaling and shifting afterwards.
    statistics, (scale, offset) = parameters[:2], parameters[2:]
    out = _normalize(widened(x), [*statistics, None, None], epsilon, _varying_axes(x, statistics))
    out = out if scale is None else out * ready_to_broadcast(scale, shape)
    return (out if offset is None else out + ready_to_broadcast(offset, shape)).to(x.dtype)


def _is_one(size: int) -> bool:
    """A symbolic size never broadcasts, and may be known only when the graph runs."""
    return (size == 1) is True


def _grown_to_fit(given: list[int], name: str, tensor: Tensor) -> list[int]:
    shape = [1] * (tensor.ndim - len(given)) + given
    for axis, size in enumerate(tensor.shape, len(shape) - tensor.ndim):
        if _is_one(size) or size == shape[axis]:
            continue
        if not _is_one(shape[axis]):
            raise ValueError(
                f"{_BROADCAST}: {name} must broadcast with shape {given}, got {list(tensor.shape)}"
            )
        shape[axis] = size
    return shape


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
        vector = tensor.reshape([padded[axis] for axis in axes])
        return ready_to_broadcast(vector, shape).expand(shape)

    return Normalize.op(x, *map(as_vector, parameters), epsilon, axes)


def _moments(
    x: Tensor, axes: Axes, shift: Tensor | None = None, keepdims: bool = False
) -> tuple[Tensor, Tensor]:
    check_tensor("moments", "x", x, dtypes.REALS)
    summed = {axis % x.ndim for axis in axes if -x.ndim <= axis < x.ndim}
    if len(summed) != len(axes):
        raise ValueError(
            f"moments: axes must be distinct axes of x's shape, {list(x.shape)}, "
            f"got {reprlib.repr(list(axes))}"
        )
    kept = other_axes(x, list(summed))
    mean, variance = Moments.op(x, kept) if x.is_floating_point() else _of_integers(x, kept)
    if keepdims:
        mean, variance = spread(mean, x, kept), spread(variance, x, kept)
    return mean.to(x.dtype), variance.to(x.dtype)


def _of_integers(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    count = torch.sym_max(per_channel(x, axes), 1)

    def average(values: Tensor) -> Tensor:
        return truncated_quotient(total(values, axes), count)

    x = x.long()
    mean = average(x)
    return mean, average((x - spread(mean, x, axes)).square())


def _infer(x: Tensor, mean: Tensor, variance: Tensor, *args: Any) -> Tensor:
    # Training may move the statistics before backward runs. A compiler would undo a clone.
    is_learning = any(isinstance(arg, Tensor) and arg.requires_grad for arg in (x, *args))
    if is_learning and torch.is_grad_enabled() and not may_be_differentiated(mean, variance):
        mean, variance = Running.op(mean, variance, None, None, 1.0, 1)
    return Normalize.op(x, mean, variance, *args)


def _train(x: Tensor, gamma: Any, beta: Any, mask: Tensor | None, *options: Any) -> Any:
    if mask is None:
        return NormalizeBatch.op(x, gamma, beta, *options)
    return NormalizeMasked.op(x, gamma, beta, mask, *options)


FUSED = composite(
    f"{_FUSED}(Tensor x, Tensor scale, Tensor offset, Tensor? mean=None, Tensor? variance=None, "
    'float epsilon=0.001, str data_format="NHWC", bool is_training=True, '
    "float exponential_avg_factor=1.0) -> (Tensor, Tensor, Tensor)",
    _fused,
)
_OPTIONS = "float variance_epsilon, bool scale_after_normalization"
GLOBAL = composite(
    f"{_GLOBAL}(Tensor input, Tensor mean, Tensor variance, Tensor beta, Tensor? gamma, "
    f"{_OPTIONS}) -> Tensor",
    _global,
)
GLOBAL_GRAD = composite(
    f"{_GLOBAL_GRAD}(Tensor t, Tensor m, Tensor v, Tensor? gamma, Tensor backprop, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _global_grad,
)
BROADCAST = composite(
    f"{_BROADCAST}(Tensor x, Tensor mean, Tensor variance, Tensor? offset, Tensor? scale, "
    "float variance_epsilon) -> Tensor",
    _broadcast,
)
MOMENTS = composite(
    "moments(Tensor x, int[] axes, Tensor? shift=None, bool keepdims=False) -> (Tensor, Tensor)",
    _moments,
)
# Dynamo must meet an op before it reaches a primitive. Exported programs name these, so they last.
LAYER_TRAINING = composite(
    "batch_norm_layer_training(Tensor x, Tensor? gamma, Tensor? beta, Tensor? mask, "
    "float epsilon, int[] axes) -> (Tensor, Tensor, Tensor)",
    _train,
)
LAYER_INFERENCE = composite(
    "batch_norm_layer_inference(Tensor x, Tensor mean, Tensor variance, Tensor? gamma, "
    "Tensor? beta, float epsilon, int[] axes) -> Tensor",
    _infer,
)

"""Fused batch norm: the Python function, and the torch op that it calls."""

import math

import torch
from torch import Tensor

from torch_tfops._core.arguments import Number, TensorLike, as_flag, as_float, as_tensor, as_text
from torch_tfops._core.dtypes import cast
from torch_tfops._core.registry import composite
from torch_tfops.batch_norm import _checks
from torch_tfops.batch_norm._channels import per_channel
from torch_tfops.batch_norm._checks import as_optional_parameter, as_parameter
from torch_tfops.batch_norm._primitives import Normalize
from torch_tfops.batch_norm._training import NormalizeBatch

_NAME = "fused_batch_norm"
_IS_CHANNELS_FIRST = {"NHWC": False, "NCHW": True, "NDHWC": False, "NCDHW": True}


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
    x = as_tensor(_NAME, "x", x)
    return _OP(
        x,
        as_parameter(_NAME, "scale", scale, x),
        as_parameter(_NAME, "offset", offset, x),
        as_optional_parameter(_NAME, "mean", mean, x),
        as_optional_parameter(_NAME, "variance", variance, x),
        as_float(_NAME, "epsilon", epsilon),
        as_text(_NAME, "data_format", data_format),
        as_flag(_NAME, "is_training", is_training),
        as_float(_NAME, "exponential_avg_factor", exponential_avg_factor),
    )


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
        _NAME, x, axis, scale=scale, offset=offset, mean=mean, variance=variance
    )
    # Backward keeps the statistics, so the caller gets copies that it may change in place.
    if is_training:
        y, batch_mean, batch_variance = NormalizeBatch.op(x, scale, offset, epsilon, [axis])
        count = per_channel(x, [axis])
        new_mean = batch_mean.detach().clone()
        new_variance = batch_variance.detach() * (count / torch.sym_max(count - 1, 1))
        if reads_statistics:
            new_mean = (1 - factor) * old_mean + factor * new_mean
            new_variance = (1 - factor) * old_variance + factor * new_variance
    else:
        new_mean, new_variance = old_mean.clone(), old_variance.clone()
        if (x.numel() == 0) is True:  # a symbolic size is not compared
            new_mean, new_variance = new_mean * math.nan, new_variance * math.nan
        y = Normalize.op(x, old_mean, old_variance, scale, offset, epsilon, [axis])
    return y, cast(new_mean, dtype), cast(new_variance, dtype)


def _channel_axis(x: Tensor, data_format: str) -> int:
    _checks.check_floats(_NAME, "x", x)
    if x.ndim not in (4, 5):
        raise ValueError(f"{_NAME}: x must be 4-D or 5-D, got shape {list(x.shape)}")
    if (is_first := _IS_CHANNELS_FIRST.get(data_format.upper())) is None:
        raise ValueError(
            f"{_NAME}: data_format must be one of {', '.join(_IS_CHANNELS_FIRST)}, "
            f"got {data_format!r}"
        )
    return 1 if is_first else x.ndim - 1


def _statistic(name: str, tensor: Tensor | None, is_needed: bool) -> Tensor | None:
    if tensor is None and is_needed:
        raise ValueError(
            f"{_NAME}: {name} is needed when is_training is false or exponential_avg_factor is "
            "not 1, got None"
        )
    if tensor is None or (not is_needed and tensor.shape == (0,)):  # TensorFlow's raw op takes []
        return None
    return tensor.detach()


_OP = composite(
    f"{_NAME}(Tensor x, Tensor scale, Tensor offset, Tensor? mean=None, Tensor? variance=None, "
    'float epsilon=0.001, str data_format="NHWC", bool is_training=True, '
    "float exponential_avg_factor=1.0) -> (Tensor, Tensor, Tensor)",
    _fused,
)

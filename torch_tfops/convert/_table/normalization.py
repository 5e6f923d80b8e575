"""Batch, layer and local response normalisation. `_passes/patterns.py` makes the `_` ops."""

import math
from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import functional, helper, tfops, torch, unpack
from torch_tfops.convert._table.registry import op
from torch_tfops.convert._table.windows import transposed


@op("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def fused_batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> Any:
    """The outputs after the third are for the gradient op, which here needs none of them."""
    is_read = not is_training or exponential_avg_factor != 1
    old = (mean, variance) if is_read else (None, None)
    options: Any = *old, epsilon, data_format, is_training, exponential_avg_factor
    y, mean, variance = unpack(tfops.fused_batch_norm(x, scale, offset, *options), 3)
    return y, mean, variance, mean, variance, mean


@op("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
@helper
def fused_batch_norm_grad(
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance: Tensor,
    *unused: Tensor,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> Any:
    old = (None, None) if is_training else (mean, variance)
    options: Any = *old, epsilon, data_format, is_training

    def normalize(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        return tfops.fused_batch_norm(x, scale, offset, *options)[0]

    gradients = torch.func.vjp(normalize, x, scale, torch.zeros_like(scale))[1](grad)
    return *gradients, scale.new_zeros(0), scale.new_zeros(0)


@op("BatchNormWithGlobalNormalization")
def global_normalization(
    t: Tensor,
    m: Tensor,
    v: Tensor,
    beta: Tensor,
    gamma: Tensor,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Tensor:
    options = variance_epsilon, scale_after_normalization
    return tfops.batch_norm_with_global_normalization(t, m, v, beta, gamma, *options)


@op("BatchNormWithGlobalNormalizationGrad")
def global_normalization_grad(
    t: Tensor,
    m: Tensor,
    v: Tensor,
    gamma: Tensor,
    backprop: Tensor,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Any:
    options = variance_epsilon, scale_after_normalization
    return tfops.batch_norm_with_global_normalization_grad(t, m, v, gamma, backprop, *options)


@op("LRN")
def local_response_normalization(
    input: Tensor, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    return tfops.local_response_normalization(input, depth_radius, bias, alpha, beta)


@op("LRNGrad")
@helper
def local_response_grad(
    grad: Tensor,
    input: Tensor,
    output: Tensor,
    *,
    depth_radius: int,
    bias: float,
    alpha: float,
    beta: float,
) -> Tensor:
    options = depth_radius, bias, alpha, beta
    return transposed(lambda x: tfops.local_response_normalization(x, *options), input, grad)


@op("_Moments")
def moments(x: Tensor, *, axes: list[int]) -> Any:
    return tfops.moments(x, axes, keepdims=True)


@op("_Normalize")
def normalize(
    x: Tensor, mean: Tensor, variance: Tensor, offset: Tensor, scale: Tensor, epsilon: float
) -> Tensor:
    shape = x.shape[-1:]
    parameters = mean, variance, offset, scale
    if all(isinstance(n, int) for n in shape) and all(_has_shape(y, shape) for y in parameters):
        return tfops.batch_norm_with_global_normalization(x, *parameters, epsilon, True)
    return tfops.batch_normalization(x, *parameters, epsilon)


def _has_shape(x: Tensor, shape: Any) -> bool:
    is_fixed = isinstance(x.ndim, int) and all(isinstance(n, int) for n in x.shape)
    return is_fixed and len(shape) == 1 and tuple(x.shape) == tuple(shape)


def _as_vector(x: Tensor, size: int) -> Tensor:
    return x if _has_shape(x, [size]) else x.reshape(-1).expand(size)


@op("_LayerNorm")
def layer_norm(x: Tensor, offset: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    size = x.shape[-1]
    return functional.layer_norm(
        x, [size], _as_vector(scale, size), _as_vector(offset, size), epsilon
    )


@op("_BatchNorm")
def batch_norm(x: Tensor, offset: Tensor, scale: Tensor, epsilon: float) -> Any:
    size = x.shape[-1]
    return normalize_batch(x, _as_vector(scale, size), _as_vector(offset, size), epsilon)


@helper
def normalize_batch(x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> Any:
    """The mean, the biased variance, and `x` normalised by those along its last axis."""
    count, shape = math.prod(x.shape[:-1]), [1] * (x.ndim - 1) + [-1]
    images = x if x.ndim == 4 else x.reshape(count, 1, 1, x.shape[-1])
    y, mean, variance = tfops.fused_batch_norm(images, scale, offset, epsilon=epsilon)
    return mean.view(shape), (variance - variance / count).view(shape), y.view(x.shape)

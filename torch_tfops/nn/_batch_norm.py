"""The batch normalisation layer."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter, UninitializedBuffer, UninitializedParameter
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import (
    Number,
    Size,
    TensorLike,
    as_flag,
    as_float,
    as_size,
    as_tensor,
)
from torch_tfops._core.checks import check_beside, check_tensor
from torch_tfops._core.dtypes import widened
from torch_tfops._dtensor.detection import alike, is_dtensor
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.tracing import is_static
from torch_tfops.batch_norm._internal import (
    LAYER_INFERENCE,
    LAYER_TRAINING,
    as_parameter,
    attempt_inference,
    attempt_training_in_place,
    has_other_ranks,
    moments_of_all_ranks,
    per_channel,
    total,
    vectors,
)

__all__ = ["BatchNormalization"]

_NAME = "BatchNormalization"
# In the order of Keras's weights.
_INITIAL_VALUES = {"gamma": 1.0, "beta": 0.0, "moving_mean": 0.0, "moving_variance": 1.0}


class BatchNormalization(LazyModuleMixin, Module):
    """Keras's batch normalisation layer.

    In training it normalises by the batch's mean and biased variance, and moves `moving_mean` and
    `moving_variance` towards them, unless the batch is empty. After `eval()` it normalises by
    those two buffers.

    Args:
        axis: The axis of the channels. Inputs may have any rank.
        momentum: The weight of the old moving statistics, which is 1 minus torch's momentum.
        epsilon: Added to the variance.
        center, scale: Whether there is a parameter `beta` to add, and a `gamma` to multiply by.
        trainable: If false, the parameters are frozen and the layer always runs as in inference.
        num_features: The number of channels. By default the first call, `set_weights` or
            `load_state_dict` decides it, as for torch's lazy modules.
        unbiased_variance: Whether `moving_variance` follows the batch's unbiased variance, as in
            Keras 2 for 4-D and 5-D inputs. By default it follows the biased one, as in Keras 3.
        synchronized: Whether training takes the statistics of the batches on all ranks of
            `process_group`, which by default is every process of `torch.distributed`.

    Example:
        >>> layer = tfops.nn.BatchNormalization(epsilon=0)
        >>> x = torch.tensor([[1.0], [5.0], [9.0]])
        >>> layer(x, mask=[True, True, False]).flatten().tolist()
        [-1.0, 1.0, 3.0]
        >>> layer.moving_mean, layer.moving_variance
        (tensor([0.0300]), tensor([1.0300]))
    """

    gamma: Parameter | None
    beta: Parameter | None
    moving_mean: Tensor
    moving_variance: Tensor

    def __init__(
        self,
        axis: Size = -1,
        momentum: Number = 0.99,
        epsilon: Number = 0.001,
        center: bool = True,
        scale: bool = True,
        *,
        trainable: bool = True,
        num_features: Size | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        unbiased_variance: bool = False,
        synchronized: bool = False,
        process_group: Any = None,
    ) -> None:
        super().__init__()
        self.axis = operator.index(as_size(_NAME, "axis", axis))
        self.momentum = as_float(_NAME, "momentum", momentum)
        if not 0 <= self.momentum <= 1:
            raise ValueError(f"{_NAME}: momentum must be from 0 to 1, got {momentum}")
        self.epsilon = as_float(_NAME, "epsilon", epsilon)
        self.center = as_flag(_NAME, "center", center)
        self.scale = as_flag(_NAME, "scale", scale)
        if dtype is not None and dtype not in dtypes.FLOATS:
            raise ValueError(f"{_NAME}: dtype must be a float dtype, got {dtype}")

        self.unbiased_variance = as_flag(_NAME, "unbiased_variance", unbiased_variance)
        self.synchronized = as_flag(_NAME, "synchronized", synchronized)
        self.process_group = process_group
        channels = None if num_features is None else as_size(_NAME, "num_features", num_features)
        if channels is not None and channels < 0:
            raise ValueError(f"{_NAME}: num_features must not be negative, got {channels}")

        options: dict[str, Any] = {"device": device, "dtype": dtype}
        for name, wanted in ("gamma", self.scale), ("beta", self.center):
            weight = _new_weight(name, channels, options) if wanted else None
            self.register_parameter(name, weight)
        for name in "moving_mean", "moving_variance":
            self.register_buffer(name, _new_weight(name, channels, options))
        self.trainable = trainable

    @property
    def trainable(self) -> bool:
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._trainable = as_flag(_NAME, "trainable", value)
        for parameter in self.parameters():
            parameter.requires_grad = self._trainable

    def forward(
        self, inputs: TensorLike, training: bool | None = None, mask: TensorLike | None = None
    ) -> Tensor:
        """Returns `inputs` normalised, in the same dtype and memory format.

        Args:
            training: Overrides the module's mode for this call.
            mask: False where an element is left out of the batch's statistics. It broadcasts to
                `inputs` less the last axis, as in Keras, or else has the rank of `inputs`.
        """
        is_inference = training is False or (training is None and not self.training)
        if is_inference and mask is None and not torch.is_grad_enabled():
            own = self.moving_mean, self.moving_variance, self.gamma, self.beta
            if (out := attempt_inference(inputs, *own, self.epsilon, self.axis)) is not None:
                return out
        x = as_tensor(_NAME, "inputs", inputs)
        axis = self._channel_axis(x)
        weights = {name: getattr(self, name) for name in _INITIAL_VALUES}
        gamma, beta, mean, variance = vectors(_NAME, x, axis, **weights)
        mask = None if mask is None else _as_mask(mask, x, axis)
        training = self.training if training is None else as_flag(_NAME, "training", training)
        if not (training and self._trainable):
            return LAYER_INFERENCE(x, mean, variance, gamma, beta, self.epsilon, [axis])

        group = self.process_group
        is_shared = self.synchronized and not is_dtensor(x) and has_other_ranks(group)
        size = x.numel()
        is_full = mask is None and not is_shared and is_static(size) and size > 0
        if is_full and is_ordinary(x) and self._are_own(mean, variance):
            elements = per_channel(x, [axis]) if self.unbiased_variance else 1
            options = 1.0 - self.momentum, elements, self.epsilon, [axis]
            out = attempt_training_in_place(x, gamma, beta, mean, variance, *options)
            if out is not None:
                return out
        count: Any = _count(x, mask, axis) if self.unbiased_variance or not is_full else None
        if is_shared:
            mean, variance, count = moments_of_all_ranks(x, mask, axis, count, group)
            out = LAYER_INFERENCE(x, mean, variance, gamma, beta, self.epsilon, [axis])
        else:
            out, mean, variance = LAYER_TRAINING(x, gamma, beta, mask, self.epsilon, [axis])
        if self.unbiased_variance:
            count = alike(count, variance)
            variance = variance * (count.to(variance.dtype) / (count - 1).clamp(min=1))
        if mask is not None:  # as in Keras, a batch with nothing kept still moves the statistics
            count = _count(x, None, axis) + int(is_shared)
        for moving, new in (self.moving_mean, mean), (self.moving_variance, variance):
            old = widened(moving) * self.momentum
            moved = old.add(alike(new.detach(), old), alpha=1 - self.momentum)
            moving.copy_(moved if is_full else moved.where(alike(count > 0, old), moving))
        return out

    def get_weights(self) -> list[np.ndarray[Any, Any]]:
        """Returns copies of gamma and beta, if the layer has them, and the moving statistics."""
        if self.has_uninitialized_params():
            return []
        return [widened(weight).numpy(force=True).copy() for weight in self._weights().values()]

    def set_weights(self, weights: Sequence[TensorLike]) -> None:
        """Loads what `get_weights` returns, here or in Keras. An error changes nothing."""
        if not hasattr(weights, "__len__"):
            raise TypeError(f"{_NAME}: weights must be a list of arrays, got {weights!r}")
        targets = self._weights()
        if len(weights) != len(targets):
            raise ValueError(
                f"{_NAME}: weights must be {len(targets)} arrays ({', '.join(targets)}), "
                f"got {len(weights)}"
            )
        like = torch.empty(0, dtype=self.moving_mean.dtype)
        values = [
            as_parameter(_NAME, name, weight, like)
            for name, weight in zip(targets, weights, strict=True)
        ]
        channels = (values[0] if is_lazy(self.moving_mean) else self.moving_mean).numel()
        for name, value in zip(targets, values, strict=True):
            check_tensor(_NAME, name, value, dtypes.FLOATS)
            if value.shape != (channels,):
                raise ValueError(
                    f"{_NAME}: {name} must have shape [{channels}], got {list(value.shape)}"
                )
        self._build(channels)
        with torch.no_grad():
            for target, value in zip(targets.values(), values, strict=True):
                target.copy_(value)

    def reset_parameters(self) -> None:
        for name, weight in self._weights().items():
            if not is_lazy(weight):
                torch.nn.init.constant_(weight, _INITIAL_VALUES[name])

    def initialize_parameters(self, inputs: TensorLike, *_: Any, **__: Any) -> None:
        if self.has_uninitialized_params():
            x = as_tensor(_NAME, "inputs", inputs)
            self._build(int(x.shape[self._channel_axis(x)]))

    def extra_repr(self) -> str:
        names = "axis", "momentum", "epsilon", "center", "scale", "trainable"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release pickled none of these.
        added = {"unbiased_variance": False, "synchronized": False, "process_group": None}
        super().__setstate__(added | state)

    def _replicate_for_data_parallel(self) -> Any:
        """The lazy mixin refuses this even once the weights exist."""
        base: Any = LazyModuleMixin if self.has_uninitialized_params() else Module
        return base._replicate_for_data_parallel(self)

    def _are_own(self, mean: Tensor, variance: Tensor) -> bool:
        """Whether these are the buffers themselves, and not copies in another dtype."""
        return mean is self.moving_mean and variance is self.moving_variance

    def _weights(self) -> dict[str, Any]:
        weights = {name: getattr(self, name) for name in _INITIAL_VALUES}
        return {name: value for name, value in weights.items() if value is not None}

    def _build(self, channels: int) -> None:
        # A first call in inference mode must still leave weights that can be trained.
        with torch.inference_mode(False):
            for name, weight in self._weights().items():
                if is_lazy(weight):
                    weight.materialize((channels,))
                    torch.nn.init.constant_(weight, _INITIAL_VALUES[name])

    def _channel_axis(self, x: Tensor) -> int:
        check_tensor(_NAME, "inputs", x, dtypes.FLOATS)
        if not -x.ndim <= self.axis < x.ndim:
            raise ValueError(
                f"{_NAME}: axis must be an axis of the inputs' shape, {list(x.shape)}, got "
                f"{self.axis}; the number of channels is the keyword num_features"
            )
        return self.axis % x.ndim


def _new_weight(name: str, channels: Any, options: dict[str, Any]) -> Any:
    is_buffer = name.startswith("moving")
    if channels is None:
        return (UninitializedBuffer if is_buffer else UninitializedParameter)(**options)
    with torch.inference_mode(False):
        values = torch.full((channels,), _INITIAL_VALUES[name], **options)
        return values if is_buffer else Parameter(values)


def has_elements(layer: BatchNormalization, x: Tensor, mask: TensorLike | None) -> Tensor:
    """Whether the statistics of each channel, or of all alike, take any element of `x`."""
    axis = layer._channel_axis(x)
    return _count(x, None if mask is None else _as_mask(mask, x, axis), axis) > 0


def _count(x: Tensor, mask: Tensor | None, axis: int) -> Tensor:
    if mask is None:
        return torch.full((), per_channel(x, [axis]), dtype=torch.int64, device=x.device)
    return total(mask, [axis]).long()


def _as_mask(given: TensorLike, x: Tensor, axis: int) -> Tensor:
    mask = as_tensor(_NAME, "mask", given, x.device)
    check_beside(_NAME, "mask", mask, "the input", x)
    full = mask.unsqueeze(-1) if mask.ndim == x.ndim - 1 else mask
    sizes = zip(full.shape, x.shape, strict=False)
    if full.ndim != x.ndim or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"{_NAME}: mask must broadcast to shape {list(x.shape[:-1])} or {list(x.shape)}, with "
            f"the same rank, got {list(mask.shape)}"
        )
    return full.bool().expand([-1 if dim == axis else size for dim, size in enumerate(x.shape)])

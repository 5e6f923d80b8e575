"""Recomputes the statistics of batch norm layers, as after averaging a model's weights."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module

from torch_tfops._core.dtypes import widened
from torch_tfops.nn._batch_norm import BatchNormalization, has_elements

__all__ = ["update_statistics"]

_TORCH_LAYERS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def update_statistics(
    batches: Iterable[Any], model: Module, device: torch.device | str | None = None
) -> None:
    """Sets the statistics of `model`'s batch norm layers to their averages over `batches`.

    It is `torch.optim.swa_utils.update_bn` for our layers and torch's alike. A batch is the model's
    input, or a list or tuple that starts with it. A layer that is not trainable stays as it is.

    Example:
        >>> layer = tfops.nn.BatchNormalization()
        >>> tfops.nn.update_statistics(torch.tensor([[[1.0], [5.0]], [[7.0], [7.0]]]), layer)
        >>> layer.moving_mean, layer.moving_variance
        (tensor([5.]), tensor([2.]))
    """
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            if isinstance(module, _TORCH_LAYERS):
                undo.callback(setattr, module, "momentum", module.momentum)
                module.momentum = None  # for an even average
                module.reset_running_stats()
            elif isinstance(module, BatchNormalization) and module.trainable:
                _average_statistics(module, undo)
        model.train()
        for batch in batches:
            inputs = batch[0] if isinstance(batch, (list, tuple)) else batch
            model(inputs if device is None else inputs.to(device))


def _average_statistics(layer: BatchNormalization, undo: ExitStack) -> None:
    """The average is kept apart, since in a buffer of a half type it would stall."""
    total: Any = 0
    count: Any = 0
    before = torch.empty(0)

    def clear(*_: Any) -> None:
        nonlocal before
        for buffer in layer.buffers():  # or an old NaN would stay, even with a weight of 0
            buffer.nan_to_num_()
        before = torch.stack([*layer.buffers()])

    def add(layer: Any, args: Any, kwargs: Any, out: Tensor) -> None:
        nonlocal total, count
        batch = widened(torch.stack([*layer.buffers()]))
        mask = kwargs.get("mask", args[2] if len(args) > 2 else None)
        # Another rank may have had elements. If none had, the statistics are unchanged, or zeros.
        counts = ((batch != before) & (batch != 0)).any(0) | has_elements(layer, out, mask)
        total, count = total + batch.where(counts, 0), count + counts.long()
        averages = torch.where(count > 0, total / count, batch)
        for buffer, average in zip(layer.buffers(), averages, strict=True):
            buffer.copy_(average)

    undo.callback(setattr, layer, "momentum", layer.momentum)
    layer.momentum = 0.0
    undo.enter_context(layer.register_forward_pre_hook(clear))
    undo.enter_context(layer.register_forward_hook(add, with_kwargs=True))

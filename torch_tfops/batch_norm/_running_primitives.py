"""The running statistics: by themselves, and as a part of training."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_one_device
from torch_tfops._core.primitive import NoDerivative
from torch_tfops._core.rules import all_batch_first
from torch_tfops._dtensor.rules import Layout, replicated
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.batch_norm import _portable
from torch_tfops.batch_norm._normalizing_primitives import NormalizeBatch, Triple


class Running(NoDerivative):
    """Returns `(1 - factor) * old + factor * new` for a mean and a variance of `count` elements.

    The new variance is made unbiased first. Without old statistics, the new ones are returned.
    """

    schema = (
        "_channel_running(Tensor mean, Tensor variance, Tensor? old_mean, Tensor? old_variance, "
        "float factor, SymInt count) -> (Tensor, Tensor)"
    )
    portable = staticmethod(_portable.running)
    attempt_dtypes = dtypes.FLOATS

    @staticmethod
    def fake(mean: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
        check_one_device(mean, *args)
        return mean.new_empty(mean.shape), mean.new_empty(mean.shape)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> tuple[Any, int]:
        return Running.op(*all_batch_first(args, dims, info.batch_size)), 0

    @staticmethod
    def sharding(mean: Tensor) -> Layout:
        return Layout([range(mean.ndim)] * 4, [range(mean.ndim)] * 2)


class NormalizeAndMove(NormalizeBatch):
    """`NormalizeBatch`, which also writes what `Running` returns, in no more launches on a GPU.

    Only the plain calls below use it, so no transform meets the mutation.
    """

    schema = (
        "_channel_normalize_and_move(Tensor x, Tensor? scale, Tensor? offset, Tensor? old_mean, "
        "Tensor? old_variance, Tensor(a!) moved_mean, Tensor(b!) moved_variance, float factor, "
        "SymInt count, float epsilon, int[] axes) -> (Tensor out, Tensor mean, Tensor variance)"
    )
    sharding = staticmethod(replicated)  # type: ignore[assignment]

    @staticmethod
    def portable(x: Tensor, *args: Any) -> Triple:
        scale, offset, old_mean, old_variance, *moved, factor, count, epsilon, axes = args
        out, mean, variance = _portable.normalize_batch(x, scale, offset, epsilon, axes)
        found = _portable.running(mean, variance, old_mean, old_variance, factor, count)
        for target, value in zip(moved, found, strict=True):
            target.copy_(value)
        return out, mean, variance


def attempt_training(
    x: Tensor, scale: Any, offset: Any, mean: Any, variance: Any, *options: Any
) -> Triple | None:
    """Returns the result and new running statistics, or None unless the call is plain.

    The options are `factor`, `count`, `epsilon` and `axes`.
    """
    if not is_ordinary(scale):
        return None
    moved = torch.empty_like(scale), torch.empty_like(scale)
    found = NormalizeAndMove.attempt(x, scale, offset, mean, variance, *moved, *options)
    return found and (found[0], *moved)


def attempt_training_in_place(
    x: Tensor, scale: Any, offset: Any, mean: Tensor, variance: Tensor, *options: Any
) -> Tensor | None:
    """As `attempt_training`, but it changes the statistics that it is given."""
    running = mean, variance
    found = NormalizeAndMove.attempt(x, scale, offset, *running, *running, *options)
    if found is None:
        return None
    torch.autograd.graph.increment_version(running)  # in case a backward pass has saved them
    return found[0]

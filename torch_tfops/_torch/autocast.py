"""Keeps autocast away from the torch ops inside ours, whose dtypes stay as given.

On CUDA it would widen `pow` or `softplus`, and make `index_put` refuse the other half dtype.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_tfops._torch.tracing import traced_whole_or_not_at_all

_is_on = torch._C._is_any_autocast_enabled


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """The wrapper leaves no trace in a graph, and Dynamo cannot follow it."""

    @traced_whole_or_not_at_all
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _is_on():
            return function(*args, **kwargs) if kwargs else function(*args)  # which is quicker
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    return call

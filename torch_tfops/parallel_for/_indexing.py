"""Makes `x[i]` a copy in the fallback loop, as it is under vmap, so that changing it spares `x`."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.parallel_for._iterations import Body


def copying_rows(body: Body) -> Body:
    def call(*row: Tensor) -> Any:
        if not any(_is_index(x) and is_ordinary(x) for x in row):
            return body(*row)
        with _CopiedRows():
            return body(*row)

    return call


class _CopiedRows(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func is not Tensor.__getitem__:
            return out
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        return out.clone() if any(_is_index(x) and x.ndim == 0 for x in parts) else out


def _is_index(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)

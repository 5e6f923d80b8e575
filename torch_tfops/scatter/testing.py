"""What torch_scatter's tests, and those of programs that use it, are parametrised with."""

from typing import Any

import torch
from torch import Tensor

reductions = ["sum", "add", "mean", "min", "max"]
grad_dtypes = [torch.float32, torch.float64]
dtypes = [torch.float16, torch.bfloat16, *grad_dtypes, torch.int32, torch.int64]
devices = [torch.device(name) for name in ["cpu", *["cuda:0"] * torch.cuda.is_available()]]


def tensor(x: Any, dtype: torch.dtype, device: torch.device | str) -> Tensor | None:
    """`x` as a tensor that is cast to `dtype`. None stays None.

    Example:
        >>> from torch_tfops.scatter.testing import tensor
        >>> tensor([1.5, 2], torch.int64, "cpu")
        tensor([1, 2])
    """
    return x if x is None else torch.tensor(x).to(device, dtype)

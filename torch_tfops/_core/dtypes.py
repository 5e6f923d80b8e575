"""The dtype rules of csrc/common/dtypes.h, for fake kernels and portable forms."""

from collections.abc import Callable, Sequence

import torch

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
FULL_FLOATS = frozenset({torch.float32, torch.float64})
INTEGERS = frozenset(
    {torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)
# Torch has few ops for these.
WIDE_UNSIGNED = frozenset({torch.uint16, torch.uint32, torch.uint64})
COMPLEX = frozenset({torch.complex64, torch.complex128})
REALS = FLOATS | INTEGERS
INEXACT = FLOATS | COMPLEX
NUMBERS = REALS | COMPLEX
SIGNED = frozenset(dtype for dtype in NUMBERS if dtype.is_signed)

# The lowest and highest finite values.
LIMITS: dict[torch.dtype, tuple[float, float]] = {
    **{dtype: (torch.finfo(dtype).min, torch.finfo(dtype).max) for dtype in FLOATS},
    **{dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max) for dtype in INTEGERS},
}


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic is done in. Torch has few ops for unsigned integers."""
    if dtype in FULL_FLOATS:
        return dtype
    return torch.int64 if dtype in INTEGERS else torch.promote_types(dtype, torch.float32)


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Quicker than `to` when there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def widened(x: torch.Tensor) -> torch.Tensor:
    return cast(x, accumulator(x.dtype))


def quotient(dtype: torch.dtype) -> torch.dtype:
    """The dtype of TensorFlow's true division."""
    if dtype not in INTEGERS:
        return dtype
    return torch.float32 if dtype.itemsize <= 2 else torch.float64


def join(how: Callable[..., torch.Tensor], tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Calls `torch.stack` or `torch.cat`, which under CPU autocast refuse the other half dtype."""
    if not torch.is_autocast_enabled("cpu"):
        return how(tensors)
    with torch.autocast("cpu", enabled=False):
        return how(tensors)


def put(array: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Calls `index_put`, which does the same under CUDA autocast. An op's kernel needs neither."""
    if not torch.is_autocast_enabled("cuda"):
        return array.index_put((indices,), rows)
    with torch.autocast("cuda", enabled=False):
        return array.index_put((indices,), rows)

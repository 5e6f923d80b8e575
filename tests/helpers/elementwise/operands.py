"""Operands that reach every branch of the formulas, and every way to read memory."""

import torch

from tests.helpers.elementwise.ops import GRADIENTS
from tests.helpers.op_info import INTEGERS, random_tensor

INF, NAN = torch.inf, torch.nan
SPECIAL = [-INF, -80.0, -2.0, -0.5, -0.0, 0.0, 0.25, 1.0, 3.0, 6.0, 15.0, 25.0, 80.0, INF, NAN]

FORMULAS_AND_DTYPES = [
    (name.removesuffix("_grad"), dtype)
    for name, (_, _, dtypes) in GRADIENTS.items()
    for dtype in dtypes
]

# Each turns a dense tensor of 3 dimensions into an equal shape with other strides.
VIEWS = {
    "dense": lambda x: x,
    "misaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "transposed": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "padded rows": lambda x: torch.cat([x, x[..., :3]], -1)[..., : x.shape[-1]],
    "repeated outside": lambda x: x[:1].expand_as(x),
    "repeated between": lambda x: x[:, :1].expand_as(x),
    "repeated inside": lambda x: x[..., :1].expand_as(x),
    "one value": lambda x: x[:1, :1, :1].expand_as(x),
}


def special_pairs(dtype):
    """Every pair of special values, as two vectors."""
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        values = [limits.min, -1 if dtype.is_signed else 2, 0, 1, 5, 6, 7, limits.max]
    else:
        values = SPECIAL
    first = [value for value in values for _ in values]
    return torch.tensor(first, dtype=dtype), torch.tensor(values * len(values), dtype=dtype)


def mixed_pairs(dtype):
    """Ordinary values, zeros and, unless they are complex, special ones."""
    drawn = [random_tensor((1001,), dtype) for _ in range(2)]
    drawn[1][::7] = 0
    if dtype.is_complex:
        return drawn
    return [torch.cat(parts) for parts in zip(special_pairs(dtype), drawn, strict=True)]

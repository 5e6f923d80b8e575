"""Batch normalisation and moments."""

from torch_tfops.batch_norm import _rewrites  # noqa: F401
from torch_tfops.batch_norm._functions import *

__all__ = [
    "batch_norm_with_global_normalization",
    "batch_norm_with_global_normalization_grad",
    "batch_normalization",
    "fused_batch_norm",
    "moments",
]

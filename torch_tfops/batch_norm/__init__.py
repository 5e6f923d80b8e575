"""Batch normalisation and moments."""

from torch_tfops.batch_norm._fused import fused_batch_norm
from torch_tfops.batch_norm._given import (
    batch_norm_with_global_normalization,
    batch_norm_with_global_normalization_grad,
    batch_normalization,
)
from torch_tfops.batch_norm._moments import moments

__all__ = [
    "batch_norm_with_global_normalization",
    "batch_norm_with_global_normalization_grad",
    "batch_normalization",
    "fused_batch_norm",
    "moments",
]

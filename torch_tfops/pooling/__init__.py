"""Max and average pooling with TensorFlow's padding."""

from torch_tfops.pooling import _rewrites  # noqa: F401
from torch_tfops.pooling._functions import *

__all__ = [
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "avg_pool_grad",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_pool_grad",
    "max_pool_grad_grad",
    "max_pool_with_argmax",
    "pool",
]

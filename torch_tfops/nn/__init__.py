"""Layers with TensorFlow's numbers."""

from torch_tfops.nn import _batch_norm, _embedding, _pooling, _statistics
from torch_tfops.nn._batch_norm import *
from torch_tfops.nn._embedding import *
from torch_tfops.nn._pooling import *
from torch_tfops.nn._statistics import *

__all__: list[str] = []
__all__ += _batch_norm.__all__
__all__ += _embedding.__all__
__all__ += _pooling.__all__
__all__ += _statistics.__all__

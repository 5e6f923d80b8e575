"""TensorArray, and the loops that fill one."""

from torch_tfops.tensor_array import _pytree  # noqa: F401 (registers TensorArray)
from torch_tfops.tensor_array._array import TensorArray
from torch_tfops.tensor_array._scans import foldl, foldr, map_fn, scan
from torch_tfops.tensor_array._while import while_loop

__all__ = ["TensorArray", "foldl", "foldr", "map_fn", "scan", "while_loop"]

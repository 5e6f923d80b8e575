"""TensorFlow's five loops, which run eagerly, under vmap, or as one node of a compiled graph."""

import sys

from torch_tfops.loops import _scans, _while
from torch_tfops.loops._compiler import legacy  # noqa: F401 (registers its op)
from torch_tfops.loops._scans import foldl, foldr, map_fn, scan
from torch_tfops.loops._while import while_loop

__all__ = ["foldl", "foldr", "map_fn", "scan", "while_loop"]

# An object that holds one of these functions, and was pickled by 0.2.0 or earlier, names it so.
sys.modules["torch_tfops.tensor_array._scans"] = _scans
sys.modules["torch_tfops.tensor_array._while"] = _while

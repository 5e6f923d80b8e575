"""TensorFlow's ops as PyTorch custom ops. Use as ``import torch_tfops as tfops``."""

from torch_tfops import (
    _backend,  # noqa: F401
    batch_norm,
    convolution,
    elementwise,
    embedding,
    export,
    image,
    loops,
    nn,
    parallel_for,
    pooling,
    segment,
    tensor_array,
)
from torch_tfops import scatter as scatter
from torch_tfops._torch.torchscript import refuse_scripting as _refuse_scripting
from torch_tfops.batch_norm import *
from torch_tfops.convolution import *
from torch_tfops.elementwise import *
from torch_tfops.embedding import *
from torch_tfops.image import depth_to_space, local_response_normalization, space_to_depth
from torch_tfops.loops import *
from torch_tfops.parallel_for import *
from torch_tfops.pooling import *
from torch_tfops.segment import *
from torch_tfops.tensor_array import *

__version__ = "0.3.0"

__all__ = [
    "depth_to_space",
    "export",
    "image",
    "local_response_normalization",
    "nn",
    "space_to_depth",
]
__all__ += batch_norm.__all__
__all__ += convolution.__all__
__all__ += elementwise.__all__
__all__ += embedding.__all__
__all__ += loops.__all__
__all__ += parallel_for.__all__
__all__ += pooling.__all__
__all__ += segment.__all__
__all__ += tensor_array.__all__

for _name in __name__, image.__name__, nn.__name__:
    _refuse_scripting(_name)

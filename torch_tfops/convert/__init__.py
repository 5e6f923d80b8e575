"""Converts TensorFlow models into trainable torch modules. Only reading them needs TensorFlow."""

from torch_tfops.convert._loaders import (
    from_function,
    from_graph_def,
    from_keras,
    from_saved_model,
    register,
)
from torch_tfops.convert._module import ConvertedModule

__all__ = [
    "ConvertedModule",
    "from_function",
    "from_graph_def",
    "from_keras",
    "from_saved_model",
    "register",
]

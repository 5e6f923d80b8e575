"""TensorArray: a list of tensors that passes through autograd, vmap and compiled loops."""

from torch_tfops.tensor_array import _pytree  # noqa: F401 (registers TensorArray)
from torch_tfops.tensor_array._array import TensorArray

__all__ = ["TensorArray"]

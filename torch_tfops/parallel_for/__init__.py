"""TensorFlow's parallel for and its Jacobians, on `torch.vmap`."""

from torch_tfops.parallel_for._jacobians import batch_jacobian, jacobian
from torch_tfops.parallel_for._maps import pfor, vectorized_map

__all__ = ["batch_jacobian", "jacobian", "pfor", "vectorized_map"]

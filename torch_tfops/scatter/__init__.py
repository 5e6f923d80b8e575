"""torch_scatter's functions, with its signatures and results. See docs/scatter.md."""

from torch_tfops.scatter import composite as composite
from torch_tfops.scatter import utils as utils
from torch_tfops.scatter._install import install, kernels_cuda_version
from torch_tfops.scatter.composite import *
from torch_tfops.scatter.scatter import *
from torch_tfops.scatter.segment_coo import *
from torch_tfops.scatter.segment_csr import *

__version__ = "2.1.2"  # of the torch_scatter that this stands in for
cuda_version = kernels_cuda_version()

__all__ = [
    "gather_coo",
    "gather_csr",
    "install",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]

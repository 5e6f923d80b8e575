"""Functions that take several reductions. Halves are computed in float32, and rounded once."""

from torch_tfops.scatter.composite.logsumexp import scatter_logsumexp
from torch_tfops.scatter.composite.softmax import scatter_log_softmax, scatter_softmax
from torch_tfops.scatter.composite.std import scatter_std

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]

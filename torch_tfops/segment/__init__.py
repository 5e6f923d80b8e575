"""Reductions over the rows that share a segment id."""

from torch_tfops.segment._edges import _sparse_rewrites  # noqa: F401
from torch_tfops.segment._edges._functions import *
from torch_tfops.segment._edges._grouped_functions import *
from torch_tfops.segment._formulas import _graph_ops  # noqa: F401
from torch_tfops.segment._fusion import _rewrites  # noqa: F401
from torch_tfops.segment._ids._functions import Segments
from torch_tfops.segment._rows._functions import *

__all__ = [
    "Segments",
    "segment_log_softmax",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_reduce",
    "segment_softmax",
    "segment_sum",
    "sparse_segment_mean",
    "sparse_segment_sqrt_n",
    "sparse_segment_sum",
    "unsorted_segment_argmax",
    "unsorted_segment_argmin",
    "unsorted_segment_logsumexp",
    "unsorted_segment_max",
    "unsorted_segment_mean",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_softmax",
    "unsorted_segment_sqrt_n",
    "unsorted_segment_sum",
]

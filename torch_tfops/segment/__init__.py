"""Reductions over the rows that share a segment id."""

from torch_tfops.segment._segments import Segments, segment_reduce
from torch_tfops.segment._softmax import unsorted_segment_logsumexp, unsorted_segment_softmax
from torch_tfops.segment._sorted import (
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_sum,
)
from torch_tfops.segment._sparse import (
    sparse_segment_mean,
    sparse_segment_sqrt_n,
    sparse_segment_sum,
)
from torch_tfops.segment._unsorted import (
    unsorted_segment_max,
    unsorted_segment_mean,
    unsorted_segment_min,
    unsorted_segment_prod,
    unsorted_segment_sqrt_n,
    unsorted_segment_sum,
)
from torch_tfops.segment._winners import unsorted_segment_argmax, unsorted_segment_argmin

__all__ = [
    "Segments",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_reduce",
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

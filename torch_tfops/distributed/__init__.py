"""Sharding rules for DTensors. The first call with a DTensor imports this; it has no public names.

`_shards.py` explains what a rule is. A primitive that has none runs whole on every rank.
"""

from torch_tfops.distributed import _batch_norm, _elementwise, _pooling, _segment, _segment_gather
from torch_tfops.distributed._dispatch import register

register(
    _batch_norm.RULES | _elementwise.RULES | _pooling.RULES | _segment.RULES | _segment_gather.RULES
)

"""Lookups that reduce bags of a table's rows, with torch's signature and with TensorFlow's."""

from torch_tfops.embedding._bags._functions import embedding_bag
from torch_tfops.embedding._sparse._functions import (
    embedding_lookup_sparse,
    safe_embedding_lookup_sparse,
)

__all__ = ["embedding_bag", "embedding_lookup_sparse", "safe_embedding_lookup_sparse"]

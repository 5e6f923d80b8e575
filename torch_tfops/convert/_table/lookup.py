"""Lookup tables with integer keys. `_passes/tables.py` turns a table into two constants."""

from torch import Tensor

from torch_tfops.convert._recording import helper, torch
from torch_tfops.convert._table.registry import op


@op("_Lookup")
@helper
def look_up(keys: Tensor, table_keys: Tensor, table_values: Tensor, default: Tensor) -> Tensor:
    """A binary search in `table_keys`, which are sorted. A table's values may be vectors."""
    count, row = table_values.shape[0], table_values.shape[1:]
    if count == 0:
        return default.detach().expand(*keys.shape, *row).clone()
    # Written out, since ONNX has no searchsorted. `places` ends at the last key that is no larger.
    places = torch.zeros_like(keys, dtype=torch.int64)
    for bit in reversed(range((count - 1).bit_length())):
        later = (places + 2**bit).clamp(max=count - 1)
        places = torch.where(table_keys[later] <= keys, later, places)
    is_found = (table_keys[places] == keys).reshape((*keys.shape, *[1] * len(row)))
    return torch.where(is_found, table_values[places], default).detach()

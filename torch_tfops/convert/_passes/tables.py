"""Replaces a lookup table that the graph only reads by two constants: its keys and its values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tfops.convert._graph import Node, Output, Region, Type, rewrite, walk

_FINDS = "LookupTableFind", "LookupTableFindV2"
_SIZES = "LookupTableSize", "LookupTableSizeV2"


def as_lookups(root: Region, table_of: Callable[[Node, Any, Any], tuple[Any, Any] | None]) -> None:
    """A find becomes `_Lookup(keys, sorted keys of the table, their values, default)`.

    A table that the graph changes, or that nothing fills, is left to be refused.
    """
    dtypes: dict[Node, tuple[Any, Any]] = {}
    changed = set()
    for node in walk(root):
        table = node.inputs[0].node if node.inputs else node
        if node.op in _FINDS:
            dtypes[table] = node.attrs["Tin"], node.attrs["Tout"]
        elif node.op in _SIZES:
            dtypes.setdefault(table, (table.attrs.get("key_dtype"), table.attrs.get("value_dtype")))
        elif node.op.startswith(("LookupTable", "InitializeTable")):
            changed.add(table)

    constants: dict[Node, list[Output]] = {}
    for table, (key_dtype, value_dtype) in dtypes.items():
        if table not in changed and (entries := table_of(table, key_dtype, value_dtype)):
            parts = zip(("keys", "values"), _sorted(*entries), dtypes[table], strict=True)
            constants[table] = [
                Node(f"{table.name}/{part}", "Const", [], {"value": x}, [Type(dtype, x.shape)])[0]
                for part, x, dtype in parts
            ]
    root.nodes[:0] = [x.node for pair in constants.values() for x in pair]

    def rule(node: Node, region: Region) -> list[Output] | None:
        if node.op not in _FINDS + _SIZES or node.inputs[0].node not in constants:
            return None
        keys, values = constants[node.inputs[0].node]
        if node.op in _SIZES:
            return [region.add_integers(node.name, len(keys.node.attrs["value"]), torch.int64)]
        inputs = [node.inputs[1], keys, values, node.inputs[2]]
        return [region.add(node.name, "_Lookup", inputs, node.types[0])]

    rewrite(root, rule)


def _sorted(keys: Any, values: Any) -> tuple[Any, Any]:
    """Of equal keys the last one counts, as in a mutable table. Strings are NumPy arrays."""
    backwards = np.asarray(keys)[::-1]
    order = len(keys) - 1 - np.unique(backwards, return_index=True)[1]
    pair = [x[torch.from_numpy(order) if isinstance(x, Tensor) else order] for x in (keys, values)]
    return pair[0], pair[1]

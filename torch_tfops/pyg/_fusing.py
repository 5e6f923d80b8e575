"""When a layer may skip PyG's message passing, and how it hands the messages back otherwise."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import aggr, conv

from torch_tfops._torch.modules import has_hooks
from torch_tfops._torch.torchscript import refuse_tracing
from torch_tfops.pyg._aggregations import (
    MaxAggregation,
    MeanAggregation,
    MinAggregation,
    MulAggregation,
    SumAggregation,
)

# By exact type, since a subclass may compute anything.
_REDUCTIONS = {
    kind: reduction
    for reduction, kinds in {
        "sum": (SumAggregation, aggr.SumAggregation),
        "mean": (MeanAggregation, aggr.MeanAggregation),
        "min": (MinAggregation, aggr.MinAggregation),
        "max": (MaxAggregation, aggr.MaxAggregation),
        "prod": (MulAggregation, aggr.MulAggregation),
    }.items()
    for kind in kinds
}
# PyG has no public way to ask whether a layer has hooks.
_HOOKS = [
    f"_{stage}_forward_{kind}"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
]
_PATCHABLE = "message", "aggregate", "update", "edge_update", "edge_updater"


def reduction_of(module: Any) -> str:
    """What the segment ops call an aggregation, or "" if they lack it."""
    return _REDUCTIONS.get(type(module), "")


def is_stock(layer: Any) -> bool:
    """Whether no subclass, explainer, patch or hook could want to see or change the messages."""
    if torch.jit.is_tracing():
        refuse_tracing(type(layer).__name__, "the graph")
    state = vars(layer)
    if type(layer).__module__ != "torch_tfops.pyg" or layer.explain:
        return False
    for name in _HOOKS:
        if len(state[name]):
            return False
    for name in _PATCHABLE:
        if name in state:
            return False
    module = layer.aggr_module
    if type(module) is not aggr.MultiAggregation:
        return not has_hooks(module)
    return not any(has_hooks(part) for part in module.modules())


def has_patched_propagate(layer: Any) -> bool:
    """PyG itself leaves the class's method on a layer that has been explained."""
    patch = vars(layer).get("propagate")
    return patch is not None and getattr(patch, "__func__", None) is not type(layer).propagate


def as_pair(x: Any) -> tuple[Tensor, Tensor | None]:
    return (x, x) if isinstance(x, Tensor) else (x[0], x[1])


# PyG generates these two methods for any class that does not define its own, from source code that
# it cannot find for ours. So each layer names them, and no mixin will do.
def propagate(layer: Any, edge_index: Any, size: Any = None, **arguments: Any) -> Tensor:
    return conv.MessagePassing.propagate(layer, edge_index, size, **_by_row(layer, arguments))


def edge_updater(layer: Any, edge_index: Any, size: Any = None, **arguments: Any) -> Tensor:
    return conv.MessagePassing.edge_updater(layer, edge_index, size, **_by_row(layer, arguments))


def collect(layer: Any, names: Any, edge_index: Any, size: Any, arguments: Any) -> Any:
    """PyG's general `_collect` marks a COO matrix as coalesced, even one that is not.

    That also counts as a change in place, to indices that autograd may have saved.
    """
    if isinstance(edge_index, Tensor) and edge_index.layout == torch.sparse_coo:
        if any(name.endswith(("_i", "_j")) for name in names):
            edge_index.indices()  # which refuses an uncoalesced matrix, as PyG's own layers do
            edge_index = edge_index.to_sparse_csr()
        else:
            edge_index = edge_index.clone()
    return conv.MessagePassing._collect(layer, names, edge_index, size, arguments)


def _by_row(layer: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The generated methods send the first of a pair in either flow. The general ones take a pair
    in the order of the rows of edge_index.
    """
    if layer.flow == "source_to_target":
        return arguments
    return {name: x[::-1] if isinstance(x, (tuple, list)) else x for name, x in arguments.items()}

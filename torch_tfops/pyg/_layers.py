"""Layers that pass their messages without a row for each edge."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import aggr, conv

from torch_tfops import segment
from torch_tfops.pyg._aggregations import (
    MaxAggregation,
    MeanAggregation,
    MinAggregation,
    MulAggregation,
    SumAggregation,
)
from torch_tfops.segment._rows._products import per_row

# By exact type, since a subclass may compute anything.
_FUSED_REDUCTIONS = {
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
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate")
    for kind in ("pre_hooks", "hooks")
]


def _propagate(layer: Any, edge_index: Any, size: Any = None, **arguments: Any) -> Tensor:
    """`propagate` for a layer whose message is its source's row, times any `edge_weight`."""
    x, weights = arguments["x"], arguments.get("edge_weight")
    nodes, receivers = (x, x) if isinstance(x, Tensor) else x
    source, target = (0, 1) if layer.flow == "source_to_target" else (1, 0)
    if isinstance(edge_index, EdgeIndex):
        size = edge_index.sparse_size()
    counts = [None, None] if size is None else [size[source], size[target]]
    for side, rows in enumerate((nodes, receivers)):
        if rows is not None and counts[side] is None:
            counts[side] = rows.shape[layer.node_dim]

    is_multiple = type(layer.aggr_module) is aggr.MultiAggregation
    modules = layer.aggr_module.aggrs if is_multiple else [layer.aggr_module]
    reductions = [_FUSED_REDUCTIONS.get(type(module), "") for module in modules]
    if not (
        all(reductions)
        and _is_plain_layer(layer)
        and _is_plain_graph(edge_index, weights, nodes, layer.node_dim)
        and counts[0] == nodes.shape[layer.node_dim]
        and (receivers is None or counts[1] == receivers.shape[layer.node_dim])
    ):
        # The `propagate` that PyG generates for its layers sends x[0] in either flow. This general
        # one takes a pair in the order of the rows of edge_index.
        if source == 1 and not isinstance(x, Tensor):
            arguments["x"] = receivers, nodes
        return conv.MessagePassing.propagate(layer, edge_index, size, **arguments)

    if isinstance(edge_index, EdgeIndex):
        edge_index = edge_index.as_tensor()
    targets = segment.Segments(edge_index[target], counts[0] if counts[1] is None else counts[1])
    table = nodes.movedim(layer.node_dim, 0)
    outs = [
        _reduce_edges(table, edge_index[source], targets, weights, reduction)
        .movedim(0, layer.node_dim)
        .contiguous()
        for reduction in reductions
    ]
    return layer.aggr_module.combine(outs) if is_multiple else outs[0]


def _is_plain_layer(layer: Any) -> bool:
    """Whether no subclass, explainer, patch or hook could want to see or change the messages."""
    return (
        type(layer) in (SAGEConv, GraphConv, GINConv, GCNConv)
        and not layer.explain
        and not any(len(getattr(layer, name)) for name in _HOOKS)
        and not any(name in vars(layer) for name in ("message", "aggregate", "update"))
        and not any(
            len(module._forward_hooks) or len(module._forward_pre_hooks)
            for module in layer.aggr_module.modules()
        )
    )


def _is_plain_graph(edge_index: Any, weights: Tensor | None, nodes: Tensor, dim: int) -> bool:
    return (
        isinstance(edge_index, Tensor)
        and edge_index.layout == torch.strided
        and edge_index.dtype in (torch.int32, torch.int64)
        and edge_index.ndim == 2
        and edge_index.shape[0] == 2
        and nodes.is_floating_point()
        # PyG lays the weights along dimension -2, wherever the nodes are.
        and (
            weights is None
            or (weights.numel() == edge_index.shape[1] and dim % nodes.ndim == nodes.ndim - 2)
        )
    )


def _reduce_edges(
    table: Tensor,
    sources: Tensor,
    targets: segment.Segments,
    weights: Tensor | None,
    reduction: str,
) -> Tensor:
    if weights is None:
        return segment.segment_reduce(table, targets, reduction, indices=sources)
    table, weights = table.to(torch.promote_types(table.dtype, weights.dtype)), weights.flatten()
    if reduction != "mean":
        return segment.segment_reduce(table, targets, reduction, indices=sources, weights=weights)
    # PyG divides by the number of edges, and not by the sum of their weights.
    sums = segment.segment_reduce(table, targets, "sum", indices=sources, weights=weights)
    sizes = segment.segment_reduce(torch.ones_like(sources), targets, "sum").clamp(min=1)
    return sums / per_row(sizes, sums)


# PyG generates a `propagate` for any class that does not define its own, so no mixin will do.
class SAGEConv(conv.SAGEConv):
    """PyG's layer, without a row for each edge if `aggr` is sum, mean, min, max, mul or a list of
    those. For any other `aggr`, sparse matrices, hooks and explainers, PyG passes the messages.

    Example:
        >>> layer = pyg.SAGEConv(16, 32, aggr="max")
        >>> layer(torch.randn(3, 16), torch.tensor([[0, 1, 2], [1, 0, 1]])).shape
        torch.Size([3, 32])
    """

    propagate = _propagate


class GraphConv(conv.GraphConv):
    """PyG's layer, fused as `SAGEConv` is, with its edge weights too."""

    propagate = _propagate


class GINConv(conv.GINConv):
    """PyG's layer, fused as `SAGEConv` is."""

    propagate = _propagate


class GCNConv(conv.GCNConv):
    """PyG's layer, fused as `SAGEConv` is. PyG still computes the normalised weights."""

    propagate = _propagate

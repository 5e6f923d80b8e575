"""Layers that pass their messages without a row for each edge."""

import math
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import aggr, conv
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from torch_tfops.pyg import _fusing
from torch_tfops.pyg._graphs import graph_of, read_edges
from torch_tfops.segment._internal import graph_ops


def _propagate(layer: Any, edge_index: Any, size: Any = None, **arguments: Any) -> Tensor:
    """`propagate` for a layer whose message is its source's row, times any `edge_weight`."""
    out = _fused(layer, edge_index, edge_index, size, arguments["x"], arguments.get("edge_weight"))
    return _fusing.propagate(layer, edge_index, size, **arguments) if out is None else out


def _fused(
    layer: Any, owner: Any, edge_index: Any, size: Any, x: Any, weights: Tensor | None
) -> Tensor | None:
    nodes, receivers = _fusing.as_pair(x)
    is_multiple, dim = type(layer.aggr_module) is aggr.MultiAggregation, layer.node_dim
    modules = layer.aggr_module.aggrs if is_multiple else [layer.aggr_module]
    reductions = [_fusing.reduction_of(module) for module in modules]
    if not (all(reductions) and _fusing.is_stock(layer) and nodes.is_floating_point()):
        return None
    # PyG multiplies by a sparse matrix, which builds no rows either.
    edges = read_edges(layer, edge_index, size, nodes, receivers) if _is_dense(edge_index) else None
    if edges is None:
        return None
    if weights is not None:
        # PyG lays the weights along dimension -2, wherever the nodes are.
        if weights.numel() != edges.pairs.shape[1] or dim % nodes.ndim != nodes.ndim - 2:
            return None
        weights = weights.flatten()
    table = _moved(nodes, dim, 0)
    graph = graph_of(owner, edges)
    outs = [
        _moved(graph.reduce(table, weights, reduction), 0, dim).contiguous()
        for reduction in reductions
    ]
    return layer.aggr_module.combine(outs) if is_multiple else outs[0]


def _is_dense(edge_index: Any) -> bool:
    return isinstance(edge_index, Tensor) and edge_index.layout == torch.strided


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    return x if (source - destination) % x.ndim == 0 else x.movedim(source, destination)


class SAGEConv(conv.SAGEConv):
    """PyG's layer, without a row for each edge if `aggr` is sum, mean, min, max, mul or a list of
    those. For any other `aggr`, sparse matrices, hooks and explainers, PyG passes the messages.

    Example:
        >>> layer = pyg.SAGEConv(16, 32, aggr="max")
        >>> layer(torch.randn(3, 16), torch.tensor([[0, 1, 2], [1, 0, 1]])).shape
        torch.Size([3, 32])
    """

    propagate = _propagate
    _collect = _fusing.collect


class GraphConv(conv.GraphConv):
    """PyG's layer, fused as `SAGEConv` is, with its edge weights too."""

    propagate = _propagate
    _collect = _fusing.collect


class GINConv(conv.GINConv):
    """PyG's layer, fused as `SAGEConv` is."""

    propagate = _propagate
    _collect = _fusing.collect


class GINEConv(conv.GINEConv):
    """PyG's layer. If `aggr` is sum or mean, it builds no row for each edge beyond the edge
    features, as `edge_dim` projects them, and their gradient.

    Example:
        >>> layer = pyg.GINEConv(torch.nn.Linear(16, 32), edge_dim=4)
        >>> layer(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]]), torch.randn(2, 4)).shape
        torch.Size([3, 32])
    """

    _collect = _fusing.collect

    def propagate(self, edge_index: Any, size: Any = None, **arguments: Any) -> Tensor:
        out = self._fused(edge_index, size, arguments["x"], arguments.get("edge_attr"))
        return _fusing.propagate(self, edge_index, size, **arguments) if out is None else out

    def _fused(self, edge_index: Any, size: Any, x: Any, features: Tensor | None) -> Tensor | None:
        (nodes, receivers), reduction = _fusing.as_pair(x), _fusing.reduction_of(self.aggr_module)
        if not (reduction in ("sum", "mean") and _fusing.is_stock(self)):
            return None
        if not nodes.is_floating_point() or nodes.ndim < 2 or (self.node_dim + 2) % nodes.ndim:
            return None
        if (edges := read_edges(self, edge_index, size, nodes, receivers)) is None:
            return None
        features, batch = edges.features if features is None else features, nodes.shape[:-2]
        width = nodes.shape[-1] if self.lin is None else self.lin.out_channels
        if (
            features is None
            or features.shape[:-1] not in ((edges.pairs.shape[1],), (*batch, edges.pairs.shape[1]))
            or (features.shape[-1] if self.lin is None else width) != nodes.shape[-1]
        ):
            return None
        table, rows = (
            _by_batch(nodes),
            _by_batch(features if self.lin is None else self.lin(features)),
        )
        graph = graph_of(edge_index, edges).from_nodes(table)
        out = graph_ops.REDUCE_RECTIFIED(table, rows, reduction == "mean", *graph)
        return _moved(out.view(out.shape[0], *batch, width), 0, -2).contiguous()


def _by_batch(x: Tensor) -> Tensor:
    """As rows by batch by width."""
    if x.ndim == 2:
        return x.unsqueeze(1)
    return x.movedim(-2, 0).reshape(x.shape[-2], math.prod(x.shape[:-2]), x.shape[-1])


class GCNConv(conv.GCNConv):
    """PyG's layer, fused as `SAGEConv` is. PyG still computes the normalised weights."""

    propagate = _propagate
    _collect = _fusing.collect

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        """As PyG's, but the grouping outlives the normalised edges that each call makes."""
        is_usual = isinstance(x, Tensor) and _is_dense(edge_index) and _fusing.is_stock(self)
        if self.cached or not (self.normalize and is_usual) or _fusing.has_patched_propagate(self):
            return super().forward(x, edge_index, edge_weight)
        options = x.size(self.node_dim), self.improved, self.add_self_loops, self.flow, x.dtype
        looped, weights = gcn_norm(edge_index, edge_weight, *options)
        x = self.lin(x)
        out = _fused(self, edge_index, looped, None, x, weights)
        if out is None:
            out = _fusing.propagate(self, looped, x=x, edge_weight=weights)
        return out if self.bias is None else out + self.bias

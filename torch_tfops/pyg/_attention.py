"""Attention layers. They keep a score for each edge and head, and no row for each edge."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import EdgeIndex, utils
from torch_geometric.nn import Linear, conv
from torch_geometric.utils.loop import compute_loop_attr
from torch_geometric.utils.sparse import set_sparse_value

from torch_tfops._torch.modules import has_hooks
from torch_tfops.pyg import _fusing
from torch_tfops.pyg._aggregations import reduce_by_index
from torch_tfops.pyg._graphs import EdgeList, Graph, graph_of, read_edges
from torch_tfops.segment._internal import graph_ops

_FILLS = {"add": "sum", "sum": "sum", "mean": "mean", "min": "min", "max": "max", "mul": "prod"}


class GATConv(conv.GATConv):
    """PyG's layer, without a row for each edge if `aggr` is sum, mean, min, max or mul. For any
    other `aggr`, hooks and explainers, PyG passes the messages.

    Example:
        >>> layer = pyg.GATConv(16, 8, heads=4)
        >>> x, edge_index = torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])
        >>> out, (looped, attention) = layer(x, edge_index, return_attention_weights=True)
        >>> out.shape, attention.shape
        (torch.Size([3, 32]), torch.Size([5, 4]))
    """

    propagate = _fusing.propagate
    _collect = _fusing.collect

    def edge_updater(self, edge_index: Any, size: Any = None, **arguments: Any) -> Tensor:
        by_source, by_target = arguments["alpha"]
        count = None if size is None else size[int(self.flow == "source_to_target")]
        if by_target is None and count is not None:  # PyG's general method ignores `size`
            arguments["alpha"] = by_source, by_source.new_zeros(count, self.heads)
        return _fusing.edge_updater(self, edge_index, size, **arguments)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        is_folded = self.lin_edge is None or _is_matrix(self.lin_edge)
        found = _prepare(self, x, edge_index, edge_attr, size, return_attention_weights, is_folded)
        if found is None:
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)
        graph, features, shown = found
        senders, receivers = _fusing.as_pair(x)
        lins = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        sources, targets = _project(self, *lins, senders, receivers)
        by_source = (sources * self.att_src).sum(2, keepdim=True)
        by_target = None if targets is None else (targets * self.att_dst).sum(2, keepdim=True)
        by_edge = None
        if features is not None:
            folded = (_matrix_by_head(self) * self.att_edge.permute(1, 2, 0)).sum(1)
            by_edge = functional.linear(features, folded).unsqueeze(2)
        terms = by_source, by_target, by_edge, None, self.negative_slope
        scores = graph_ops.ADDITIVE_SCORES(*terms, *graph.from_nodes(by_source))
        return _attend(self, graph, scores, sources, receivers, shown)


class GATv2Conv(conv.GATv2Conv):
    """PyG's layer, fused as `GATConv` is. Only projected edge features have a row for each edge."""

    propagate = _fusing.propagate
    _collect = _fusing.collect
    edge_updater = _fusing.edge_updater

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        senders, receivers = _fusing.as_pair(x)
        is_valid = receivers is not None and (edge_attr is None or self.lin_edge is not None)
        found = _prepare(self, x, edge_index, edge_attr, None, return_attention_weights, is_valid)
        if found is None:
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        graph, features, shown = found
        sources, targets = _project(self, self.lin_l, self.lin_r, senders, receivers)
        by_edge = None if features is None else _by_head(self, self.lin_edge(features))
        terms = sources, targets, by_edge, self.att, self.negative_slope
        scores = graph_ops.ADDITIVE_SCORES(*terms, *graph.from_nodes(sources))
        return _attend(self, graph, scores, sources, receivers, shown)


class TransformerConv(conv.TransformerConv):
    """PyG's layer, fused as `GATConv` is; with edge features, if `aggr` is sum or mean. Those are
    projected for each edge only if they are wider than a head.
    """

    propagate = _fusing.propagate
    _collect = _fusing.collect

    # PyG's own `forward` keeps the attention on the layer, which a compiled loop does not allow.
    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        senders, receivers = _fusing.as_pair(x)
        reduction, features = _fusing.reduction_of(self.aggr_module), edge_attr
        is_fused = reduction and _fusing.is_stock(self) and not _fusing.has_patched_propagate(self)
        is_valid = receivers is not None and senders.ndim == receivers.ndim == 2
        edges = (
            read_edges(self, edge_index, None, *_fusing.as_pair(x))
            if is_fused and is_valid
            else None
        )
        if edges is not None and features is None:
            features = edges.features
        if edges is None or not (
            features is None
            if self.lin_edge is None
            else reduction in ("sum", "mean") and _has_a_row_each(edges, features)
        ):
            return super().forward(x, edge_index, edge_attr, return_attention_weights)

        graph, matrix = graph_of(edge_index, edges), None
        query = _by_head(self, self.lin_query(receivers)) / math.sqrt(self.out_channels)
        key, value = (_by_head(self, lin(senders)) for lin in (self.lin_key, self.lin_value))
        scores = graph_ops.DOT(key, query, *graph.from_nodes(key))
        if features is not None:
            # The projection is linear, so it can be applied to the queries and the sums instead.
            if _is_matrix(self.lin_edge) and features.shape[1] <= self.out_channels:
                matrix = _block_diagonal(_matrix_by_head(self))
                query = _by_head(self, query.flatten(1) @ matrix)
                features = features.unsqueeze(1).to(query.dtype)  # as autocast would have
            else:
                features = _by_head(self, self.lin_edge(features))
            scores = scores + graph_ops.DOT(features, query, *graph.from_edges())
        attention = graph.softmax(scores)
        shares = functional.dropout(attention, self.dropout, self.training)
        out = graph.reduce(value, shares, reduction)
        if features is not None:
            sums = graph_ops.REDUCE(features, shares, reduction, *graph.from_edges())
            out = out + (sums if matrix is None else _by_head(self, sums.flatten(1) @ matrix.T))
        out = out.flatten(1) if self.concat else out.mean(1)
        if self.root_weight:
            root = self.lin_skip(receivers)
            if self.lin_beta is None:
                out = out + root
            else:
                gate = self.lin_beta(torch.cat([out, root, out - root], 1)).sigmoid()
                out = gate * root + (1 - gate) * out
        return (out, (edge_index, attention)) if isinstance(return_attention_weights, bool) else out


def _prepare(
    layer: Any,
    x: Any,
    edge_index: Any,
    features: Tensor | None,
    size: Any,
    shows_attention: bool | None,
    may_fuse: bool,
) -> tuple[Graph, Tensor | None, Tensor | None] | None:
    """A GAT's graph, its edge features, and any `edge_index` to return. None leaves it to PyG."""
    senders, receivers = _fusing.as_pair(x)
    is_fused = may_fuse and _fusing.reduction_of(layer.aggr_module) and _fusing.is_stock(layer)
    if not is_fused or _fusing.has_patched_propagate(layer) or senders.ndim != 2:
        return None
    if (edges := read_edges(layer, edge_index, size, senders, receivers)) is None:
        return None
    is_matrix, fill = edges.values is not None, layer.fill_value
    if layer.add_self_loops and is_matrix and features is not None:
        return None  # the loops would have no place among the features
    if layer.add_self_loops and receivers is None and isinstance(edge_index, EdgeIndex):
        return None  # the loops may change its size, which is then the result's
    features = None if layer.lin_edge is None else edges.features if features is None else features
    if features is not None:
        features = features.unsqueeze(1) if features.ndim == 1 else features
        if not _has_a_row_each(edges, features) or (isinstance(fill, str) and fill not in _FILLS):
            return None
    if not layer.add_self_loops:
        return graph_of(edge_index, edges), features, edge_index if shows_attention else None

    if is_matrix or size is not None:
        loops = torch.sym_min(edges.num_sources, edges.num_targets)
    else:
        loops = torch.sym_min(
            senders.shape[0], (senders if receivers is None else receivers).shape[0]
        )
    graph = graph_of(edge_index, edges, loops)
    if features is not None:
        features = graph.with_loops(features, _loop_features(edges, features, loops, fill))
    if not shows_attention:
        return graph, features, None
    unlooped, _ = utils.remove_self_loops(edge_index)
    return graph, features, utils.add_self_loops(unlooped, fill_value=fill, num_nodes=loops)[0]


def _loop_features(edges: EdgeList, features: Tensor, loops: int, fill: Any) -> Tensor:
    pairs = edges.pairs
    if not isinstance(fill, str):
        return compute_loop_attr(pairs, features, loops, False, fill)
    # PyG reduces by the second row of an edge_index in either flow.
    row = int(edges.values is None)
    count = edges.num_sources if row == edges.source_row else edges.num_targets
    ids = pairs[row].masked_fill(pairs[0] == pairs[1], -1)
    return reduce_by_index(features, ids, count, _FILLS[fill])[:loops]


def _project(
    layer: Any, of_senders: Any, of_receivers: Any, senders: Tensor, receivers: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    sources = _by_head(layer, of_senders(senders))
    if receivers is senders and of_receivers is of_senders:
        return sources, sources
    return sources, None if receivers is None else _by_head(layer, of_receivers(receivers))


def _attend(
    layer: Any,
    graph: Graph,
    scores: Tensor,
    sources: Tensor,
    receivers: Tensor | None,
    shown: Tensor | None,
) -> Any:
    """The rest of either GAT."""
    shares = graph.softmax(scores)
    shares = functional.dropout(shares, layer.dropout, layer.training)
    reduction = _fusing.reduction_of(layer.aggr_module)
    out = graph.reduce(sources, shares, reduction)
    out = out.flatten(1) if layer.concat else out.mean(1)
    if layer.res is not None and receivers is not None:
        out = out + layer.res(receivers)
    if layer.bias is not None:
        out = out + layer.bias
    if shown is None:
        return out
    shares = graph.without_old_loops(shares)
    return out, (
        shown if shown.layout == torch.strided else set_sparse_value(shown, shares),
        shares,
    )


def _has_a_row_each(edges: EdgeList, features: Tensor | None) -> bool:
    return features is not None and features.ndim == 2 and features.shape[0] == edges.pairs.shape[1]


def _is_matrix(module: Any) -> bool:
    """Whether its weight is all that it does. A lazy one has a hook until its first call."""
    return type(module) is Linear and module.bias is None and not has_hooks(module)


def _matrix_by_head(layer: Any) -> Tensor:
    return layer.lin_edge.weight.view(layer.heads, layer.out_channels, -1)


def _block_diagonal(blocks: Tensor) -> Tensor:
    """One product with this is quicker than a batch of narrow ones."""
    heads, rows, columns = blocks.shape
    diagonal = torch.eye(heads, dtype=blocks.dtype, device=blocks.device).view(heads, 1, heads, 1)
    return (blocks.unsqueeze(2) * diagonal).view(heads * rows, heads * columns)


def _by_head(layer: Any, rows: Tensor) -> Tensor:
    return rows.view(rows.shape[0], layer.heads, rows.shape[1] // layer.heads)

"""Reads a layer's edges, and groups them once for all the layers and steps that share them."""

import contextlib
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_edge_index

from torch_tfops._core.arguments import as_size
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.pyg._aggregations import without_negatives
from torch_tfops.segment._internal import (
    FROM_IDS,
    LINEAR,
    SOFTMAX,
    Edges,
    Gate,
    Gather,
    Group,
    graph_ops,
)

_NO_GATE = Gate()
_FORMS_OF_A_GRAPH = 4  # with and without loops, in either direction
# By the id of the tensor that the user holds: a reference to it, and for each form the edges as
# they were and their `Graph`. Torch's weak dictionary of tensors is too slow for a small layer.
_GRAPHS: dict[int, tuple[Any, dict[Any, tuple[Tensor, "Graph"]]]] = {}


class EdgeList(NamedTuple):
    """A layer's `edge_index`, in any form that the fused layers take."""

    pairs: Tensor  # 2 by edges
    source_row: int
    num_sources: int
    num_targets: int
    values: Tensor | None = None  # of a sparse matrix

    @property
    def features(self) -> Tensor | None:
        """What PyG takes from a sparse matrix in place of `edge_attr`."""
        return None if self.values is None or self.values.ndim == 1 else self.values


def read_edges(
    layer: Any, edge_index: Any, size: Any, senders: Tensor, receivers: Tensor | None
) -> EdgeList | None:
    """None for any other form, and for sizes that disagree, which PyG then reports."""
    if not isinstance(edge_index, Tensor):
        return None
    source, pairs, values = int(layer.flow != "source_to_target"), edge_index, None
    if isinstance(edge_index, EdgeIndex):
        pairs, size = edge_index.as_tensor(), edge_index.sparse_size()
    elif edge_index.layout != torch.strided:
        if source == 1 or not _is_adjacency_matrix(edge_index):
            return None
        (pairs, values), source, size = _entries(edge_index), 1, edge_index.shape
    if pairs.dtype not in (torch.int32, torch.int64) or pairs.ndim != 2 or pairs.shape[0] != 2:
        return None
    counts: list[Any] = [None, None]
    if size is not None:
        given = size[source], size[1 - source]
        counts = [None if x is None else as_size(type(layer).__name__, "size", x) for x in given]
    for side, rows in enumerate((senders, receivers)):
        if rows is not None:
            if counts[side] is not None and counts[side] != rows.shape[layer.node_dim]:
                return None
            counts[side] = rows.shape[layer.node_dim]
    return EdgeList(pairs, source, counts[0], counts[0] if counts[1] is None else counts[1], values)


def _entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """PyG's helper sets a flag on a COO matrix, which autograd takes for a change in place."""
    return (matrix.indices(), matrix.values()) if matrix.is_sparse else to_edge_index(matrix)


def _is_adjacency_matrix(matrix: Tensor) -> bool:
    if matrix.layout == torch.sparse_coo:
        return matrix.sparse_dim() == 2 and matrix.is_coalesced()
    return matrix.layout == torch.sparse_csr and matrix.crow_indices().ndim == 1


class Graph:
    """Edges that are grouped by target, and also by source once a gradient needs that.

    With `loops`, any self loops give way to one for each node below that number, and the edges are
    in PyG's order. Unless `is_compact`, no size depends on a value: the old loops stay, dropped.
    """

    def __init__(self, edges: EdgeList, loops: int | None, is_compact: bool) -> None:
        pairs = edges.pairs
        self._picks = self._is_kept = None
        if loops is not None:
            is_loop = pairs[0] == pairs[1]
            is_kept = torch.cat([~is_loop, is_loop.new_ones(loops)])
            added = torch.arange(loops, dtype=pairs.dtype, device=pairs.device).expand(2, -1)
            pairs = torch.cat([pairs, added], 1)
            if edges.values is not None:  # a matrix lists its edges row by row
                picks = is_kept.nonzero()[:, 0]
                self._picks = picks[(pairs[0] * edges.num_sources + pairs[1])[picks].argsort()]
            elif not is_compact:
                self._is_kept = is_kept
            elif is_loop.any():
                self._picks = is_kept.nonzero()[:, 0]
            if self._picks is not None:
                pairs = torch.stack([row.index_select(0, self._picks) for row in pairs])
        sources, targets = pairs[edges.source_row], pairs[1 - edges.source_row]
        targets = without_negatives("edge_index", "a target", targets, edges.num_targets)
        if self._is_kept is not None:
            sources, targets = (row.masked_fill(~self._is_kept, -1) for row in (sources, targets))
        self._sources, self._targets = sources, targets
        self._num_sources, self._is_compact = edges.num_sources, is_compact
        self._by_target = self._grouped(self._targets, edges.num_targets)
        self._by_source: tuple[Any, ...] | None = None

    def with_loops(self, rows: Tensor, loop_rows: Tensor) -> Tensor:
        """A row for each edge, from those of the given edges and of the added loops."""
        rows = torch.cat([rows, loop_rows])
        return rows if self._picks is None else rows.index_select(0, self._picks)

    def without_old_loops(self, rows: Tensor) -> Tensor:
        return rows if self._is_kept is None else rows[self._is_kept]

    def reduce(self, table: Tensor, weights: Tensor | None, reduction: str) -> Tensor:
        """Each target's reduction of its sources' rows."""
        graph = self.from_nodes(table)
        if self._is_compact and weights is None and reduction in LINEAR and is_ordinary(table):
            # The kernel checks this call by itself, and the op's checks are much of a small one.
            sources, targets, ends, order, source_ends, source_order = graph
            edges, back = Edges(sources, targets, order, ends), (source_order, source_ends)
            gather = Gather("graph_reduce", edges, ends.shape[0], _NO_GATE, *back)
            return gather.reduce(table, None, reduction)
        return graph_ops.REDUCE(table, weights, reduction, *graph)

    def softmax(self, scores: Tensor) -> Tensor:
        return SOFTMAX["segment_softmax"](scores, self._targets, None, *self._by_target)

    def from_nodes(self, table: Tensor) -> tuple[Any, ...]:
        """The last arguments of a graph op that reads `table` by source.

        They do not depend on earlier calls, since a checkpoint's two runs must save alike.
        """
        if not (table.requires_grad and torch.is_grad_enabled()):
            return self._sources, self._targets, *self._by_target, None, None
        if self._by_source is None:
            self._by_source = self._grouped(self._sources, self._num_sources)
        return self._sources, self._targets, *self._by_target, *self._by_source

    def from_edges(self) -> tuple[Any, ...]:
        """Those of an op whose data has a row for each edge."""
        return None, self._targets, *self._by_target, None, None

    def _grouped(self, nodes: Tensor, count: int) -> tuple[Any, ...]:
        """`ends` and `order`. The public op, which a tracer must see, also copies the nodes."""
        if self._is_compact:
            return Group.op(nodes, count, "edge_index")[::-1]
        return FROM_IDS(nodes, count)[1:]


def graph_of(owner: Tensor, edges: EdgeList, loops: int | None = None) -> Graph:
    """Keeps the graph for as long as `owner` lives.

    Each use compares the edges with a copy. A version counter would miss a change through NumPy or
    `.data`, and any change in inference mode.
    """
    pairs = edges.pairs
    if not is_ordinary(pairs) or pairs.is_meta or _is_being_captured(pairs):
        return Graph(edges, loops, is_compact=False)
    form = pairs.shape, pairs.device, *edges[1:4], edges.values is None, loops
    key = id(owner)
    if key not in _GRAPHS:
        _GRAPHS[key] = weakref.ref(owner, functools.partial(_GRAPHS.pop, key)), {}
    forms = _GRAPHS[key][1]
    if (known := forms.get(form)) is not None and torch.equal(known[0], pairs):
        return known[1]
    is_inferring = torch.is_inference_mode_enabled()  # whose tensors no backward pass could save
    with torch.inference_mode(False) if is_inferring else contextlib.nullcontext():
        seen = pairs.clone(memory_format=torch.contiguous_format)
        graph = Graph(EdgeList(seen, *edges[1:]), loops, is_compact=True)
    if len(forms) >= _FORMS_OF_A_GRAPH and known is None:
        forms.clear()
    forms[form] = seen, graph
    return graph


def _is_being_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()

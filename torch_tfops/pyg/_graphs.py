"""Reads a layer's edges, and groups them once for all the layers and steps that share them."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_edge_index

from torch_tfops import segment
from torch_tfops._torch.autograd import is_ordinary

_FORMS_OF_A_GRAPH = 4  # with and without loops, in either direction
# By the tensor that the user holds, and then by form: the edges as they were, and their `Graph`.
_GRAPHS = WeakIdKeyDictionary()
_LOCK = threading.Lock()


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
        (pairs, values), source, size = to_edge_index(edge_index), 1, edge_index.shape
    if pairs.dtype not in (torch.int32, torch.int64) or pairs.ndim != 2 or pairs.shape[0] != 2:
        return None
    counts: list[Any] = [None, None] if size is None else [size[source], size[1 - source]]
    for side, rows in enumerate((senders, receivers)):
        if rows is not None:
            if counts[side] is not None and counts[side] != rows.shape[layer.node_dim]:
                return None
            counts[side] = rows.shape[layer.node_dim]
    return EdgeList(pairs, source, counts[0], counts[0] if counts[1] is None else counts[1], values)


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
                self._is_kept, pairs = is_kept, pairs.masked_fill(~is_kept, -1)
            elif is_loop.any():
                self._picks = is_kept.nonzero()[:, 0]
            if self._picks is not None:
                pairs = torch.stack([row.index_select(0, self._picks) for row in pairs])
        self.targets = segment.Segments(pairs[1 - edges.source_row], edges.num_targets)
        self._sources = pairs[edges.source_row].masked_fill(self.targets.segment_ids < 0, -1)
        self._num_sources = edges.num_sources
        self._back: tuple[Any, Any] = None, None

    def with_loops(self, rows: Tensor, loop_rows: Tensor) -> Tensor:
        """A row for each edge, from those of the given edges and of the added loops."""
        rows = torch.cat([rows, loop_rows])
        return rows if self._picks is None else rows.index_select(0, self._picks)

    def without_old_loops(self, rows: Tensor) -> Tensor:
        return rows if self._is_kept is None else rows[self._is_kept]

    def from_nodes(self, table: Tensor) -> tuple[Any, ...]:
        """The last arguments of a graph op that reads `table` by source."""
        if self._back[0] is None and table.requires_grad and torch.is_grad_enabled():
            grouped = segment.Segments(self._sources, self._num_sources)
            self._back = grouped._ends, grouped._order
        return self._sources, *self.from_edges()[1:4], *self._back

    def from_edges(self) -> tuple[Any, ...]:
        """Those of an op whose data has a row for each edge."""
        return None, self.targets._ids, self.targets._ends, self.targets._order, None, None


def graph_of(owner: Tensor, edges: EdgeList, loops: int | None = None) -> Graph:
    """Keeps the graph for as long as `owner` lives.

    Each use compares the edges with a copy. A version counter would miss a change through NumPy or
    `.data`, and any change in inference mode.
    """
    pairs = edges.pairs
    if not is_ordinary(pairs) or pairs.is_meta or _is_being_captured(pairs):
        return Graph(edges, loops, is_compact=False)
    form = pairs.shape, pairs.device, *edges[1:4], edges.values is None, loops
    with _LOCK:
        forms = _GRAPHS.setdefault(owner, {})
        seen, graph = forms.get(form, (None, None))
    if seen is not None and torch.equal(seen, pairs):
        return graph
    with torch.inference_mode(False):  # so that a later backward pass can save it
        seen, graph = pairs.clone(), Graph(edges, loops, is_compact=True)
    with _LOCK:
        forms[form] = seen, graph
        if len(forms) > _FORMS_OF_A_GRAPH:
            del forms[next(iter(forms))]
    return graph


def _is_being_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()

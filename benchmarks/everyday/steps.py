"""Whole training steps of small models, in which our calls are a few among many."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import torch_tfops as tfops
from benchmarks.harness import OURS, Case, Contender
from benchmarks.segment.torch_peers import torch_scatter

NODES, EDGES, WIDTH, LAYERS, BASIS = 600, 1_000, 64, 3, 16

Sum = Callable[[Tensor, Tensor, int], Tensor]  # of rows, by their ids, into so many segments
# Takes the edges and the number of nodes. Its result sums the sources' rows, times any weights.
Graph = Callable[[Tensor, Tensor, int], Callable[..., Tensor]]

PEERS: dict[str, Sum] = {
    "index_add_": lambda x, ids, n: x.new_zeros(n, x.shape[1]).index_add_(0, ids, x),
    "scatter_add_": lambda x, ids, n: x.new_zeros(n, x.shape[1]).scatter_add_(
        0, ids.unsqueeze(1).expand_as(x), x
    ),
}
if torch_scatter:
    PEERS["torch_scatter"] = lambda x, ids, n: torch_scatter.scatter_sum(x, ids, 0, None, n)


def plain(add: Sum, sources: Tensor, targets: Tensor, count: int) -> Callable[..., Tensor]:
    def propagate(x: Tensor, weights: Tensor | None = None) -> Tensor:
        rows = x.index_select(0, sources)
        return add(rows if weights is None else rows * weights, targets, count)

    return propagate


def fused(sources: Tensor, targets: Tensor, count: int) -> Callable[..., Tensor]:
    segments = tfops.Segments(targets, count)  # in each step, as each batch is another graph
    return lambda x, weights=None: tfops.segment_reduce(
        x, segments, "sum", indices=sources, weights=weights
    )


def _mlp(activation: Callable[[], nn.Module]) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), activation(), nn.Linear(WIDTH, WIDTH))


def _with_backward(loss_of: Callable[[], Tensor], parameters: list[Tensor]) -> Contender:
    def step() -> list[Tensor]:
        loss = loss_of()
        return [loss, *torch.autograd.grad(loss, parameters)]

    return step


def _gin_inputs() -> tuple[Tensor, Tensor, Tensor, nn.ModuleList]:
    torch.manual_seed(0)
    x, edges = torch.randn(NODES, WIDTH), torch.randint(NODES, (2, EDGES))
    mlps = nn.ModuleList(_mlp(nn.ReLU) for _ in range(LAYERS))
    return x, edges, torch.randint(WIDTH, (NODES,)), mlps


def gin(graph: Graph) -> Contender:
    features, (sources, targets), labels, mlps = _gin_inputs()

    def loss() -> Tensor:
        x, propagate = features, graph(sources, targets, NODES)
        for mlp in mlps:
            x = mlp(x + propagate(x)).relu()
        return functional.cross_entropy(x, labels)

    return _with_backward(loss, [*mlps.parameters()])


def gin_in_pyg(way: str) -> Contender:
    from torch_geometric.nn import GINConv

    from torch_tfops import pyg

    features, edges, labels, mlps = _gin_inputs()
    layer = pyg.GINConv if way == "fused" else GINConv
    layers = [
        layer(mlp, aggr=pyg.SumAggregation() if way == "aggr= alone" else "sum") for mlp in mlps
    ]

    def loss() -> Tensor:
        x = features
        for layer in layers:
            x = layer(x, edges).relu()
        return functional.cross_entropy(x, labels)

    return _with_backward(loss, [*mlps.parameters()])


def force_field(atoms: int, graph: Graph) -> Contender:
    """As SchNet. The forces are the energy's gradient, so training on them is a double backward."""
    torch.manual_seed(0)
    positions = (torch.rand(atoms, 3) * atoms ** (1 / 3)).requires_grad_()
    nearest = torch.cdist(positions, positions).topk(min(atoms, 21), largest=False).indices[:, 1:]
    sources, targets = nearest.flatten(), torch.arange(atoms).repeat_interleave(nearest.shape[1])
    features, centers = torch.randn(atoms, WIDTH), torch.linspace(0, 3, BASIS)
    filters = nn.ModuleList(nn.Linear(BASIS, WIDTH) for _ in range(LAYERS))
    updates = nn.ModuleList(_mlp(nn.SiLU) for _ in range(LAYERS))
    readout = nn.Linear(WIDTH, 1)

    def loss() -> Tensor:
        propagate = graph(sources, targets, atoms)
        offsets = positions.index_select(0, sources) - positions.index_select(0, targets)
        basis = (offsets.norm(dim=1, keepdim=True) - centers).square().neg().exp()
        x = features
        for to_weights, update in zip(filters, updates, strict=True):
            x = x + update(propagate(x, to_weights(basis)))
        energy = readout(x).sum()
        (forces,) = torch.autograd.grad(-energy, positions, create_graph=True)
        return (energy / atoms).square() + forces.square().mean()

    return _with_backward(loss, [*nn.ModuleList([filters, updates, readout]).parameters()])


def cases(wanted: str) -> Iterator[Case]:
    models = {
        "GIN": gin,
        "energy and forces, 16 atoms": partial(force_field, 16),
        "energy and forces, 500 atoms": partial(force_field, 500),
    }
    for model, make in models.items():
        for way, ours in ("plain", partial(plain, tfops.unsorted_segment_sum)), ("fused", fused):
            if wanted in (name := f"{model}, {way}"):
                graphs = {OURS: ours} | {peer: partial(plain, add) for peer, add in PEERS.items()}
                yield Case(name, 0, {key: make(graph) for key, graph in graphs.items()})
    for way in "aggr= alone", "fused":
        if wanted in (name := f"GIN in PyG, {way}"):
            yield Case(name, 0, {OURS: gin_in_pyg(way), "stock PyG": gin_in_pyg("stock")})

"""How to build and call each layer of `torch_geometric.nn.conv`, as PyG ships it."""

import torch
from torch import nn
from torch_geometric.nn import conv

NODES, EDGES, WIDTH, EDGE_WIDTH, TYPES = 11, 37, 12, 3, 2
METADATA = ["a", "b"], [("a", "to", "b"), ("b", "to", "a")]
GRAPH = "x edge_index"
WEIGHTED, FEATURED = f"{GRAPH} weights", f"{GRAPH} features"


def mlp(inputs, outputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh())


def sized(arguments=GRAPH, *more, **options):
    return lambda layer: (layer(WIDTH, WIDTH, *more, **options), arguments)


def built(arguments, make):
    return lambda layer: (make(layer), arguments)


# By the name of the class, and then of a variant. Each gives the layer and its arguments' names.
LAYERS = {
    "AGNNConv": built(GRAPH, lambda layer: layer()),
    "APPNP": built(WEIGHTED, lambda layer: layer(3, 0.1)),
    "ARMAConv": sized(WEIGHTED, 2, 2),
    "AntiSymmetricConv": built(GRAPH, lambda layer: layer(WIDTH, num_iters=2)),
    "CGConv": built(FEATURED, lambda layer: layer(WIDTH, EDGE_WIDTH)),
    "ChebConv": sized(WEIGHTED, 3),
    "ClusterGCNConv": sized(),
    "DNAConv": built("history edge_index", lambda layer: layer(WIDTH, 2, 2)),
    "DirGNNConv": built(GRAPH, lambda layer: layer(conv.SAGEConv(WIDTH, WIDTH))),
    "EGConv": sized(aggregators=["symnorm", "max", "std"], num_heads=2),
    "EdgeConv": built(GRAPH, lambda layer: layer(mlp(2 * WIDTH))),
    "FAConv": built("x other edge_index", lambda layer: layer(WIDTH)),
    # Inductor in torch 2.11 gives the one-hot table of its mean a wrong dtype.
    "FastRGCNConv": sized(f"{GRAPH} types", TYPES, aggr="add"),
    "FeaStConv": sized(heads=2),
    "FiLMConv": sized(f"{GRAPH} types", TYPES),
    "GATConv": sized(heads=2),
    "GATConv with edge features": sized(FEATURED, edge_dim=EDGE_WIDTH),
    "GATv2Conv": sized(heads=2),
    "GCN2Conv": built("x other edge_index", lambda layer: layer(WIDTH, 0.1)),
    "GCNConv": sized(WEIGHTED),
    "GCNConv on a batch": sized("batch_of_x edge_index"),
    "GENConv": sized(learn_t=True, norm="layer"),
    "GINConv": built(GRAPH, lambda layer: layer(mlp(WIDTH), train_eps=True)),
    "GINEConv": built(FEATURED, lambda layer: layer(mlp(WIDTH), edge_dim=EDGE_WIDTH)),
    "GMMConv": sized(FEATURED, EDGE_WIDTH, 2),
    "GPSConv": built(GRAPH, lambda layer: layer(WIDTH, conv.GINConv(mlp(WIDTH)), heads=2)),
    "GatedGraphConv": built(WEIGHTED, lambda layer: layer(WIDTH, 2)),
    "GeneralConv": sized(attention=True, heads=2),
    "GraphConv": sized(WEIGHTED),
    "GraphConv with max": sized(WEIGHTED, "max"),
    "HANConv": sized("xs edge_indices", METADATA, heads=2),
    "HEATConv": sized(f"{GRAPH} node_types types features", TYPES, TYPES, 4, EDGE_WIDTH, 4),
    "HGTConv": sized("xs edge_indices", METADATA, heads=2),
    "HeteroConv": built(
        "xs edge_indices",
        lambda layer: layer({kind: conv.SAGEConv(WIDTH, WIDTH) for kind in METADATA[1]}),
    ),
    "HypergraphConv": sized(),
    "LEConv": sized(WEIGHTED),
    "LGConv": built(WEIGHTED, lambda layer: layer()),
    "MFConv": sized(max_degree=3),
    "MeshCNNConv": sized("x mesh"),
    "MixHopConv": sized(WEIGHTED),
    "NNConv": built(FEATURED, lambda layer: layer(WIDTH, 4, mlp(EDGE_WIDTH, 4 * WIDTH))),
    "PDNConv": sized(FEATURED, EDGE_WIDTH, 4),
    "PNAConv": sized(GRAPH, ["mean", "min", "max", "std"], ["amplification"], torch.ones(4)),
    # A loop has no direction, and plain Inductor too gives it another angle than eager code does.
    "PPFConv": built(
        "x points normals without_loops", lambda layer: layer(mlp(WIDTH + 4), add_self_loops=False)
    ),
    "PointGNNConv": built(
        "x points edge_index", lambda layer: layer(mlp(WIDTH, 3), mlp(WIDTH + 3), mlp(WIDTH))
    ),
    "PointNetConv": built("x points edge_index", lambda layer: layer(mlp(WIDTH + 3))),
    "PointTransformerConv": sized("x points edge_index"),
    "RGATConv": sized(f"{GRAPH} types", TYPES),
    "RGCNConv": sized(f"{GRAPH} types", TYPES),
    "ResGatedGraphConv": sized(),
    "SAGEConv": sized(),
    "SAGEConv with max": sized(GRAPH, "max"),
    "SGConv": sized(WEIGHTED, 2),
    "SSGConv": sized(WEIGHTED, 0.1, 2),
    "SignedConv": sized(f"{GRAPH} reversed_index", True),
    "SimpleConv": built(WEIGHTED, lambda layer: layer("min", "sum")),
    "SuperGATConv": built(GRAPH, lambda layer: layer(WIDTH, WIDTH, 2).eval()),
    "TAGConv": sized(WEIGHTED),
    "TransformerConv": sized(heads=2),
    "WLConvContinuous": built(WEIGHTED, lambda layer: layer()),
}
LEFT_OUT = {
    "MessagePassing": "the base class",
    "WLConv": "hashes integers in Python, and has no gradient",
    **dict.fromkeys(["CuGraphGATConv", "CuGraphRGCNConv", "CuGraphSAGEConv"], "needs cugraph"),
    **dict.fromkeys(["DynamicEdgeConv", "GravNetConv", "XConv"], "needs a neighbour search"),
    "FusedGATConv": "needs dgNN",
    "PANConv": "needs torch_sparse",
    "SplineConv": "needs the spline kernels",
}


def build(name):
    """The layer in float64, and a function that draws its arguments."""
    layer, arguments = LAYERS[name](getattr(conv, name.split()[0]))
    return layer.double(), lambda: [*map(_inputs().get, arguments.split())]


def _inputs():
    def floats(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    # The last node has no edges. No edge repeats, or rounding would decide the ties of a max.
    pairs = torch.randperm((NODES - 1) ** 2)[:EDGES]
    edge_index = torch.stack([pairs // (NODES - 1), pairs % (NODES - 1)])
    mesh = torch.randint(NODES, (4 * NODES,)), torch.arange(NODES).repeat_interleave(4)
    return {
        "x": floats(NODES, WIDTH),
        "other": floats(NODES, WIDTH),
        "xs": {kind: floats(NODES, WIDTH) for kind in METADATA[0]},
        "batch_of_x": floats(3, NODES, WIDTH),
        "history": floats(NODES, 3, WIDTH),
        "points": floats(NODES, 3),
        "normals": floats(NODES, 3).detach(),
        "edge_index": edge_index,
        "without_loops": edge_index[:, edge_index[0] != edge_index[1]],
        "reversed_index": edge_index.flip(0),
        "edge_indices": dict(zip(METADATA[1], [edge_index, edge_index.flip(0)], strict=True)),
        "mesh": torch.stack(mesh),
        "weights": (floats(EDGES).detach().abs() + 0.1).requires_grad_(),
        "features": floats(EDGES, EDGE_WIDTH),
        "types": torch.randint(TYPES, (EDGES,)),
        "node_types": torch.randint(TYPES, (NODES,)),
    }

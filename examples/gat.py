"""Trains a two-layer graph attention network (Veličković et al., 2018) to classify nodes.

Without --graph it splits Zachary's karate club, given one known member of each faction. If the
graph has a val_mask, the epoch with the lowest loss on it is tested.
"""

import torch
from graphs import Graph, run
from torch import Tensor, nn
from torch.nn import functional

import torch_tfops as tfops

DROPOUT = 0.6


def glorot(*shape: int, fans: int) -> nn.Parameter:
    return nn.Parameter((2 * torch.rand(shape) - 1) * (6 / fans) ** 0.5)


class Attention(nn.Module):
    """Each head of each node takes a weighted mean of that head in the node's neighbours."""

    def __init__(self, graph: Graph, heads: int, width: int) -> None:
        super().__init__()
        self.sources, targets = graph.edges_with_self_loops()
        self.targets = tfops.Segments(targets, len(graph.x))
        self.of_source = glorot(heads, width, fans=width + 1)
        self.of_target = glorot(heads, width, fans=width + 1)
        self.bias = nn.Parameter(torch.zeros(heads, width))

    def forward(self, x: Tensor) -> Tensor:
        """Takes and returns nodes by heads by width."""
        scores = (x * self.of_source).sum(-1).index_select(0, self.sources)
        scores = scores + (x * self.of_target).sum(-1).index_select(0, self.targets.segment_ids)
        weights = tfops.segment_softmax(functional.leaky_relu(scores, 0.2), self.targets)
        x, weights = (functional.dropout(part, DROPOUT, self.training) for part in (x, weights))
        return self.bias + tfops.segment_reduce(
            x, self.targets, "sum", indices=self.sources, weights=weights
        )


class GAT(nn.Module):
    def __init__(self, graph: Graph, heads: int = 8, width: int = 8) -> None:
        super().__init__()
        (nodes, features), classes = graph.x.shape, int(graph.y.max()) + 1
        # Most features are 0, so the first product is a lookup of those that a node has.
        owners, self.features = graph.x.nonzero(as_tuple=True)
        self.owners = tfops.Segments(owners, nodes)
        self.values = functional.normalize(graph.x, p=1)[owners, self.features, None].repeat(
            1, heads
        )
        self.table = glorot(features, heads, width, fans=features + width)
        self.first = Attention(graph, heads, width)
        self.output = glorot(heads * width, classes, fans=heads * width + classes)
        self.second = Attention(graph, 1, classes)

    def forward(self) -> Tensor:
        values = functional.dropout(self.values, DROPOUT, self.training)
        x = tfops.segment_reduce(
            self.table, self.owners, "sum", indices=self.features, weights=values
        )
        x = functional.dropout(functional.elu(self.first(x)).flatten(1), DROPOUT, self.training)
        return self.second((x @ self.output).unsqueeze(1)).squeeze(1)


def train_and_test(graph: Graph, epochs: int, compiled: bool) -> float:
    model = GAT(graph)
    forward = torch.compile(model, fullgraph=True) if compiled else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)

    def loss(scores: Tensor, mask: Tensor) -> Tensor:
        return functional.cross_entropy(scores[mask], graph.y[mask])

    results = []
    for epoch in range(epochs):
        model.train()
        optimizer.zero_grad()
        loss(forward(), graph.train_mask).backward()
        optimizer.step()
        with torch.inference_mode():
            scores = model.eval()()
            rank = -epoch if graph.val_mask is None else loss(scores, graph.val_mask).item()
            results.append((rank, graph.accuracy(scores, graph.test_mask)))
    return min(results, key=lambda result: result[0])[1]


if __name__ == "__main__":
    run(train_and_test, __doc__, epochs=500)

"""Trains a two-layer graph convolutional network (Kipf and Welling, 2017) to classify nodes.

Without --graph it splits Zachary's karate club, given one known member of each faction.
"""

import torch
from graphs import Graph, run
from torch import Tensor, nn
from torch.nn import functional

import torch_tfops as tfops


class GCN(nn.Module):
    def __init__(self, graph: Graph, hidden: int = 16) -> None:
        super().__init__()
        nodes, features = graph.x.shape
        self.first = nn.Linear(features, hidden, bias=False)
        self.second = nn.Linear(hidden, int(graph.y.max()) + 1, bias=False)
        for layer in self.first, self.second:
            nn.init.xavier_uniform_(layer.weight)

        # Each edge has a weight of 1 / sqrt(degree * degree).
        self.sources, targets = graph.edges_with_self_loops()
        self.targets = tfops.Segments(targets, nodes)
        degrees = tfops.segment_reduce(torch.ones(len(targets)), self.targets, "sum")
        self.weights = (degrees[self.sources] * degrees[targets]).rsqrt()

    def propagate(self, x: Tensor) -> Tensor:
        return tfops.segment_reduce(
            x, self.targets, "sum", indices=self.sources, weights=self.weights
        )

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.propagate(self.first(x)).relu()
        return self.propagate(self.second(functional.dropout(hidden, 0.5, self.training)))


def train_and_test(graph: Graph, epochs: int, compiled: bool) -> float:
    """Returns the test accuracy, in percent, after the last epoch."""
    model = GCN(graph)
    forward = torch.compile(model, fullgraph=True) if compiled else model
    groups = [{"params": model.first.weight, "weight_decay": 5e-4}, {"params": model.second.weight}]
    optimizer = torch.optim.Adam(groups, lr=0.01)

    x = functional.normalize(graph.x, p=1)
    # Most features are 0, so drawing dropout for the others alone saves most of the time.
    present = x.nonzero(as_tuple=True)
    dropped = torch.zeros_like(x)
    for _ in range(epochs):
        dropped[present] = functional.dropout(x[present], 0.5)
        optimizer.zero_grad()
        scores = forward(dropped)
        functional.cross_entropy(scores[graph.train_mask], graph.y[graph.train_mask]).backward()
        optimizer.step()

    with torch.inference_mode():
        return graph.accuracy(model.eval()(x), graph.test_mask)


if __name__ == "__main__":
    run(train_and_test, __doc__, epochs=200)

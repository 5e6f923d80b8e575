"""Trains a two-layer graph convolutional network (Kipf and Welling, 2017) to classify nodes.

Without --graph it splits Zachary's karate club, given one known member of each faction.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import networkx
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import torch_tfops as tfops


class Graph(NamedTuple):
    x: Tensor  # nodes by features
    edge_index: Tensor  # sources, then targets; an undirected edge is listed both ways
    y: Tensor  # each node's class
    train_mask: Tensor
    test_mask: Tensor


def karate_club() -> Graph:
    club = networkx.karate_club_graph()
    edges = torch.tensor(list(club.to_directed().edges)).T
    factions = torch.tensor([club.nodes[node]["club"] == "Officer" for node in club]).long()
    leaders = torch.zeros(len(club), dtype=torch.bool)
    leaders[[0, -1]] = True
    return Graph(torch.eye(len(club)), edges, factions, leaders, ~leaders)


def load_graph(path: Path) -> Graph:
    with np.load(path) as arrays:
        if missing := [name for name in Graph._fields if name not in arrays]:
            raise ValueError(f"it has no array named {', '.join(missing)}")
        x, edges, y, train, test = (torch.from_numpy(arrays[name]) for name in Graph._fields)
    if edges.ndim != 2 or len(edges) != 2:
        raise ValueError(f"edge_index must have shape [2, edges], got {list(edges.shape)}")
    return Graph(x.float(), edges.long(), y.long(), train.bool(), test.bool())


class GCN(nn.Module):
    def __init__(self, graph: Graph, hidden: int = 16) -> None:
        super().__init__()
        nodes, features = graph.x.shape
        self.first = nn.Linear(features, hidden, bias=False)
        self.second = nn.Linear(hidden, int(graph.y.max()) + 1, bias=False)
        for layer in self.first, self.second:
            nn.init.xavier_uniform_(layer.weight)

        # Each node gets one self loop, and each edge a weight of 1 / sqrt(degree * degree).
        edges = graph.edge_index[:, graph.edge_index[0] != graph.edge_index[1]]
        self.sources, self.targets = torch.cat([edges, torch.arange(nodes).expand(2, -1)], dim=1)
        degrees = tfops.unsorted_segment_sum(torch.ones(len(self.targets)), self.targets, nodes)
        self.weights = (degrees[self.sources] * degrees[self.targets]).rsqrt().unsqueeze(1)

    def propagate(self, x: Tensor) -> Tensor:
        messages = x.index_select(0, self.sources) * self.weights
        return tfops.unsorted_segment_sum(messages, self.targets, len(x))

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
        correct = model.eval()(x).argmax(dim=1) == graph.y
    return 100 * correct[graph.test_mask].float().mean().item()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graph", type=Path, help=f"an .npz file of {', '.join(Graph._fields)}")
    parser.add_argument("--compile", action="store_true", help="train under torch.compile")
    parser.add_argument("--seeds", type=positive, default=5, help="models to train (default: 5)")
    parser.add_argument("--epochs", type=positive, default=200, help="default: 200")
    options = parser.parse_args()
    try:
        graph = load_graph(options.graph) if options.graph else karate_club()
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.graph}: {error}")

    accuracies = []
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        accuracies.append(train_and_test(graph, options.epochs, options.compile))
        print(f"seed {seed}: test accuracy {accuracies[-1]:.1f}%")
    print(f"mean test accuracy: {statistics.mean(accuracies):.1f}%")


if __name__ == "__main__":
    main()

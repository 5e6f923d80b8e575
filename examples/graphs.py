"""The data and the command line that the graph examples share."""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import networkx
import numpy as np
import torch
from torch import Tensor

REQUIRED = ("x", "edge_index", "y", "train_mask", "test_mask")


class Graph(NamedTuple):
    x: Tensor  # nodes by features
    edge_index: Tensor  # sources, then targets; an undirected edge is listed both ways
    y: Tensor  # each node's class
    train_mask: Tensor
    test_mask: Tensor
    val_mask: Tensor | None = None

    def edges_with_self_loops(self) -> Tensor:
        edges = self.edge_index[:, self.edge_index[0] != self.edge_index[1]]
        return torch.cat([edges, torch.arange(len(self.x)).expand(2, -1)], dim=1)

    def accuracy(self, scores: Tensor, mask: Tensor) -> float:
        """In percent."""
        return 100 * (scores.argmax(dim=1) == self.y)[mask].float().mean().item()


def karate_club() -> Graph:
    club = networkx.karate_club_graph()
    edges = torch.tensor(list(club.to_directed().edges)).T
    factions = torch.tensor([club.nodes[node]["club"] == "Officer" for node in club]).long()
    leaders = torch.zeros(len(club), dtype=torch.bool)
    leaders[[0, -1]] = True
    return Graph(torch.eye(len(club)), edges, factions, leaders, ~leaders)


def load_graph(path: Path) -> Graph:
    with np.load(path) as arrays:
        if missing := [name for name in REQUIRED if name not in arrays]:
            raise ValueError(f"it has no array named {', '.join(missing)}")
        x, edges, y, train, test = (torch.from_numpy(arrays[name]) for name in REQUIRED)
        validation = torch.from_numpy(arrays["val_mask"]).bool() if "val_mask" in arrays else None
    if edges.ndim != 2 or len(edges) != 2:
        raise ValueError(f"edge_index must have shape [2, edges], got {list(edges.shape)}")
    return Graph(x.float(), edges.long(), y.long(), train.bool(), test.bool(), validation)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run(train_and_test: Callable[[Graph, int, bool], float], description: str, epochs: int) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--graph", type=Path, help=f"an .npz file of {', '.join(REQUIRED)}")
    parser.add_argument("--compile", action="store_true", help="train under torch.compile")
    parser.add_argument("--seeds", type=positive, default=5, help="models to train (default: 5)")
    parser.add_argument("--epochs", type=positive, default=epochs, help=f"default: {epochs}")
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

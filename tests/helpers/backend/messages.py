"""Samples of a small graph, and its reductions in plain torch."""

import pytest
import torch

NODES, EDGES, SEGMENTS, WIDTH = 7, 23, 5, 12


def each(names, quick):
    """The others are exhaustive."""
    marks = {name: [] if name in quick else pytest.mark.exhaustive for name in names}
    return pytest.mark.parametrize("name", [pytest.param(x, marks=marks[x]) for x in names])


def sample(edges=EDGES, width=WIDTH):
    """Small integers, which tie. The last segment is empty."""
    x, w = torch.randint(-2, 3, (NODES, width)), torch.randint(-1, 3, (edges, 1))
    sources, targets = torch.randint(NODES, (edges,)), torch.randint(SEGMENTS - 1, (edges,))
    return [x.double(), w.double(), sources, targets]


def with_specials(args, seed):
    """Puts a NaN or an infinity into the table or the weights, for most seeds."""
    if seed < 6:
        values = args[seed % 2].view(-1)
        values[torch.randint(len(values), (2,))] = (torch.nan, torch.inf, -torch.inf)[seed // 2]
    return args


def expanded(index, rows, dim=0):
    return index.view([-1 if each == dim else 1 for each in range(rows.ndim)]).expand_as(rows)


def _zeros(rows, dim):
    return rows.new_zeros(*rows.shape[:dim], SEGMENTS, *rows.shape[dim + 1 :])


def summed(rows, index, dim=0):
    return _zeros(rows, dim).scatter_add_(dim, expanded(index, rows, dim), rows)


def reduced(rows, index, how, dim=0):
    index = expanded(index, rows, dim)
    return _zeros(rows, dim).scatter_reduce_(dim, index, rows, how, include_self=False)


def builds_rows(compiled):
    """Whether a scatter or an op of ours meets a row for each edge, or backward is handed one.

    Inductor computes any other such rows inside the loop that sums them.
    """
    nodes = [node for graph in compiled.graphs for node in graph.nodes]
    names = "tfops.", "scatter_add", "scatter_reduce", "index_put", "index_add", "output"
    takers = [node for node in nodes if any(name in str(node.target) for name in names)]
    values = (x.meta.get("val") for node in takers for x in (node, *node.all_input_nodes))
    return any(
        x.is_floating_point() and str(x.numel()) == str(EDGES * WIDTH)
        for x in values
        if torch.is_tensor(x)
    )

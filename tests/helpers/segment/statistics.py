"""Inputs for `segment_reduce`, and its comparison with the loop."""

import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.segment.messages import graph, looped, with_gradients


def inputs(row, weight_row, device="cpu", nodes=5, edges=14, count=4, dtype=torch.float64):
    indices, ids = graph(nodes, edges, count, device)
    data = torch.randn(nodes, *row, dtype=dtype, device=device)
    weights = None if weight_row is None else torch.rand(edges, *weight_row).to(data) + 0.5
    return data, weights, indices, ids


def ours(reduction, indices, ids, count=4):
    segments = tfops.Segments(ids, count)
    return lambda x, w: tfops.segment_reduce(x, segments, reduction, indices=indices, weights=w)


def results(reduction, function, *arguments):
    is_smooth = not reduction.startswith("arg")
    return with_gradients(function, *arguments) if is_smooth else function(*arguments)


def assert_matches_the_loop(reduction, data, weights, indices, ids, count=4):
    assert_close(
        results(reduction, ours(reduction, indices, ids, count), data, weights),
        results(
            reduction, lambda x, w: looped(x, ids, count, reduction, indices, w), data, weights
        ),
    )

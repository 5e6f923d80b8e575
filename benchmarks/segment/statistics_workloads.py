"""Statistics of a node's neighbours, and the messages of equivariant networks."""

from functools import partial

import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks.harness import OURS
from benchmarks.segment.gather_workloads import Problem, random_ids

NODES, EDGES = 20_000, 400_000


def _total(rows: Tensor, ids: Tensor) -> Tensor:
    return rows.new_zeros(NODES, *rows.shape[1:]).index_add_(0, ids, rows)


def _graph() -> tuple[Tensor, Tensor, tfops.Segments]:
    """Every node has an edge, so that each statistic is finite."""
    targets = torch.cat([torch.arange(NODES), random_ids(EDGES - NODES, NODES)])
    return random_ids(EDGES, NODES), targets, tfops.Segments(targets, NODES)


def statistic(name: str, width: int) -> Problem:
    sources, targets, segments = _graph()
    sizes = targets.bincount().unsqueeze(1)

    def in_torch(x: Tensor) -> Tensor:
        rows = x.index_select(0, sources)
        if name == "var":
            centred = rows - (_total(rows, targets) / sizes).index_select(0, targets)
            return _total(centred.square(), targets) / sizes
        index = targets.unsqueeze(1).expand_as(rows)
        largest = torch.full_like(x, -torch.inf).scatter_reduce_(0, index, rows.detach(), "amax")
        return largest + _total((rows - largest.index_select(0, targets)).exp(), targets).log()

    ours = partial(tfops.segment_reduce, segments=segments, reduce=name, indices=sources)
    return Problem(
        (torch.randn(NODES, width),), (sources, targets), {OURS: ours, "torch": in_torch}
    )


def equivariant(row: tuple[int, int], weight_row: tuple[int, int]) -> Problem:
    sources, targets, segments = _graph()
    spellings = {
        OURS: lambda x, w: tfops.segment_reduce(x, segments, "sum", indices=sources, weights=w),
        "torch": lambda x, w: _total(x.index_select(0, sources) * w, targets),
    }
    inputs = torch.randn(NODES, *row), torch.randn(EDGES, *weight_row)
    return Problem(inputs, (sources, targets), spellings)


STATISTICS = {
    "logsumexp of neighbours, 400k x 64": partial(statistic, "logsumexp", 64),
    "variance of neighbours, 400k x 64": partial(statistic, "var", 64),
    "filters on vectors, 400k x 3 x 64": partial(equivariant, (3, 64), (1, 64)),
    "harmonics on scalars, 400k x 9 x 32": partial(equivariant, (1, 32), (9, 1)),
}

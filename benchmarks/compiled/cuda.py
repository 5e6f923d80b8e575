"""Times message passing in plain torch on a GPU: the backend "tfops", Inductor alone, and eager."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.harness import OURS, Case, Options, run_torch
from benchmarks.on_gpu import assert_near, making, tables
from benchmarks.segment.gather_workloads import random_ids
from torch_tfops._backend import compile_graph  # gpu-check installs no entry point to name it

HEADS, WIDTH = 8, 8


def weighted_sum(x: Tensor, weights: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add(0, targets, x[sources] * weights)


def attention(x: Tensor, weights: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    scores = (x[sources] * x[targets]).sum(2, keepdim=True) + weights
    return weighted_sum(x, scores.sigmoid(), sources, targets)


def cases(dtype: torch.dtype, is_other: bool, options: Options) -> Iterator[Case]:
    nodes = 600 if is_other else int(10_000 * options.scale)
    for function in weighted_sum, attention:
        if options.wanted not in (name := f"{function.__name__}, {10 * nodes} edges, backward"):
            continue
        with making(dtype, options):
            x, grad = torch.randn(2, nodes, HEADS, WIDTH)
            weights = torch.randn(10 * nodes, HEADS, 1)
            edges = [random_ids(10 * nodes, nodes) for _ in range(2)]
        ways = {
            OURS: torch.compile(function, backend=compile_graph, dynamic=False),
            "Inductor": torch.compile(function, dynamic=False),
            "eager": function,
        }
        steps = {
            key: run_torch(lambda *xs, way=way, edges=edges: way(*xs, *edges), (x, weights), grad)
            for key, way in ways.items()
        }
        yield Case(name, 0, steps)


def check_against_eager(case: Case) -> None:
    """A dispatch mode, which the check against the CPU needs, would keep Dynamo from compiling."""
    for key in OURS, "Inductor":
        assert_near(case.contenders[key](), case.contenders["eager"](), "eager torch's")


TABLES = tables("Compiled message passing", cases, dtypes=["float32"], check=check_against_eager)

"""Times `torch_tfops.scatter` beside torch-scatter, with the very same calls."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.segment import workloads
from torch_tfops import scatter

torch_scatter = harness.if_installed("torch_scatter")


class Call(NamedTuple):
    name: str
    shape: tuple[int, ...]
    size: int
    dim: int = 0
    index: str = "uniform"  # or skewed, sorted, expanded, or full: another in each line
    passes: tuple[bool, ...] = (False, True)  # whether with backward

    def title(self, backward: bool) -> str:
        shape = "x".join(map(str, self.shape))
        name = f"{self.name} {shape} into {self.size} on dim {self.dim}, {self.index}"
        return name + ", backward" * backward


def _of_workload(workload: workloads.Workload) -> Call:
    reduction, rows, width, segments, kind, _ = workload
    shape = (rows, width) if width > 1 else (rows,)
    return Call(f"scatter_{reduction.replace('prod', 'mul')}", shape, segments, 0, kind, (True,))


LARGE = [
    *map(_of_workload, workloads.CORE),
    Call("scatter_softmax", (1_000_000, 8), 100_000, passes=(True,)),
    Call("scatter_std", (200_000, 32), 5_000, passes=(True,)),
    *(
        Call(f"segment_{reduction}_{form}", shape, shape[0] // 10, 0, "sorted", (True,))
        for form in ("coo", "csr")
        for reduction, shape in [
            ("sum", (500_000, 64)),
            ("mean", (1_000_000, 12)),
            ("max", (500_000, 64)),
            ("sum", (4_000_000,)),
        ]
    ),
]
EVERYDAY = [
    Call(name, shape, size, 0, "uniform" if name.startswith("scatter") else "sorted")
    for shape, size in [((64, 8), 16), ((1_000, 64), 500), ((10_000, 16), 2_700)]
    for name in [
        *(f"scatter_{kind}" for kind in ("sum", "mean", "max", "mul", "softmax")),
        *("segment_sum_coo", "segment_sum_csr", "segment_max_csr", "gather_csr"),
    ]
]
OTHER_LAYOUTS = [
    Call(f"scatter_{reduction}", *layout)
    for layout in [
        ((16, 20_000, 16), 2_000, 1),
        ((64, 50_000), 5_000, -1),
        ((8, 100), 20, -1),
        ((100_000, 32), 10_000, 0, "expanded"),
        ((100_000, 32), 10_000, 0, "full"),
        ((64, 50_000), 5_000, -1, "full"),
        ((16, 5_000, 32), 500, 1, "full"),
        ((8, 100), 20, -1, "full"),
    ]
    for reduction in ("sum", "mean", "max")
]


def arguments(call: Call) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The size is left for the function to find, as most callers do."""
    name, shape, size, dim, kind, _ = call
    _, index = workloads.make_inputs(workloads.Workload("", shape[dim], 1, size, kind))
    src = torch.randn(shape)
    if kind == "full":
        index = torch.randint(size, shape)
    elif kind == "expanded":
        index = scatter.utils.broadcast(index, src, dim)
    if name.endswith("csr"):
        index = torch.searchsorted(index, torch.arange(size + 1))
    if name.startswith("gather"):
        src = src[:size].clone()
    return src, index, {"dim": dim} if name.startswith("scatter") else {}


def values(function: Any, index: Tensor, options: dict[str, Any], src: Tensor) -> Tensor:
    found = function(src, index, **options)
    return found[0] if type(found) is tuple else found


def cases(calls: list[Call], wanted: str) -> Iterator[harness.Case]:
    for call in calls if torch_scatter else ():
        for backward in call.passes:
            if wanted not in (name := call.title(backward)):
                continue
            src, index, options = arguments(call)
            ours, theirs = (
                functools.partial(values, getattr(library, call.name), index, options)
                for library in (scatter, torch_scatter)
            )
            grad = torch.randn_like(ours(src)) if backward else None
            contenders = {
                harness.OURS: harness.run_torch(ours, (src,), grad),
                "torch_scatter": harness.run_torch(theirs, (src,), grad),
            }
            yield harness.Case(name, 0, contenders)


TABLES = [
    harness.table_of(f"torch_scatter's {title}", functools.partial(cases, calls), target)
    for title, calls, target in [
        ("large calls, with backward", LARGE, "2"),
        ("everyday calls", EVERYDAY, "no case slower"),
        ("other dimensions and indices", OTHER_LAYOUTS, "no case slower"),
    ]
]

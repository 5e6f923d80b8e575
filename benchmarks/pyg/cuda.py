"""Times a training step of PyTorch Geometric models on a GPU, stock and fused."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.harness import OURS, Case, Contender, Options
from benchmarks.on_gpu import making, tables
from benchmarks.pyg import cpu


def joined(step: Contender) -> list[Tensor]:
    """A gradient that is 0 but for rounding can only be compared beside the others."""
    loss, *grads = step()
    return [loss, torch.cat([grad.flatten() for grad in grads])]


def cases(dtype: torch.dtype, is_other: bool, options: Options) -> Iterator[Case]:
    """The CPU's large graph is that of the default scale."""
    nodes = cpu.SMALL_NODES if is_other else int(cpu.NODES * options.scale / 10)
    with making(dtype, options):
        found = list(cpu.cases(options.wanted, nodes))
    for case in found:
        ways = {key: functools.partial(joined, case.contenders[key]) for key in (OURS, "stock")}
        yield Case(f"{case.name}, {nodes} nodes", 0, ways)


TABLES = tables("PyG step", cases, dtypes=["float32"])

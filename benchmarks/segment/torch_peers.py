"""Our op, and every way that we know to write it with torch's own."""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks.harness import OURS, Contender, run_torch


def torch_contenders(
    reduction: str, data: Tensor, ids: Tensor, count: int, grad: Tensor | None
) -> dict[str, Contender]:
    """With `grad`, each contender also runs backward from it."""
    spellings = _torch_spellings(reduction, ids, count)
    return {name: run_torch(spelling, (data,), grad) for name, spelling in spellings.items()}


def _torch_spellings(
    reduction: str, ids: Tensor, count: int
) -> dict[str, Callable[[Tensor], Tensor]]:
    ours = getattr(tfops, f"unsorted_segment_{reduction}")
    torch_name = "amax" if reduction == "max" else reduction
    include_self = reduction != "mean"

    def identity(x: Tensor) -> float:
        return {"prod": 1.0, "max": torch.finfo(x.dtype).min}.get(reduction, 0.0)

    def start(x: Tensor) -> Tensor:
        return x.new_full((count, *x.shape[1:]), identity(x))

    def index(x: Tensor) -> Tensor:
        return ids if x.ndim == 1 else ids[:, None].expand_as(x)

    def finish(total: Tensor) -> Tensor:
        if reduction == "sum":
            return total
        sizes = torch.bincount(ids, minlength=count).clamp_(min=1)
        return total / (sizes if total.ndim == 1 else sizes[:, None])

    spellings = {
        OURS: lambda x: ours(x, ids, count),
        "scatter_reduce_": lambda x: start(x).scatter_reduce_(
            0, index(x), x, torch_name, include_self=include_self
        ),
    }
    if reduction in ("sum", "mean"):
        spellings["index_add_"] = lambda x: finish(start(x).index_add_(0, ids, x))
        spellings["scatter_add_"] = lambda x: finish(start(x).scatter_add_(0, index(x), x))
    else:
        spellings["index_reduce_"] = lambda x: start(x).index_reduce_(0, ids, x, torch_name)
    if reduction in ("sum", "prod") and bool((ids.diff() >= 0).all()):
        lengths = torch.bincount(ids, minlength=count)  # not timed, which favours this peer
        spellings["segment_reduce"] = lambda x: torch.segment_reduce(
            x, reduction, lengths=lengths, unsafe=True, initial=identity(x)
        )
    if reduction != "max" and importlib.util.find_spec("torch_scatter"):  # its max picks one tie
        import torch_scatter

        name = "mul" if reduction == "prod" else reduction
        spellings["torch_scatter"] = lambda x: torch_scatter.scatter(x, ids, 0, None, count, name)
    return spellings

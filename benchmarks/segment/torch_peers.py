"""Our op, and every way that we know to write it with torch's own."""

from collections.abc import Callable

import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks.harness import OURS, Contender, if_installed, run_torch

torch_scatter = if_installed("torch_scatter")


def torch_contenders(
    reduction: str, data: Tensor, ids: Tensor, count: int, grad: Tensor | None
) -> dict[str, Contender]:
    """With `grad`, each contender also runs backward from it."""
    spellings = torch_spellings(reduction, data, ids, count)
    return {name: run_torch(spelling, (data,), grad) for name, spelling in spellings.items()}


def torch_spellings(
    reduction: str, data: Tensor, ids: Tensor, count: int
) -> dict[str, Callable[[Tensor], Tensor]]:
    """Functions of a vector or matrix like `data`. They are lean, for the small calls."""
    ours = getattr(tfops, f"unsorted_segment_{reduction}")
    torch_name = "amax" if reduction == "max" else reduction
    include_self = reduction != "mean"
    identity = {"prod": 1.0, "max": torch.finfo(data.dtype).min}.get(reduction, 0.0)
    shape, is_vector = (count, *data.shape[1:]), data.ndim == 1

    def index(x: Tensor) -> Tensor:
        return ids if is_vector else ids.unsqueeze(1).expand_as(x)

    def average(total: Tensor) -> Tensor:
        sizes = torch.bincount(ids, minlength=count).clamp_(min=1)
        return total / (sizes if is_vector else sizes.unsqueeze(1))

    spellings = {
        OURS: lambda x: ours(x, ids, count),
        "scatter_reduce_": lambda x: x.new_full(shape, identity).scatter_reduce_(
            0, index(x), x, torch_name, include_self=include_self
        ),
    }
    sums = {
        "index_add_": lambda x: x.new_zeros(shape).index_add_(0, ids, x),
        "scatter_add_": lambda x: x.new_zeros(shape).scatter_add_(0, index(x), x),
    }
    if reduction == "sum":
        spellings |= sums
    else:
        spellings["index_reduce_"] = lambda x: x.new_full(shape, identity).index_reduce_(
            0, ids, x, torch_name, include_self=include_self
        )
    if reduction == "mean":
        spellings |= {name: lambda x, add=add: average(add(x)) for name, add in sums.items()}
    is_sorted = bool((ids.diff() >= 0).all())
    if reduction in ("sum", "prod") and is_sorted:
        lengths = torch.bincount(ids, minlength=count)  # not timed, which favours this peer
        spellings["segment_reduce"] = lambda x: torch.segment_reduce(
            x, reduction, lengths=lengths, unsafe=True, initial=identity
        )
    if torch_scatter:
        scatter = getattr(
            torch_scatter, "scatter_mul" if reduction == "prod" else f"scatter_{reduction}"
        )
        spellings["torch_scatter"] = (
            (lambda x: scatter(x, ids, 0, x.new_full(shape, identity))[0])
            if reduction == "max"
            else lambda x: scatter(x, ids, 0, None, count)
        )
        if reduction in ("sum", "mean") and is_sorted:
            offsets = torch.searchsorted(ids, torch.arange(count + 1, device=ids.device))
            spellings["segment_coo"] = lambda x: torch_scatter.segment_coo(
                x, ids, None, count, reduction
            )
            spellings["segment_csr"] = lambda x: torch_scatter.segment_csr(
                x, offsets, None, reduction
            )
    return spellings

"""Times `torch_tfops.scatter` on a GPU, beside torch's ops, and torch-scatter if it is there."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.harness import OURS, Case, Options, run_torch
from benchmarks.on_gpu import making, tables
from benchmarks.scatter.cpu import OTHER_LAYOUTS, Call, arguments, torch_scatter, values
from torch_tfops import scatter

NAMES = "scatter_sum", "scatter_max", "scatter_softmax", "segment_sum_csr", "segment_max_csr"
SMALL = [((10_000, 16), 2_700)]
LARGE = [((200_000, 64), 20_000), ((1_000_000,), 1_000)]


def with_torch(call: Call, index: Tensor, src: Tensor) -> Tensor:
    reduction = call.name.split("_")[1]
    if call.name.endswith("csr"):
        return torch.segment_reduce(src, reduction, offsets=index, unsafe=True)
    shape, index = list(src.shape), scatter.utils.broadcast(index, src, call.dim)
    shape[call.dim] = call.size

    def reduce(x: Tensor, how: str) -> Tensor:
        if how == "sum":
            return x.new_zeros(shape).scatter_add_(call.dim, index, x)
        return x.new_zeros(shape).scatter_reduce_(call.dim, index, x, how, include_self=False)

    if reduction != "softmax":
        return reduce(src, reduction.replace("max", "amax"))
    terms = (src - reduce(src.detach(), "amax").gather(call.dim, index)).exp()
    return terms / reduce(terms, "sum").gather(call.dim, index)


def calls(is_other: bool, scale: float) -> list[Call]:
    if is_other:
        return OTHER_LAYOUTS
    large = [((int(rows * scale), *row), int(size * scale) + 1) for (rows, *row), size in LARGE]
    return [
        Call(name, shape, size, 0, "sorted" if name.endswith("csr") else "uniform")
        for shape, size in SMALL + large
        for name in NAMES
    ]


def cases(dtype: torch.dtype, is_other: bool, options: Options) -> Iterator[Case]:
    for call in calls(is_other, options.scale):
        for backward in call.passes:
            if options.wanted not in (name := call.title(backward)):
                continue
            with making(dtype, options):
                src, index, given = arguments(call)
                given |= {"dim_size": call.size} if given else {}  # or each call would wait
                ways = {
                    key: functools.partial(values, getattr(library, call.name), index, given)
                    for key, library in [(OURS, scatter), ("torch_scatter", torch_scatter)]
                    if library
                }
                ways["torch"] = functools.partial(with_torch, call, index)
                grad = torch.randn_like(ways[OURS](src)) if backward else None
            yield Case(name, 0, {key: run_torch(way, (src,), grad) for key, way in ways.items()})


TABLES = tables("torch_scatter's calls", cases)

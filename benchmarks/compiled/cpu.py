"""Times blocks of a model under Inductor, with backward, beside the same in plain torch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import torch_tfops as tfops
from benchmarks import harness
from benchmarks.harness import OURS, Case, Tensors
from benchmarks.segment.gather_workloads import random_ids

EPSILON = 0.001


class Block(NamedTuple):
    inputs: Tensors  # all differentiable
    spellings: dict[str, Callable[..., Tensor]]
    peers_are_channels_first: bool = False
    dynamic: bool = False


def messages(
    edges: int,
    nodes: int,
    row: tuple[int, ...] = (64,),
    weight: tuple[int, ...] | None = (1,),
    reduction: str = "sum",
    skewed: bool = False,
    dynamic: bool = False,
) -> Block:
    sources, targets = random_ids(edges, nodes), random_ids(edges, nodes, skewed)
    ours, column = getattr(tfops, f"unsorted_segment_{reduction}"), (-1, *[1] * len(row))

    def block(reduce: Callable[[Tensor, Tensor], Tensor], x: Tensor, *weights: Tensor) -> Tensor:
        return reduce(x[sources] * weights[0] if weights else x[sources], x).tanh()

    def finish(total: Tensor) -> Tensor:
        if reduction == "sum":
            return total
        sizes = total.new_zeros(nodes).index_add(0, targets, total.new_ones(edges))
        return total / sizes.clamp(min=1).view(column)

    reductions = {
        OURS: lambda rows, x: ours(rows, targets, x.shape[0]),
        "index_add": lambda rows, x: finish(torch.zeros_like(x).index_add(0, targets, rows)),
        "scatter_add": lambda rows, x: finish(
            torch.zeros_like(x).scatter_add(0, targets.view(column).expand_as(rows), rows)
        ),
    }
    weights = () if weight is None else (torch.rand(edges, *weight) * nodes / edges,)
    spellings = {way: partial(block, reduce) for way, reduce in reductions.items()}
    return Block((torch.randn(nodes, *row), *weights), spellings, dynamic=dynamic)


def residual(shape: tuple[int, ...], training: bool = True, layout: str = "NHWC") -> Block:
    scale, offset, mean, variance = (torch.rand(shape[layout.index("C")]) + 0.5 for _ in range(4))
    statistics = (None, None) if training else (mean, variance)

    def ours(x: Tensor, skip: Tensor, *vectors: Tensor) -> Tensor:
        y, _, _ = tfops.fused_batch_norm(x, *vectors, *statistics, EPSILON, layout, training)
        return (y + skip).relu()

    def plain(x: Tensor, skip: Tensor, *vectors: Tensor) -> Tensor:
        return (
            functional.batch_norm(x, *statistics, *vectors, training, eps=EPSILON) + skip
        ).relu()

    # Rounding must not decide which side of the relu a value is on, or gradients would differ.
    x, skip = torch.randn(shape), torch.randn(shape)
    skip += (ours(x, skip + 1e-3, scale, offset) != 0) * 1e-2
    return Block((x, skip, scale, offset), {OURS: ours, "torch": plain}, layout == "NHWC")


def stem(shape: tuple[int, ...], window: int = 3, layout: str = "NHWC") -> Block:
    """The stride is 2 and the sizes are even, so torch's `ceil_mode` is SAME padding."""

    def ours(x: Tensor, bias: Tensor) -> Tensor:
        x = x + (bias if layout == "NHWC" else bias[:, None, None])
        return tfops.max_pool2d(x.relu(), window, 2, "SAME", layout)

    def plain(x: Tensor, bias: Tensor) -> Tensor:
        return functional.max_pool2d((x + bias[:, None, None]).relu(), window, 2, ceil_mode=True)

    inputs = torch.randn(shape), torch.randn(shape[layout.index("C")])
    return Block(inputs, {OURS: ours, "torch": plain}, layout == "NHWC")


CORE = {
    **{
        f"messages, {edges} edges, {edges // 10}x64": partial(messages, edges, edges // 10)
        for edges in (500, 10_000, 500_000)
    },
    "batch norm, add, relu 8x7x7x128": partial(residual, (8, 7, 7, 128)),
    "batch norm, add, relu 32x56x56x64": partial(residual, (32, 56, 56, 64)),
    "bias, relu, max pool 16x112x112x64": partial(stem, (16, 112, 112, 64)),
}

OTHER_SHAPES = {
    "messages, 50000 skewed edges, 5000x8x12, a weight per head": partial(
        messages, 50_000, 5_000, (8, 12), (8, 1), skewed=True
    ),
    "messages, 20000 edges, 1000x75, a weight per element": partial(
        messages, 20_000, 1_000, (75,), (75,)
    ),
    "mean of messages, 100000 edges, 20000x20, no weights, dynamic": partial(
        messages, 100_000, 20_000, (20,), None, "mean", dynamic=True
    ),
    "batch norm, add, relu 16x96x28x28 NCHW": partial(residual, (16, 96, 28, 28), layout="NCHW"),
    "frozen batch norm, add, relu 32x14x14x256": partial(residual, (32, 14, 14, 256), False),
    "bias, relu, max pool 32x20x24x24 NCHW, window 2": partial(stem, (32, 20, 24, 24), 2, "NCHW"),
}


def cases(blocks: dict[str, Callable[[], Block]], wanted: str) -> Iterator[Case]:
    for name, make in blocks.items():
        if wanted not in name:
            continue
        torch.manual_seed(0)
        torch.compiler.reset()
        block, contenders = make(), {}
        grad = torch.randn_like(block.spellings[OURS](*block.inputs))
        for way, function in block.spellings.items():
            is_viewed = block.peers_are_channels_first and way != OURS
            *inputs, upstream = (
                x.movedim(-1, 1) if is_viewed and x.ndim > 2 else x for x in (*block.inputs, grad)
            )
            compiled = torch.compile(
                _with_own_code(function), fullgraph=True, dynamic=block.dynamic
            )
            contenders[way] = harness.run_torch(compiled, tuple(inputs), upstream)
        yield Case(name, 0, contenders, peers_are_channels_first=block.peers_are_channels_first)


def _with_own_code(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Dynamo files its graphs by code object, and a call would try the other contenders' first."""

    def call(*inputs: Tensor) -> Tensor:
        return function(*inputs)

    call.__code__ = call.__code__.replace()
    return call


_TARGET = "1.5, and no case under 0.95"
TABLES = [
    harness.table_of("Compiled blocks", partial(cases, CORE), _TARGET),
    harness.table_of("Compiled blocks: other shapes", partial(cases, OTHER_SHAPES), _TARGET),
]

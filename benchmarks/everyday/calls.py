"""Small calls, each beside torch's own spellings, which get their data as they like it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import torch_tfops as tfops
from benchmarks.elementwise.workloads import IN_TORCH, draw
from benchmarks.harness import OURS, Tensors
from benchmarks.segment import gather_workloads
from benchmarks.segment.gather_workloads import Problem, random_ids
from benchmarks.segment.jax_peers import reduce_in_jax
from benchmarks.segment.torch_peers import torch_spellings

EPSILON = 0.001


class Call(NamedTuple):
    inputs: Tensors  # all differentiable
    spellings: dict[str, Callable[..., Tensor]]
    peers_are_channels_first: bool = False
    in_jax: Callable[..., object] | None = None  # a function of `jax`, the inputs and `constants`
    constants: Tensors = ()


def unsorted(
    reduction: str, rows: int, width: int, count: int, skewed: bool = False, in_jax: bool = False
) -> Call:
    data, ids = torch.randn(rows, width).squeeze(1), random_ids(rows, count, skewed)
    call = Call((data,), torch_spellings(reduction, data, ids, count))
    if in_jax:
        return call._replace(
            in_jax=partial(reduce_in_jax, reduction, count, False), constants=(ids,)
        )
    return call


def bags(rows: int, width: int, length: int, count: int, sparse_gradient: bool = False) -> Call:
    indices, ids = random_ids(length, rows), random_ids(length, count).sort().values
    starts = torch.searchsorted(ids, torch.arange(count))
    spellings = {
        OURS: lambda x: tfops.sparse_segment_sum(
            x, indices, ids, count, sparse_gradient=sparse_gradient
        ),
        "embedding_bag": lambda x: torch.embedding_bag(
            x, indices, starts, False, 0, sparse_gradient
        )[0],
    }
    return Call((torch.randn(rows, width),), spellings)


def gathering(make: Callable[..., Problem], *args: object) -> Call:
    problem = make(*args)
    return Call(problem.inputs, problem.spellings)


def pool(
    kind: str, shape: tuple[int, ...], window: int, stride: int = 2, layout: str = "NHWC"
) -> Call:
    """Padding is SAME, for which torch's `ceil_mode` stands in."""
    sizes = shape[1:3] if layout == "NHWC" else shape[2:]
    before = [max((size - 1) // stride * stride + window - size, 0) // 2 for size in sizes]
    ours = getattr(tfops, f"{kind}_pool2d")
    spellings = {
        OURS: lambda x: ours(x, window, stride, "SAME", layout),
        "torch": (lambda x: torch.max_pool2d(x, window, stride, before, 1, True))
        if kind == "max"
        else lambda x: functional.avg_pool2d(x, window, stride, before, True, False),
    }
    return Call((torch.randn(shape),), spellings, layout == "NHWC")


def batch_norm(shape: tuple[int, ...], training: bool, layout: str = "NHWC") -> Call:
    """In training both sides also update their running statistics."""
    scale, offset, mean, variance = (torch.rand(shape[layout.index("C")]) + 0.5 for _ in range(4))
    running = mean.clone(), variance.clone()
    spellings = {
        OURS: lambda x, scale, offset: tfops.fused_batch_norm(
            x, scale, offset, mean, variance, EPSILON, layout, training, 0.1
        )[0],
        "torch": lambda x, scale, offset: torch.batch_norm(
            x, scale, offset, *running, training, 0.1, EPSILON, x.is_cuda
        ),
    }
    return Call((torch.randn(shape), scale, offset), spellings, layout == "NHWC")


def elementwise(name: str, *shape: int) -> Call:
    inputs = tuple(draw(*shape) for _ in range(2 if name in IN_TORCH else 1))
    return Call(
        inputs, {OURS: getattr(tfops, name), "torch": IN_TORCH.get(name) or getattr(torch, name)}
    )


def _x(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


CORE: dict[str, Callable[[], Call]] = {
    **{
        f"{reduction} {rows}x{width} into {count}": partial(
            unsorted, reduction, rows, width, count, in_jax=rows == 10_000
        )
        for reduction in ("sum", "mean", "max")
        for rows, width, count in [(64, 8, 16), (1_000, 64, 500), (10_000, 16, 2_700)]
    },
    "sparse sum, 256 of 1000x32 into 32": partial(bags, 1_000, 32, 256, 32),
    "sparse sum, 256 of 1000x32 into 256, sparse gradient": partial(
        bags, 1_000, 32, 256, 256, True
    ),
    **{
        f"{kind} pool {_x(shape)}, window {window}": partial(pool, kind, shape, window)
        for kind in ("max", "avg")
        for shape in [(1, 16, 16, 32), (8, 8, 8, 64)]
        for window in (2, 3)
    },
    **{
        f"batch norm {_x(shape)}, {mode}": partial(batch_norm, shape, mode == "training")
        for shape in [(4, 8, 8, 32), (32, 7, 7, 128)]
        for mode in ("training", "inference")
    },
    **{
        f"{name} 32x128": partial(elementwise, name, 32, 128)
        for name in ("tanh_grad", "sqrt_grad", "relu")
    },
}

OTHER_SHAPES: dict[str, Callable[[], Call]] = {
    "sum 300x1 into 20": partial(unsorted, "sum", 300, 1, 20),
    "mean 2000x75 into 64, skewed": partial(unsorted, "mean", 2_000, 75, 64, True),
    "max 500x3 into 100, skewed": partial(unsorted, "max", 500, 3, 100, True),
    "sorted sum 600x48 into 32": partial(gathering, gather_workloads.runs, "sum", 600, 48, 32),
    "softmax 2000x4 in 400": partial(gathering, gather_workloads.attention, 2_000, 4, 400, False),
    "sparse mean, 900 of 5000x20 into 64": partial(
        gathering, gather_workloads.bags, "mean", 5_000, 20, 900, 64
    ),
    "messages, 2000 edges, 400x32": partial(
        gathering, gather_workloads.messages, "sum", 2_000, 32, 400
    ),
    "max pool 2x6x24x24 NCHW, window 2": partial(pool, "max", (2, 6, 24, 24), 2, 2, "NCHW"),
    "avg pool 4x9x9x20, window 3, stride 1": partial(pool, "avg", (4, 9, 9, 20), 3, 1),
    "batch norm 8x24x10x10 NCHW, training": partial(batch_norm, (8, 24, 10, 10), True, "NCHW"),
    "sigmoid_grad 7x33": partial(elementwise, "sigmoid_grad", 7, 33),
}

# Functions of a number that differs from one call to the next.
CHANGING: dict[str, Callable[[int], Call]] = {
    "sum of changing rows x32": lambda i: unsorted("sum", 200 + 3 * i, 32, 40 + i),
    "sparse sum of changing bags": lambda i: bags(300, 16, 100 + 2 * i, 10 + i),
    "max pool of changing images": lambda i: pool("max", (1, 8 + i // 10, 8 + i % 10, 16), 3),
    "batch norm of changing images, training": lambda i: batch_norm(
        (2, 3 + i // 10, 3 + i % 10, 16), True
    ),
}

"""The pooling workloads, and the contenders that need only torch. All use SAME padding."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks.harness import OURS, Contender


class Workload(NamedTuple):
    kind: str  # max, avg, or argmax: a max that also computes its indices
    shape: tuple[int, ...]
    window: int
    stride: int
    data_format: str = "NHWC"
    dtype: torch.dtype = torch.float32

    @property
    def channels_first(self) -> bool:
        return self.data_format.startswith("NC")

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.shape[2:] if self.channels_first else self.shape[1:-1]

    def ours(self, input: Tensor) -> Tensor:
        if self.kind == "argmax":
            return tfops.max_pool_with_argmax(input, self.window, self.stride, "SAME")[0]
        function = getattr(tfops, f"{self.kind}_pool")
        return function(input, self.window, self.stride, "SAME", self.data_format)


CORE = [
    Workload("max", (16, 112, 112, 64), 3, 2),
    Workload("avg", (16, 35, 35, 256), 3, 1),
    Workload("avg", (16, 56, 56, 96), 3, 2),
]

OTHER_SHAPES = [
    Workload("max", (16, 224, 224, 3), 3, 2),
    Workload("avg", (16, 224, 224, 3), 2, 2),
    Workload("max", (16, 83, 83, 42), 3, 2),
    Workload("avg", (16, 42, 42, 42), 3, 1),
    Workload("max", (16, 28, 28, 512), 2, 2),
    Workload("max", (16, 20, 20, 512), 5, 1),
    Workload("avg", (16, 17, 17, 512), 5, 3),
    Workload("max", (16, 64, 112, 112), 3, 2, "NCHW"),
    Workload("avg", (16, 256, 35, 35), 3, 1, "NCHW"),
    Workload("max", (4, 16, 56, 56, 64), 3, 2, "NDHWC"),
    Workload("avg", (4, 16, 56, 56, 64), 2, 2, "NDHWC"),
    Workload("max", (256, 512, 4, 4), 2, 2, "NCHW"),
    Workload("avg", (32, 256, 14, 14), 3, 1, "NCHW"),
    Workload("avg", (32, 7, 7, 2048), 7, 7),
    Workload("avg", (32, 2048, 7, 7), 7, 7, "NCHW"),
    Workload("max", (16, 56, 56, 64), 56, 56),
    Workload("max", (64, 256, 128), 128, 128, "NCW"),
    Workload("max", (32, 64, 2048), 2, 2, "NCW"),
    Workload("avg", (32, 64, 2048), 3, 2, "NCW"),
    Workload("max", (8, 56, 56, 96), 3, 2, dtype=torch.float64),
    Workload("argmax", (16, 56, 56, 96), 3, 2),
]


def named_passes(workloads: list[Workload], wanted: str) -> Iterator[tuple[str, Workload, bool]]:
    """Each workload forward, and then with backward."""
    for workload in workloads:
        kind, shape, window, stride, data_format, dtype = workload
        for backward in False, True:
            name = f"{kind} {'x'.join(map(str, shape))} {data_format}, window {window}"
            name += (
                f", stride {stride}"
                + ", float64" * (dtype == torch.float64)
                + ", backward" * backward
            )
            if wanted in name:
                yield name, workload, backward


def make_inputs(
    workload: Workload, backward: bool, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor | None, int]:
    """The input, the upstream gradient if there is one, and the bytes that must move."""
    torch.manual_seed(0)
    input = torch.randn(workload.shape, dtype=dtype or workload.dtype)
    grad = torch.randn_like(workload.ours(input))
    return input, grad if backward else None, (input.nbytes + grad.nbytes) * (1 + backward)


def torch_contenders(
    workload: Workload, input: Tensor, grad: Tensor | None
) -> dict[str, Contender]:
    """With `grad`, each contender also runs backward from it."""

    def run(function: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        if grad is None:
            return (function(input),)
        leaf = input.detach().requires_grad_()
        out = function(leaf)
        return out.detach(), *torch.autograd.grad(out, leaf, grad)

    spellings = {OURS: workload.ours, "torch": _torch_spelling(workload)}
    if all(workload.window == workload.stride == size for size in workload.sizes):
        first = 1 + workload.channels_first
        reduce = torch.mean if workload.kind == "avg" else torch.amax
        dims = tuple(range(first, first + len(workload.sizes)))
        spellings[f"torch.{reduce.__name__}"] = lambda input: reduce(input, dims, keepdim=True)
    return {name: functools.partial(run, function) for name, function in spellings.items()}


def _torch_spelling(workload: Workload) -> Callable[[Tensor], Tensor]:
    """On these shapes `ceil_mode` stands in for uneven padding, which spares torch a copy.

    Its max always computes indices.
    """
    kind, _, window, stride, *_ = workload
    before = [max((size - 1) // stride * stride + window - size, 0) // 2 for size in workload.sizes]
    pool = functools.partial(
        getattr(torch.nn.functional, f"{kind.removeprefix('arg')}_pool{len(before)}d"),
        kernel_size=window,
        stride=stride,
        padding=before,
        ceil_mode=True,
        **({"count_include_pad": False} if kind == "avg" else {}),
    )
    if workload.channels_first:
        return pool
    return lambda input: pool(input.movedim(-1, 1)).movedim(1, -1)

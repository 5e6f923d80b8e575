"""The batch norm cases, and the contenders that need only torch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import torch_tfops as tfops
from benchmarks.harness import OURS, Contender

EPSILON = 0.001


class Workload(NamedTuple):
    shape: tuple[int, ...]
    data_format: str = "NHWC"

    @property
    def axis(self) -> int:
        return self.data_format.index("C")


class Inputs(NamedTuple):
    x: Tensor
    scale: Tensor
    offset: Tensor
    mean: Tensor
    variance: Tensor
    grad: Tensor | None  # given for training, which also runs backward from it

    @property
    def bytes_moved(self) -> int:
        """Training cannot write before it has summed, so it reads each input twice."""
        return self.x.nbytes * (2 if self.grad is None else 8)


CORE = [Workload((32, 56, 56, 64)), Workload((32, 14, 14, 512))]
OTHER_SHAPES = [
    Workload((32, 112, 112, 3)),
    Workload((32, 35, 35, 42)),
    Workload((32, 7, 7, 2048)),
    Workload((4, 16, 28, 28, 96), "NDHWC"),
    Workload((32, 64, 56, 56), "NCHW"),
    Workload((32, 512, 14, 14), "NCHW"),
    Workload((32, 2048, 7, 7), "NCHW"),
]
SMALL = [Workload((2, 2, 2, 4)), Workload((8, 14, 14, 128)), Workload((16, 28, 28, 64))]


def named_inputs(
    workloads: list[Workload], wanted: str, dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> Iterator[tuple[str, Workload, Inputs]]:
    for workload in workloads:
        for mode in "inference", "training":
            name = f"{workload.data_format} {'x'.join(map(str, workload.shape))}, {mode}"
            if wanted in name:
                x = torch.randn(workload.shape, dtype=dtype, device=device)
                vectors = [
                    torch.rand(x.shape[workload.axis], device=device) + 0.5 for _ in range(4)
                ]
                grad = torch.randn_like(x) if mode == "training" else None
                yield name, workload, Inputs(x, *vectors, grad)


def torch_contenders(workload: Workload, inputs: Inputs) -> dict[str, Contender]:
    """Torch gets a channels-first view of channels-last data, which is its own fast format."""
    training, axis = inputs.grad is not None, workload.axis
    statistics = (None, None) if training else (inputs.mean, inputs.variance)

    def ours(*args: Tensor) -> Tensor:
        return tfops.fused_batch_norm(*args, *statistics, EPSILON, workload.data_format, training)[
            0
        ]

    def theirs(x: Tensor, *args: Tensor) -> Tensor:
        return functional.batch_norm(x, *statistics, *args, training, eps=EPSILON)

    viewed = inputs._replace(
        x=inputs.x.movedim(axis, 1), grad=inputs.grad.movedim(axis, 1) if training else None
    )
    run_theirs = _runner(theirs, viewed)
    return {
        OURS: _runner(ours, inputs),
        "torch": lambda: [out.movedim(1, axis) if out.ndim > 1 else out for out in run_theirs()],
    }


def _runner(normalize: Callable[..., Tensor], inputs: Inputs) -> Contender:
    args = inputs[:3]
    if inputs.grad is None:
        return lambda: (normalize(*args),)
    leaves = [arg.detach().requires_grad_() for arg in args]

    def both() -> tuple[Tensor, ...]:
        out = normalize(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, inputs.grad)

    return both

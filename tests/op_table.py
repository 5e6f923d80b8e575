"""One record for each public op. The tests beside this file run on every record."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pytest
import torch

import torch_tfops as tfops

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
INTEGERS = (*SIGNED, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
COMPLEX = (torch.complex64, torch.complex128)


@dataclass(frozen=True)
class OpInfo:
    name: str
    dtypes: tuple[torch.dtype, ...]
    # Yields argument tuples for a dtype and device, at points where the op is differentiable.
    # `size` changes their shapes. The first sample is the typical one.
    samples: Callable[..., Iterator[tuple]]
    # Its name under `tf`, and the dtypes for which TensorFlow has no kernel.
    tensorflow: str
    not_in_tensorflow: tuple[torch.dtype, ...] = ()

    @property
    def function(self):
        return getattr(tfops, self.name)

    @property
    def op(self):
        return getattr(torch.ops.tfops, self.name).default

    def sample(self, dtype=torch.float64, device="cpu", size=0):
        return next(self.samples(dtype, device, size))


def random_tensor(shape, dtype, device="cpu"):
    if dtype in INTEGERS:
        return torch.randint(-3 if dtype.is_signed else 0, 4, shape).to(dtype).to(device)
    return torch.randn(shape, dtype=dtype).to(device)


def _segment_samples(dtype, device, size=0):
    def sample(shape, id_shape, count, id_dtype=torch.int64):
        ids = torch.randint(-1, max(count - 1, 0), id_shape, dtype=id_dtype).to(device)
        return random_tensor(shape, dtype, device), ids, count

    yield sample((9 + size, 2 + size), (9 + size,), 4 + size)
    yield sample((7,), (7,), 3, torch.int32)
    yield sample((2, 3, 2, 1), (2, 3), 4)
    yield random_tensor((3,), dtype, device), torch.tensor(1, device=device), 2
    yield sample((0, 2), (0,), 3)
    yield sample((3, 0), (3,), 3)


def _unsorted(reduction, dtypes, not_in_tensorflow=()):
    name = f"unsorted_segment_{reduction}"
    return OpInfo(name, dtypes, _segment_samples, f"math.{name}", not_in_tensorflow)


OPS = [
    _unsorted("sum", FLOATS + INTEGERS + COMPLEX),
    _unsorted("prod", FLOATS + INTEGERS + COMPLEX),
    _unsorted("mean", FLOATS + INTEGERS + COMPLEX, COMPLEX),
    _unsorted("sqrt_n", FLOATS + INTEGERS, INTEGERS),
    _unsorted("min", FLOATS + INTEGERS),
    _unsorted("max", FLOATS + INTEGERS),
]

each_op = pytest.mark.parametrize("info", OPS, ids=lambda info: info.name)


def each_op_and_dtype(keep=lambda info, dtype: True):
    pairs = [(info, dtype) for info in OPS for dtype in info.dtypes if keep(info, dtype)]
    names = [f"{info.name}-{dtype}" for info, dtype in pairs]
    return pytest.mark.parametrize(("info", "dtype"), pairs, ids=names)


def is_differentiable(arg):
    return isinstance(arg, torch.Tensor) and (arg.is_floating_point() or arg.is_complex())


def bind_constants(function, args):
    """Returns `function` of the differentiable arguments alone, and those arguments."""
    positions = [index for index, arg in enumerate(args) if is_differentiable(arg)]

    def bound(*inputs):
        merged = list(args)
        for index, position in enumerate(positions):
            merged[position] = inputs[index]
        return function(*merged)

    return bound, tuple(args[position] for position in positions)


def requiring_grad(args):
    return tuple(arg.detach().requires_grad_() if is_differentiable(arg) else arg for arg in args)

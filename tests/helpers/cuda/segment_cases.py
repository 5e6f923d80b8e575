"""Inputs for the segment kernels, and a way to steer small ones to each method."""

import pytest
import torch

from tests.helpers.cuda.harness import EMULATOR, assert_same, control, run_cuda

REDUCE = torch.ops.tfops._segment_reduce.default
SPREAD = torch.ops.tfops._segment_spread.default
JVP = torch.ops.tfops._segment_reduce_jvp.default
VJP = torch.ops.tfops._segment_reduce_vjp.default
LINEAR = ("sum", "mean", "sqrt_n")
REDUCTIONS = (*LINEAR, "prod", "min", "max")
# One of each kind of derivative.
KINDS = ("mean", "prod", "max")


def exact_data(shape, dtype, reduction="sum"):
    """Values whose reduction does not round, so that any order gives the CPU's result exactly."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return (torch.randint(-(2**63), 2**63 - 1, shape) | (reduction == "prod")).to(dtype)
    if reduction == "prod":
        values = torch.randint(2, shape) * 2.0 - 1
        values *= 2.0 ** (torch.randint(-1, 2, shape) * (torch.rand(shape) < 20 / (shape[0] + 1)))
        if dtype.is_complex:
            values = torch.where(torch.rand(shape) < 0.5, values, values * 1j)
        return values.to(dtype)
    values = torch.randint(-100, 100, (*shape, 2)).double()
    return (torch.view_as_complex(values) if dtype.is_complex else values[..., 0]).to(dtype).clone()


def calls(data, ids, count, reduction):
    """The reduction and its derivatives, as ops and their arguments."""
    forward = (data, ids, count, reduction, None)
    yield REDUCE, forward
    if data.is_floating_point() or data.is_complex():
        grad = exact_data((count, *data.shape[1:]), data.dtype)
        if reduction in LINEAR:
            yield SPREAD, (grad, ids, reduction)
        else:
            point = (data, REDUCE(*forward), ids, reduction)
            yield VJP, (grad, *point)
            yield JVP, (exact_data(data.shape, data.dtype), *point)


def check(data, ids, count, reduction):
    for op, args in calls(data, ids, count, reduction):
        assert_same(run_cuda(op, *args), op(*args))


def ids_with_lengths(lengths, dropped=0):
    ids = torch.arange(-1, len(lengths)).repeat_interleave(torch.tensor([dropped, *lengths]))
    return ids[torch.randperm(len(ids))]


def mixed_ids():
    """Seven segments: empty, short, and long enough for nodes of the tree."""
    return ids_with_lengths([3, 0, 200, 1, 9, 70, 0], dropped=5)


NEVER = 2**62
# The limits of csrc/cuda/segment/limits.h. On a GPU, test_cuda_segment_gpu.py uses real sizes.
METHODS = {
    "counting sort": {"fewest_atomic_rows": NEVER},
    "radix sort": {"fewest_atomic_rows": NEVER, "most_small_rows": 0, "threads_to_fill_a_gpu": 1},
    "atomics": {"fewest_atomic_rows": 0, "threads_to_fill_a_gpu": 256},
}


def use_method(name):
    for limit, value in METHODS[name].items() if EMULATOR else ():
        control(limit).value = value


@pytest.fixture(params=METHODS if EMULATOR else ["by size"])
def method(request, clean_state):
    """Import this to use it."""
    use_method(request.param)

"""Memory stays flat over many calls: the process's, malloc's, and Python's objects."""

import ctypes
import functools
import gc
import itertools
import mmap
import sys
from pathlib import Path

import pytest
import torch

import torch_tfops as tfops
from tests.helpers.op_table import OPS, gradients, requiring_grad
from torch_tfops._core import native

# Malloc counts the free blocks in a thread's cache as handed out.
NOISE_BYTES = 1024


class MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def memory():
    """Resident bytes, bytes that malloc has handed out, and Python's blocks."""
    gc.collect()
    sys._clear_type_cache()  # which keeps up to 4,096 names alive
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    fields = mallinfo().fields
    mapped, in_heap = fields[4], fields[7]
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return torch.tensor([resident, mapped + in_heap, sys.getallocatedblocks()])


def loop(x):
    start = 0, tfops.TensorArray(x.dtype, 2)
    _, array = tfops.while_loop(lambda i, _: i < 2, lambda i, a: (i + 1, a.write(i, x)), start)
    return array.stack()


def grouped(x):
    return tfops.segment_reduce(x, tfops.Segments([1, 0, 1], 2), "max", indices=[0, 1, 2])


def typical_calls(infos=OPS):
    calls = [(info.function, info.sample(torch.float32)) for info in infos]
    return [*calls, (loop, (torch.ones(3),)), (grouped, (torch.ones(3),))]


def plain_calls():
    return [functools.partial(function, *args) for function, args in typical_calls()]


def calls_with_autograd(infos=OPS):
    def differentiate(function, args):
        # The graph of the gradients is dropped unused.
        gradients(function(*args), args, torch.ones_like, create_graph=True)

    calls = typical_calls(infos)
    return [functools.partial(differentiate, call, requiring_grad(args)) for call, args in calls]


def some_calls_with_autograd():
    return calls_with_autograd([info for info in OPS if info.representative])


def failing_calls():
    def fail(function, *args):
        try:
            function(*args)
        except (IndexError, ValueError, RuntimeError):
            return
        pytest.fail(f"{function} did not raise")

    x, ids = torch.ones(3, 2, requires_grad=True), torch.tensor([0, 1, 7])
    calls = [
        (tfops.unsorted_segment_max, x, ids, 2),  # in a kernel, once the output exists
        (tfops.sparse_segment_mean, x, ids, [0, 0, 1]),
        (tfops.segment_sum, x, ids.flip(0)),
        (tfops.Segments, ids, 2),
        (tfops.max_pool, x[None], 4, 1, "VALID"),  # in Python
        (tfops.TensorArray(x.dtype, 1).write, 1, x),
    ]
    if native.ISAS:
        calls.append((torch.ops.tfops._channel_moments, x, [5]))  # in the bindings
    return [functools.partial(fail, *call) for call in calls]


def assert_flat(calls, count):
    def run(count):
        for call in itertools.islice(itertools.cycle(calls), count):
            call()

    # Half of what one of the calls would lose with a Python object, or malloc's least, each time.
    rounds = count // len(calls)
    limits = torch.tensor([2**21, 16 * rounds + NOISE_BYTES, rounds // 2])
    run(5 * len(calls))
    for _ in range(3):  # a leak shows every time, unlike a cache that fills or another thread
        before = memory()
        run(count)
        growth = memory() - before
        if (growth < limits).all():
            return
    raise AssertionError(f"memory grew by {growth.tolist()}; the limits are {limits.tolist()}")


def test_memory_stays_flat_over_100_000_calls():
    x, ids = torch.ones(2, 2, 2, 2), torch.tensor([1, 0])
    calls = [
        functools.partial(tfops.unsorted_segment_sum, x, ids, 2),
        functools.partial(tfops.Segments, ids, 2),
        functools.partial(tfops.avg_pool, x, 2, 2, "VALID"),
        functools.partial(tfops.moments, x, 0),
        functools.partial(tfops.TensorArray(x.dtype, 1).write(0, x).read, 0),
    ]
    assert_flat(calls, 100_000)


@pytest.mark.parametrize("make_calls", [plain_calls, some_calls_with_autograd, failing_calls])
def test_no_call_leaks(make_calls):
    calls = make_calls()
    assert_flat(calls, 80 * len(calls))


@pytest.mark.exhaustive
@pytest.mark.parametrize("make_calls", [plain_calls, calls_with_autograd, failing_calls])
def test_no_call_leaks_in_100_000(make_calls):
    assert_flat(make_calls(), 100_000)


def test_a_leak_in_one_call_would_show():
    kept = []
    with pytest.raises(AssertionError):
        assert_flat([lambda: kept.append(torch.ones(1)), *[int] * 99], 80 * 100)

"""Runs an op's CUDA kernel: on a GPU, or on the host if test_cuda_emulator.py started the tests.

Importing this skips a module when neither is possible.
"""

import contextlib
import ctypes
import dataclasses
import gc
import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torch_tfops._core import native

EMULATOR = ctypes.CDLL(path) if (path := os.environ.get("TFOPS_EMULATOR")) else None
if not EMULATOR and not (torch.cuda.is_available() and "cuda" in native.DEVICES):
    pytest.skip(
        "needs a GPU; test_cuda_emulator.py runs these on the host", allow_module_level=True
    )

emulator_only = pytest.mark.skipif(not EMULATOR, reason="needs the emulator's controls")

SETTINGS = [
    *(
        "runs_backwards",
        "threads_to_fill_a_gpu",
        "calls_until_error",
        "error",
        "allocations_until_error",
    ),
    *("largest_32_bit_index", "most_small_rows", "fewest_atomic_rows"),
    "fewest_rows_for_narrow_bins",
]


def control(name):
    return ctypes.c_int64.in_dll(EMULATOR, f"emulator_{name}")


@pytest.fixture(autouse=True)
def clean_state():
    """Import this to use it."""
    torch.manual_seed(0)
    saved = {name: control(name).value for name in SETTINGS if EMULATOR}
    yield
    for name, value in saved.items():
        control(name).value = value
    if EMULATOR:
        assert take_failed_assertions() == 0


def take_failed_assertions():
    failed = control("failed_assertions")
    count, failed.value = failed.value, 0
    return count


def run_cuda(op, *args):
    if EMULATOR:
        try:
            return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args)
        except RuntimeError as error:
            if "TFOPS_DTYPES" in str(error):
                pytest.skip("its dtype is left out of this build; --exhaustive has all")
            raise
    out = op(*tree_map_only(torch.Tensor, to_gpu, args))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, out)


@dataclasses.dataclass
class Work:
    launches: int = 0  # of our kernels, of CUB's, and memsets
    allocations: int = 0  # of our results and scratch
    bytes_moved: int = 0  # by those launches, as emulator/traffic.cpp models it
    peak_bytes: int = 0  # the most memory held at once, beyond that at the start
    # Torch's ops beside those, but for views. Each is at least one launch more.
    torch_ops: list[str] = dataclasses.field(default_factory=list)


class _OnEmulator(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tfops":
            with self:  # a binding or a portable form may call torch
                return run_cuda(op, *args)
        if "empty" in op.name():
            control("allocations").value += 1
        elif not op.is_view:
            self.work.torch_ops.append(op.name().removeprefix("aten::"))
        out = op(*args, **kwargs or {})
        control("peak_bytes").value = max(control("peak_bytes").value, _held_bytes())
        return out


def _held_bytes():
    count = ctypes.CDLL(None)["__sanitizer_get_current_allocated_bytes"]
    count.restype = ctypes.c_size_t
    return count()


@contextlib.contextmanager
def counting(counts_bytes=True):
    """Sends our ops on CPU tensors to the emulator, backward too, and yields the Work they do."""
    work, names = Work(), ("launches", "allocations", "bytes_moved")
    for name in names:
        control(name).value = 0
    control("counts_bytes").value = counts_bytes
    gc.disable()  # which would free the memory of earlier calls
    start = control("peak_bytes").value = _held_bytes()
    try:
        with _OnEmulator(work):
            yield work
    finally:
        control("counts_bytes").value = 0
        gc.enable()
    for name in names:
        setattr(work, name, control(name).value)
    work.peak_bytes = control("peak_bytes").value - start


def to_gpu(tensor):
    """Keeps the strides and the alignment."""
    storage = tensor.untyped_storage().cuda()
    empty = tensor.new_empty(0, device="cuda")
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)

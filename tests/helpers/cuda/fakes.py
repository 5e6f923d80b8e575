"""Fake CUDA tensors, on which the Python side of a call runs with no GPU, and a log of its ops."""

import contextlib
import ctypes
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tfops._core.primitive import PRIMITIVES

_CPU, _CUDA = 0, 1  # in c10::DeviceType


class WaitError(BaseException):
    """The host would wait for the GPU. No handler that rewords an error catches this."""


@contextlib.contextmanager
def fake_cuda():
    """Yields a function that moves a nest of tensors to a GPU that need not exist."""

    def move(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")

    with _device_guard(), FakeTensorMode():
        yield lambda nest: tree_map_only(torch.Tensor, move, nest)


def disguised_as_cuda():
    """Sends CPU tensors, which have real values, down Python's branches for CUDA."""
    return mock.patch.multiple(torch.Tensor, is_cpu=False, is_cuda=True)


@contextlib.contextmanager
def _device_guard():
    """A CPU build of torch has none for CUDA. That of the CPU does nothing, so it serves."""
    c10 = ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("libc10.*"))))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    own = guards[_CUDA]
    guards[_CUDA] = own or guards[_CPU]
    try:
        yield
    finally:
        guards[_CUDA] = own


@contextlib.contextmanager
def cuda_autocast(dtype):
    """`torch.autocast` switches itself off where there is no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


def run_backward_rules(node):
    """Calls each node behind a result, since autograd's engine would ask for a real device."""
    if node is None or not node.next_functions:
        return
    grads = [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in node._input_metadata]
    with torch.no_grad():
        getattr(node, "apply", node)(*grads)
    for earlier, _ in node.next_functions:
        run_backward_rules(earlier)


class OpLog(TorchDispatchMode):
    """Lists each op with its tensors' dtypes, and raises `WaitError` for one that would wait.

    It follows a primitive into its portable form, unless that is tagged as waiting.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.tagged = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        self.calls.append((op, [x.dtype for x in _tensors(args)]))
        if torch.Tag.cudagraph_unsafe in op.tags:
            self.tagged.append(op)
        elif op.namespace == "tfops" and op._opname in PRIMITIVES:
            with self:
                PRIMITIVES[op._opname].portable(*args)
        try:
            result = op(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise WaitError(f"{op} reads a value") from error
        if {x.device.type for x in _tensors((args, kwargs, result))} >= {"cpu", "cuda"}:
            raise WaitError(f"{op} copies between the host and the GPU")
        return result


def _tensors(nest):
    return [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor)]

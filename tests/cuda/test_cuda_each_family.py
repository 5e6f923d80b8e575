"""What holds for every family. The emulator runs this once for each, and a GPU once for all."""

import contextlib
import os
import re

import pytest
import torch

from tests.helpers.cuda.fakes import disguised_as_cuda
from tests.helpers.cuda.harness import EMULATOR, clean_state  # noqa: F401
from torch_tfops._check._command import find_faults
from torch_tfops._check._comparison import Comparison
from torch_tfops._check._programs import PROGRAMS, Inputs
from torch_tfops._core.primitive import PRIMITIVES
from torch_tfops._torch import accelerator

pytestmark = pytest.mark.kernel

FAMILY = os.environ.get("TFOPS_EMULATED_FAMILY")


def family_of(primitive):
    return re.sub("embedding|scatter", "segment", primitive.__module__.split(".")[1])


NATIVE = {
    name
    for name, primitive in PRIMITIVES.items()
    if primitive.has_native_kernels and FAMILY in (None, family_of(primitive))
}


def test_every_primitive_with_a_cpu_kernel_has_a_cuda_kernel():
    assert NATIVE
    for name in NATIVE:
        [origin] = re.findall(r"(?m)^CUDA: (.*)", torch._C._dispatch_dump(f"tfops::{name}"))
        assert re.search(r"\.(cpp|h):\d+", origin), name


def test_the_check_command_passes_and_reaches_every_kernel():
    """With real values, this also takes Python's branches for CUDA to the kernels."""
    comparison = Comparison(torch.DispatchKey.CUDA)
    programs = [program for program in PROGRAMS if FAMILY in (None, program.family)]
    inputs = Inputs(torch.device("cpu" if EMULATOR else "cuda"), torch.float32, False)
    with disguised_as_cuda() if EMULATOR else contextlib.nullcontext():
        assert find_faults(comparison, programs, [inputs]) == []
    missed = NATIVE - set(comparison.calls)
    if EMULATOR and not accelerator.MODULE:  # Python decided at import that CUDA takes no attempts
        missed -= {"_segment_sorted_lookup", "_channel_normalize_and_move"}
    assert not missed

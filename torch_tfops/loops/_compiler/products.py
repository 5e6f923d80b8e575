"""Matrix products in a step on the CPU."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core import native
from torch_tfops._core.composite import LIBRARY, define
from torch_tfops._torch import lazy
from torch_tfops._torch.tracing import is_known

_MOST_ROWS = 64

# It joins a graph after autograd and vmap have run, so it needs none of their rules.
STEP_PRODUCT = define("_step_product(Tensor x, Tensor y) -> Tensor")
LIBRARY.impl(STEP_PRODUCT, torch.mm, "CompositeExplicitAutograd")
torch.library.register_fake(
    STEP_PRODUCT, lambda x, y: x.new_empty(x.shape[0], y.shape[1]), lib=LIBRARY
)


def has_slow_products() -> bool:
    """MKL has no path for small products on AMD, the one vendor with SSE4a."""
    is_amd = all(map(torch.cpu.get_capabilities().get, ["sse4a", "fma3"]))
    return is_amd and torch.backends.mkl.is_available() and "avx2" in native.ISAS


def mm(x: Tensor, y: Tensor) -> Tensor:
    """An AOTInductor package keeps torch's product, so that it runs without our library."""
    if x.dtype != torch.float32 or not x.is_cpu or lazy.V.aot_compilation:
        return torch.mm(x, y)
    mkl_is_as_fast = x.shape[0] == 1, y.shape[1] == 1, x.shape[0] > _MOST_ROWS
    if any(map(is_known, mkl_is_as_fast)) or not has_slow_products():
        return torch.mm(x, y)
    return STEP_PRODUCT(x, y)


def addmm(addend: Tensor, x: Tensor, y: Tensor, **factors: Any) -> Tensor:
    """On the CPU, `addmm` first copies the addend. A separate addition fuses with what follows."""
    if factors or x.dtype != torch.float32 or not x.is_cpu:
        return torch.addmm(addend, x, y, **factors)
    return mm(x, y) + addend

"""Loads the native libraries, which register their kernels with torch as they load."""

import ctypes
import os
from pathlib import Path

import torch  # also loads the libtorch that our libraries link to


def _path(device: str) -> Path:
    return Path(__file__).with_name(f"libtfops_{device}.so")


def _load(device: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(_path(device)))
    except OSError as error:
        raise ImportError(
            f"torch_tfops cannot load its {device} kernels: {error}. If this is a source "
            "checkout, run `pip install -e .` in it, or start Python in another folder."
        ) from error


_cpu = _load("cpu")
_cpu.tfops_dtypes.restype = ctypes.c_char_p

BUILT_WITH_CUDA = _path("cuda").exists()
DEVICES: tuple[str, ...] = ("cpu",)
# The CUDA library links to libtorch_cuda, which other builds of torch lack.
if BUILT_WITH_CUDA and torch.version.cuda is not None:
    _load("cuda")
    DEVICES += ("cuda",)

DTYPES: tuple[str, ...] = tuple(_cpu.tfops_dtypes().decode().rstrip(",").split(","))
# The instruction sets that this processor runs, in the order of `Isa` in csrc/cpu/isa.h.
ISAS: tuple[str, ...] = ("baseline", "avx2", "avx512")[: _cpu.tfops_best_isa() + 1]


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Advises the system about a CPU tensor's memory, best before anything is written to it."""
    storage = tensor.untyped_storage()
    _cpu.tfops_prefer_huge_pages(
        ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
    )


def active_isa() -> str:
    return ISAS[_cpu.tfops_active_isa()]


def set_isa(name: str) -> None:
    if name.lower() not in ISAS:
        raise ValueError(
            f"TFOPS_ISA must be one of {', '.join(ISAS)} on this processor, got {name!r}"
        )
    _cpu.tfops_set_isa(ISAS.index(name.lower()))


set_isa(os.environ.get("TFOPS_ISA") or ISAS[-1])

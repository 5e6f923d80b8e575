"""Loads the native libraries, which register their kernels with torch as they load."""

import ctypes
import os
import warnings
from pathlib import Path
from typing import Any

import torch  # also loads the libtorch that our libraries link to

from torch_tfops._torch import accelerator

_ALL_ISAS = "baseline", "avx2", "avx512"  # as `Isa` in csrc/cpu/isa.h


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


def _names(function: Any) -> tuple[str, ...]:
    function.restype = ctypes.c_char_p
    return tuple(function().decode().rstrip(",").split(","))


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Advises the system about a CPU tensor's memory, best before anything is written to it."""
    storage = tensor.untyped_storage()
    _cpu.tfops_prefer_huge_pages(
        ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
    )


def active_isa() -> str:
    return _ALL_ISAS[_cpu.tfops_active_isa()]


def set_isa(name: str) -> None:
    if name.lower() not in ISAS:
        raise ValueError(
            f"TFOPS_ISA must be one of {', '.join(ISAS)} on this processor, got {name!r}"
        )
    _cpu.tfops_set_isa(_ALL_ISAS.index(name.lower()))


BUILT_WITH_CUDA = _path("cuda").exists()
# The devices with kernels, their dtypes, and the built instruction sets that this processor runs.
DEVICES: tuple[str, ...] = ()
DTYPES: tuple[str, ...] = ()
ISAS: tuple[str, ...] = ()

if Path(__file__).with_name("portable_build").exists():
    warnings.warn(
        "torch_tfops was built without kernels, so every op runs a slower portable form. "
        "The kernels build on Linux, unless TFOPS_NATIVE is 0.",
        stacklevel=1,
    )
else:
    _cpu = _load("cpu")
    DEVICES, DTYPES, _built = ("cpu",), _names(_cpu.tfops_dtypes), _names(_cpu.tfops_built_isas)
    ISAS = tuple(name for name in _ALL_ISAS[: _cpu.tfops_best_isa() + 1] if name in _built)
    if not ISAS:
        raise ImportError(
            f"torch_tfops was built with TFOPS_MIN_ISA={_built[0]}, which this processor lacks"
        )
    set_isa(os.environ.get("TFOPS_ISA") or ISAS[-1])
    # The CUDA library links to libtorch_cuda, which other builds of torch lack.
    if BUILT_WITH_CUDA and torch.version.cuda is not None:
        _load("cuda")
        DEVICES += ("cuda",)
    if accelerator.MODULE:
        _cpu.tfops_set_recycler(ctypes.c_void_p(accelerator.MODULE.recycler))
    accelerator.build_if_missing()

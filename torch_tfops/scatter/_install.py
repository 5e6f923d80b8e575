"""Stands in for torch_scatter in code that imports it by name."""

import sys

import torch

from torch_tfops._core import native

_OURS, _THEIRS = "torch_tfops.scatter", "torch_scatter"


def kernels_cuda_version() -> int:
    """As torch_scatter gives it: 12080 for CUDA 12.8, and -1 without CUDA kernels."""
    if "cuda" not in native.DEVICES:
        return -1
    major, minor = str(torch.version.cuda).split(".")[:2]
    return 1000 * int(major) + 10 * int(minor)


def install() -> None:
    """Makes `import torch_scatter`, and its submodules, give this package in this process.

    For every process, install the wheel that `python -m torch_tfops shim` writes.

    It raises ImportError if the real torch_scatter is already imported, since some code would then
    hold its functions and some ours. A second call changes nothing.

    Example:
        >>> tfops.scatter.install()  # doctest: +SKIP
        >>> from torch_scatter.composite import scatter_softmax  # doctest: +SKIP
    """
    found = sys.modules.get(_THEIRS)
    if found is not None and found is not sys.modules[_OURS]:
        raise ImportError(
            f"torch_tfops.scatter.install: torch_scatter is already imported, as {found!r}. "
            "Call install() before anything imports it, as torch_geometric does."
        )
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{_OURS}.") and "._" not in name:
            sys.modules[_THEIRS + name.removeprefix(_OURS)] = module

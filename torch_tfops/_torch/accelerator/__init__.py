"""A C++ module that takes the plain calls of primitives, and their reverse mode.

It needs torch's full ABI, so it loads only beside the torch and Python that it was built for.
Without it, `autograd.py` serves every call, with the same results. It has these functions:

accelerate(op, node_name, fields, in_python, portable, rules, unused, has_cuda_kernels)
    Returns a primitive's `op` and `attempt`, and takes over its calls through the dispatcher.
set_transpose(op, transpose, arguments)
    Lets a primitive's node do without Python.
set_loop_variable_type(cls)
    Lets a loop's variables take the accelerated path.
is_ordinary(value), copy_of(tensor)
    As in `autograd.py`.
recycler, release_kept_memory()
    The address of the function that gives large results their memory, and a way to free what it
    keeps. See `recycling.h`.
"""

import contextlib
import importlib.util
import logging
import os
import sys
from pathlib import Path
from typing import Any

import torch

from torch_tfops._torch.accelerator import cache
from torch_tfops._torch.accelerator.build import FOLDER, file_name

_SWITCHED_OFF = "TFOPS_ACCELERATOR is 0"
_NOT_BUILT = f"no accelerator is built for torch {torch.__version__} and this Python"
_LOG = logging.getLogger("torch_tfops")


def _load() -> tuple[Any, str]:
    if (switch := os.environ.get("TFOPS_ACCELERATOR", "")) not in ("", "0", "1"):
        raise ValueError(f"TFOPS_ACCELERATOR must be 0 or 1, got {switch!r}")
    if switch == "0":
        return None, _SWITCHED_OFF
    name = file_name()
    # The package's may be for another system's libraries, and beyond this user's power to replace.
    with contextlib.suppress(ImportError, OSError):
        if (path := FOLDER / name).exists():
            return _import(path), ""
    if sys.platform != "linux":
        return None, _NOT_BUILT
    try:
        cache.check_private(path := cache.folder() / name)
        return _import(path), ""
    except FileNotFoundError:
        return None, _NOT_BUILT
    except (ImportError, OSError) as error:
        return None, f"it cannot be loaded: {error}; run `python -m torch_tfops build`"


def _import(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location("tfops_accelerator", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build_if_missing() -> None:
    """Starts a build that later processes will load, or says once why there can be none."""
    global WHY_NOT
    if MODULE or WHY_NOT == _SWITCHED_OFF or sys.orig_argv[-2:] == ["torch_tfops", "build"]:
        return
    try:
        if WHY_NOT == _NOT_BUILT:
            if cache.start_build():
                _LOG.warning(
                    f"torch_tfops: building the accelerator for torch {torch.__version__} in the "
                    "background. Programs that start in a minute or two get faster small calls."
                )
            WHY_NOT = "the accelerator is being built"
            return
    except OSError as error:
        WHY_NOT = str(error)
    if cache.is_news(WHY_NOT):
        _LOG.warning(f"torch_tfops: small calls are slower without the accelerator: {WHY_NOT}")


MODULE, WHY_NOT = _load()

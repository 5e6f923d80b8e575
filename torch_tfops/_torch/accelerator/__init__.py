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
"""

import importlib.util
import os
from typing import Any

import torch

from torch_tfops._torch.accelerator.build import FOLDER, file_name


def _load() -> tuple[Any, str]:
    switch, path = os.environ.get("TFOPS_ACCELERATOR", ""), FOLDER / file_name()
    if switch not in ("", "0", "1"):
        raise ValueError(f"TFOPS_ACCELERATOR must be 0 or 1, got {switch!r}")
    if switch == "0":
        return None, "TFOPS_ACCELERATOR is 0"
    if not path.exists():
        return None, (
            f"no accelerator is built for torch {torch.__version__} and this Python; "
            "run `python -m torch_tfops build`"
        )
    spec: Any = importlib.util.spec_from_file_location("tfops_accelerator", path)
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        return None, f"the accelerator does not load: {error}; run `python -m torch_tfops build`"
    return module, ""


MODULE, WHY_NOT = _load()

"""Keeps a loop's freed temporaries from piling up in malloc's heap.

Small things that outlive a step, such as its result and its autograd nodes, land beside its large
temporaries. Glibc cannot then reuse those aligned blocks, and the process grows at every step.
"""

import ctypes
import mmap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_tfops._torch.tracing import is_compiling

_STATISTICS = Path("/proc/self/statm")
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if _STATISTICS.exists() else None
_SLACK_BYTES = 8 << 20
_SECONDS_BETWEEN_LOOKS = 1e-3


def trimming(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, which hands free pages back to the system if the process grows from call to call."""
    if is_compiling() or _TRIM is None:
        return step
    trim, level, last_look = _TRIM, 0, time.monotonic()

    def call(*args: Any) -> Any:
        nonlocal level, last_look
        try:
            return step(*args)
        finally:  # since a checkpoint ends its second run with an exception
            if time.monotonic() > last_look + _SECONDS_BETWEEN_LOOKS:
                level = level or _resident_bytes()  # with room for one step's temporaries
                # A trim walks the whole heap, so a large process may grow by more.
                if _resident_bytes() > level + max(_SLACK_BYTES, level // 64):
                    trim(ctypes.c_size_t(0))
                    level = max(level, _resident_bytes())
                last_look = time.monotonic()

    return call


def _resident_bytes() -> int:
    return int(_STATISTICS.read_bytes().split()[1]) * mmap.PAGESIZE

"""Runs the programs on each device, and reports."""

import time
from collections.abc import Iterator

import torch

from torch_tfops._check._comparison import Comparison
from torch_tfops._check._programs import PROGRAMS, Inputs, Program, run
from torch_tfops._core import native

# One for each kind of arithmetic. The first that is built also gets the large inputs.
_DTYPES = "float32", "float64", "bfloat16", "float16", "int64", "int32", "complex64"
_SHOWN = 12  # of a device's faults


def check() -> None:
    """Exits with 1 if anything is wrong."""
    is_wrong = False
    for device, title in _devices():
        if device.type not in native.DEVICES:
            print(f"{title}: this build has no kernels for it, so it runs the portable form")
            continue
        start = time.perf_counter()
        comparison = Comparison(getattr(torch.DispatchKey, device.type.upper()))
        faults = find_faults(comparison, PROGRAMS, list(_inputs(device)))
        print(
            f"{title}: {'FAILED' if faults else 'passed'}, in {sum(comparison.calls.values())} "
            f"calls of {len(comparison.calls)} kernels, {time.perf_counter() - start:.0f} s"
        )
        for fault in faults[:_SHOWN] + [f"and {len(faults) - _SHOWN} more"] * (
            len(faults) > _SHOWN
        ):
            print(f"  {fault}")
        is_wrong |= bool(faults)
    if is_wrong:
        raise SystemExit(1)


def find_faults(comparison: Comparison, programs: list[Program], inputs: list[Inputs]) -> list[str]:
    errors = []
    torch.manual_seed(0)
    with comparison.watching():
        for make in inputs:
            for family, calls, needs_floats in programs:
                if needs_floats and not make.dtype.is_floating_point:
                    continue
                try:
                    for call in calls(make):
                        run(make, *call)
                except Exception as error:  # which is a finding too
                    message = str(error).partition("\n")[0]
                    errors.append(f"{family}, {make.dtype}: {type(error).__name__}: {message}")
    found = comparison.faults.items()
    return [f"{name}, {dtype}, {fault}" for (name, dtype), fault in found] + errors


def _devices() -> Iterator[tuple[torch.device, str]]:
    yield torch.device("cpu"), "cpu"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        major, minor = torch.cuda.get_device_capability(index)
        name = f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}, CUDA {torch.version.cuda}"
        yield torch.device("cuda", index), f"cuda:{index} ({name})"


def _inputs(device: torch.device) -> Iterator[Inputs]:
    built = [name for name in _DTYPES if name in native.DTYPES]
    for name in built:
        yield Inputs(device, getattr(torch, name), False)
    for name in built[:1]:
        yield Inputs(device, getattr(torch, name), True)

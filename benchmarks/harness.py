"""Checks that contenders agree, times them in alternating rounds, and prints a Markdown table."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

OURS = "tfops"

Tensors = tuple[Tensor, ...]
# Runs the case to completion, and returns its results: the value, then any gradients.
Contender = Callable[[], Sequence[Any]]


@dataclass
class Case:
    name: str
    bytes_moved: int  # by reading each input and writing each output once; 0 if there is no floor
    contenders: dict[str, Contender]  # OURS, and the peers


def run_torch(function: Callable[..., Tensor], inputs: Tensors, grad: Tensor | None) -> Contender:
    if grad is None:
        return lambda: (function(*inputs),)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def both() -> Tensors:
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    return both


def seconds_per_call(call: Callable[[], object]) -> float:
    """One long call, or the median of 20 ms of short ones."""
    time.sleep(0.01)  # the previous library's threads are still spinning
    times: list[float] = []
    while sum(times) < 0.02:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds per call. One that is over twice as slow as the best peer stops early."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for round_index in range(rounds):
        for name, call in calls.items():
            times[name].append(seconds_per_call(call))
        if round_index == 1:
            peers = [name for name in calls if name not in (OURS, "copy")]
            best = min((min(times[name]) for name in peers), default=0)
            slow = [name for name in peers if min(times[name]) > 2 * best]
            calls = {name: call for name, call in calls.items() if name not in slow}
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def peak_megabytes(call: Callable[[], Any]) -> float:
    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused, and not counted
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    call()
    return (resident("VmHWM") - before) * 1024 / 1e6


def check_agreement(case: Case) -> None:
    ours = [np.asarray(result) for result in case.contenders[OURS]()]
    for name, contender in case.contenders.items():
        for expected, result in zip(ours, contender(), strict=True):
            # Peers add long segments without blocks, so allow for their rounding.
            scale = np.median(np.abs(expected.reshape(-1)[:100_000]))
            if not np.allclose(np.asarray(result), expected, rtol=1e-2, atol=1e-2 * scale + 1e-6):
                raise AssertionError(f"{case.name}: {name} disagrees with {OURS}")


def report(title: str, cases: Iterable[Case], rounds: int) -> None:
    source = torch.ones(2**25)
    target = source.clone()
    print(f"\n### {title}\n\n| case | ours, ms | fastest peer | its ms | ratio | over floor |")
    print("|---|--:|---|--:|--:|--:|")
    ratios, bandwidths = [], []
    for case in cases:
        check_agreement(case)
        times = race({**case.contenders, "copy": lambda: target.copy_(source)}, rounds)
        bandwidths.append(2 * source.nbytes / times.pop("copy"))
        ours = times.pop(OURS)
        peer = min(times, key=times.__getitem__)
        ratios.append(times[peer] / ours)
        has_floor = case.bytes_moved > 100_000  # or the call itself is all the time
        over_floor = f"{ours * bandwidths[-1] / case.bytes_moved:.2f}" if has_floor else ""
        print(
            f"| {case.name} | {ours * 1e3:.3g} | {peer} | {times[peer] * 1e3:.3g} "
            f"| {ratios[-1]:.2f} | {over_floor} |",
            flush=True,
        )
    if ratios:
        print(
            f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}. "
            f"A copy moved {statistics.median(bandwidths) / 1e9:.0f} GB/s."
        )

"""Checks that contenders agree, and times them in alternating rounds."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.figures import Figure
from torch_tfops._torch import accelerator

OURS = "tfops"
_COPY = "copy"
_OWN_THREADS = {"TensorFlow", "tf.function", "JAX"}
FAILED: list[str] = []  # the cases that gave a wrong result or raised

Tensors = tuple[Tensor, ...]
# Runs the case to completion, and returns its results: the value, then any gradients.
Contender = Callable[[], Sequence[Any]]


class Options(NamedTuple):
    wanted: str  # part of a case's name
    rounds: int
    with_jax: bool = True
    device: str = "cpu"
    scale: float = 1  # of the rows or the batch, in a GPU's large cases


@dataclass
class Case:
    name: str
    bytes_moved: int  # by reading each input and writing each output once; 0 if there is no floor
    contenders: dict[str, Contender]  # OURS, and the peers
    calls: int = 1  # that one run of a contender makes; figures are for one call
    peers_are_channels_first: bool = False  # so that they need no timed views of our layout


class Table(NamedTuple):
    title: str
    measure: Callable[[Options], Iterable[Figure]]
    target: str = ""


def table_of(title: str, cases: Callable[[str], Iterable[Case]], target: str = "") -> Table:
    """Compares each of the wanted cases with its fastest peer."""
    return Table(title, lambda options: compare(cases(options.wanted), options.rounds), target)


def if_installed(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def run_torch(function: Callable[..., Tensor], inputs: Tensors, grad: Tensor | None) -> Contender:
    if grad is None:
        return lambda: (function(*inputs),)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def both() -> Tensors:
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    return both


def seconds_per_call(call: Callable[[], object], duration: float = 0.02) -> float:
    """One long call, or the median of short ones, in batches that dwarf the timer's cost."""
    is_on_gpu = torch.cuda.is_initialized()  # where a batch queues up, as calls do in a model
    wait, batch_seconds = (
        (torch.cuda.synchronize, 3e-3) if is_on_gpu else (torch.cpu.synchronize, 2e-4)
    )
    wait()
    times, batch, end = [], 1, time.perf_counter() + duration
    while (start := time.perf_counter()) < end or not times:
        for _ in range(batch):
            call()
        wait()
        times.append((time.perf_counter() - start) / batch)
        batch = int(batch_seconds / times[-1]) + 1
    return statistics.median(times)


def race(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    duration: float = 0.02,
    *,
    drops_slow_peers: bool = True,
) -> dict[str, float]:
    """Median seconds per call, of calls that have run before."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for round_index in range(rounds):
        for name, call in calls.items():
            if _OWN_THREADS & calls.keys():
                time.sleep(0.01)  # the previous library's threads are still spinning
            times[name].append(seconds_per_call(call, duration))
        if drops_slow_peers and round_index < 2:
            peers = {name: min(times[name]) for name in calls if name not in (OURS, _COPY)}
            limit = (4, 2)[round_index] * min(peers.values(), default=0)
            calls = {name: call for name, call in calls.items() if peers.get(name, 0) <= limit}
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def peak_megabytes(call: Callable[[], Any]) -> float:
    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    if accelerator.MODULE:
        accelerator.MODULE.release_kept_memory()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused, and not counted
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    call()
    return (resident("VmHWM") - before) * 1024 / 1e6


def check_agreement(case: Case) -> None:
    ours = [_as_array(result, False) for result in case.contenders[OURS]()]
    for name, contender in case.contenders.items():
        is_channels_first = case.peers_are_channels_first and name != OURS
        for expected, result in zip(ours, contender(), strict=True):
            if not _is_close(_as_array(result, is_channels_first), expected):
                raise AssertionError(f"{case.name}: {name} disagrees with {OURS}")


def _as_array(result: Any, is_channels_first: bool) -> Any:
    if isinstance(result, Tensor):
        result = result.detach().to_dense()
        result = result.movedim(1, -1) if is_channels_first and result.ndim > 2 else result
    return np.asarray(result)


def _is_close(result: Any, expected: Any) -> bool:
    if result.shape != expected.shape:
        return False
    result, expected, block = result.reshape(-1), expected.reshape(-1), 2**16  # stays in the cache
    # Peers add long segments without blocks, so allow for their rounding.
    slack = 1e-2 * np.median(np.abs(expected[:block])) + 1e-6
    pairs = ((result[i : i + block], expected[i : i + block]) for i in range(0, result.size, block))
    return all(np.array_equal(*pair) or np.allclose(*pair, 1e-2, slack) for pair in pairs)


def runnable(contenders: dict[str, Contender]) -> dict[str, Contender]:
    """Those that torch has kernels for, in this dtype and mode."""
    found = {}
    for name, contender in contenders.items():
        try:
            contender()
        except RuntimeError as error:
            if name == OURS or isinstance(error, torch.AcceleratorError):
                raise
            print(f"left out {name}: {str(error).splitlines()[0][:100]}", file=sys.stderr)
        else:
            found[name] = contender
    return found


def compare(
    cases: Iterable[Case],
    rounds: int,
    duration: float = 0.02,
    *,
    check: Callable[[Case], None] = check_agreement,
    also_deterministic: bool = False,
) -> Iterator[Figure]:
    """A case that fails is named, and the others still run."""
    for case in cases:
        _report("running", case.name)
        try:
            check(case)
            figure = _measure(case, rounds, duration, also_deterministic)
        except (AssertionError, RuntimeError, ValueError, IndexError) as error:
            FAILED.append(case.name)
            traceback.print_exc()
            print("FAILED", case.name, error, sep="\t", file=sys.stderr, flush=True)
        else:
            _report("passed", case.name)
            yield figure


def _report(event: str, case: str) -> None:
    """For scripts/gpu-check, which says what was running if it cuts a run off."""
    if torch.cuda.is_initialized():
        print(event, case, sep="\t", file=sys.stderr, flush=True)


def _measure(case: Case, rounds: int, duration: float, also_deterministic: bool) -> Figure:
    calls: dict[str, Callable[[], object]] = dict(case.contenders)
    if case.bytes_moved > 100_000:  # or the call itself is all the time
        calls[_COPY] = functools.partial(Tensor.copy_, *_arrays_to_copy())
    times, scale = race(calls, rounds, duration), 1e3 / case.calls
    ours, over_floor, deterministic = times.pop(OURS), None, None
    if _COPY in times:
        copied = sum(array.nbytes for array in _arrays_to_copy())
        over_floor = ours / (times.pop(_COPY) * case.bytes_moved / copied)
    if also_deterministic:
        with _deterministic_mode():
            peers = runnable({name: case.contenders[name] for name in times})
            deterministic = min(race(peers, rounds, duration).values(), default=0) * scale or None
    peer = min(times, key=times.__getitem__)
    return Figure(
        case.name, ours * scale, peer, times[peer] * scale, "ms", over_floor, deterministic
    )


@functools.cache
def _arrays_to_copy() -> Tensors:
    """Larger than any cache."""
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    return torch.ones(2**25, device=device), torch.ones(2**25, device=device)


@contextlib.contextmanager
def _deterministic_mode() -> Iterator[None]:
    memory = torch.utils.deterministic
    fills, memory.fill_uninitialized_memory = memory.fill_uninitialized_memory, False  # it is slow
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        memory.fill_uninitialized_memory = fills

"""Checks the GPU benchmarks against the CPU, times them, and prints their tables."""

import contextlib
import statistics
import sys
import time
import traceback
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks import figures_cuda
from benchmarks.figures_cuda import Figure
from benchmarks.harness import OURS, Contender
from torch_tfops._core import native

WIDE_ROW_BYTES = 128
SLOW_SECONDS = 0.1  # a contender this slow is timed once
SAMPLE_SECONDS = 0.003  # which dwarfs the wait that ends a sample


class Trial(NamedTuple):
    name: str
    bytes_moved: int  # by reading each input and writing each output once; 0 if there is no floor
    contenders: dict[str, Contender]  # OURS, and the peers
    is_wide: bool = True  # so that its share of a copy's bandwidth counts
    calls: int = 1  # that one run of a contender makes; figures are for one call


class _OnCpu(TorchDispatchMode):
    """Hands each of our primitives to its CPU kernel, which the tests compare with TensorFlow.

    Torch's CUDA kernels are no reference: the gradient of a padded average pool is wrong in 2.11.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "tfops":
            return op(*args, **kwargs or {})
        found = op(*tree_map_only(Tensor, Tensor.cpu, args))
        return tree_map_only(Tensor, lambda out: out.to(args[0].device), found)


def _tell(event: str) -> None:
    """Progress stays out of the tables. scripts/gpu-check reads it."""
    print(event, file=sys.stderr, flush=True)


def check_against_cpu(ours: Contender) -> None:
    with _OnCpu():
        reference = ours()
    for position, pair in enumerate(zip(ours(), reference, strict=True)):
        found, expected = (result.detach().to_dense() for result in pair)
        tolerance = 2e-2 if expected.itemsize < 4 else 1e-4
        sizes = expected.abs()
        largest = sizes.where(sizes < 1e30, 0).max().item()  # less the fill of empty segments
        if not torch.allclose(found, expected, tolerance, tolerance * largest, equal_nan=True):
            raise AssertionError(f"result {position} differs from the CPU's")


@contextlib.contextmanager
def making(dtype: torch.dtype, options: Namespace) -> Iterator[None]:
    """Sets the dtype and device of new tensors. Nothing may be timed in here."""
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with torch.device(options.device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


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


def median_seconds(contenders: dict[str, Contender], options: Namespace) -> dict[str, float]:
    """Times runs of calls, which queue up as in a model. A peer that torch refuses is left out."""
    synchronize = torch.get_device_module(options.device).synchronize

    def seconds(name: str, calls: int = 1) -> float:
        contender = contenders[name]
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            contender()
        synchronize()
        return (time.perf_counter() - start) / calls

    once = {}
    for name in contenders:
        try:
            seconds(name)  # loads the kernels
        except RuntimeError as error:
            if name == OURS or isinstance(error, torch.AcceleratorError):
                raise
            _tell(f"left out {name}: {str(error).splitlines()[0][:100]}")
        else:
            once[name] = seconds(name)
    samples: dict[str, list[float]] = {name: [] for name in once if once[name] < SLOW_SECONDS}
    for _ in range(options.rounds):
        for name, times in samples.items():
            times.append(seconds(name, int(SAMPLE_SECONDS / once[name]) + 1))
    return once | {name: statistics.median(times) for name, times in samples.items()}


def measure(trial: Trial, options: Namespace) -> Figure:
    check_against_cpu(trial.contenders[OURS])
    source, target = torch.zeros(
        2, trial.bytes_moved // 16, dtype=torch.int64, device=options.device
    )
    copy = {"copy": lambda: [target.copy_(source)]} if trial.bytes_moved else {}
    peers = median_seconds(trial.contenders | copy, options)
    ours, copying = peers.pop(OURS), peers.pop("copy", None)
    with _deterministic_mode():
        steady = median_seconds({name: trial.contenders[name] for name in peers}, options)
    peer = min(peers, key=peers.__getitem__, default="none")
    return Figure(
        trial.name,
        ours * 1e3 / trial.calls,
        peer,
        peers[peer] / ours if peers else None,
        min(steady.values()) / ours if steady else None,
        copying and copying / ours,
        trial.is_wide,
    )


def parse_options(description: str | None, dtypes: list[str]) -> Namespace:
    parser = ArgumentParser(description=description)
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases whose name has TEXT")
    parser.add_argument("--other-shapes", action="store_true", help="in place of the core ones")
    parser.add_argument("--dtypes", nargs="+", default=dtypes)
    parser.add_argument("--scale", type=float, default=10, help="times the CPU's rows or batch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--record", type=Path, metavar="FILE", help="add the figures to FILE")
    options = parser.parse_args()
    if options.device == "cuda":
        if not (torch.cuda.is_available() and "cuda" in native.DEVICES):
            raise SystemExit("this benchmark needs a GPU, and a build with the CUDA kernels")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    return options


def main(
    title: str,
    trials: Callable[[torch.dtype, Namespace], Iterable[Trial]],
    dtypes: Iterable[str] = ("float32", "bfloat16"),
) -> None:
    """Prints a table for each dtype. A case that fails is named, and the others still run."""
    options, failures = parse_options(f"Times {title} on a GPU.", list(dtypes)), 0
    warnings.filterwarnings("ignore", "index_reduce|Sparse CSR")
    for dtype in options.dtypes:
        print(f"\n### {title}, {dtype}\n\n{figures_cuda.HEADER}", flush=True)
        figures = []
        for trial in trials(getattr(torch, dtype), options):
            case = f"{trial.name}, {dtype}"
            _tell(f"running\t{case}")
            try:
                figures.append(measure(trial, options))
            except (AssertionError, RuntimeError, ValueError, IndexError) as error:
                failures += 1
                traceback.print_exc()
                _tell(f"FAILED\t{case}\t{error}")
                continue
            _tell(f"passed\t{case}")
            print(figures[-1].row(), flush=True)
            if options.record:
                figures_cuda.record(options.record, title, figures[-1])
        print("", *figures_cuda.summary(figures), sep="\n", flush=True)
    if failures:
        raise SystemExit(f"{failures} of the cases failed")

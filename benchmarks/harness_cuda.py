"""The command line and the timing that the GPU benchmarks share."""

import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable

import torch

from benchmarks.harness import OURS, Case, Contender, race
from torch_tfops._core import native

TARGETS = {"torch": 1, "a copy": 0.7}
SLOW_SECONDS = 0.1  # a peer this slow is timed once


def waited_for(call: Contender, device: str) -> Callable[[], object]:
    synchronize = torch.get_device_module(device).synchronize
    return lambda: (call(), synchronize())


def median_seconds(contenders: dict[str, Contender], options: Namespace) -> dict[str, float]:
    """Leaves out the peers that torch's deterministic mode refuses."""
    once, quick = {}, {}
    for name, contender in contenders.items():
        call = waited_for(contender, options.device)
        try:
            call()
        except RuntimeError as error:
            if "does not have a deterministic implementation" in str(error):
                continue
            raise
        start = time.perf_counter()
        call()
        once[name] = time.perf_counter() - start
        if once[name] < SLOW_SECONDS:
            quick[name] = call
    return once | race(quick, options.rounds)


def parse_options(description: str | None) -> Namespace:
    parser = ArgumentParser(description=description)
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases whose name has TEXT")
    parser.add_argument("--other-shapes", action="store_true", help="in place of the core ones")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--scale", type=float, default=10, help="times the CPU's rows or batch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.device == "cuda":
        if not (torch.cuda.is_available() and "cuda" in native.DEVICES):
            raise SystemExit("this benchmark needs a GPU, and a build with the CUDA kernels")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    return options


def check_against_torch(case: Case) -> None:
    for ours, theirs in zip(case.contenders[OURS](), case.contenders["torch"](), strict=True):
        if (ours - theirs).abs().max() > 0.02 * theirs.abs().max():
            raise AssertionError(f"{case.name}: torch disagrees with {OURS}")


def report(cases: Callable[[torch.dtype, Namespace], Iterable[Case]], options: Namespace) -> None:
    """Prints a table for each dtype: our speed over torch's, and over a copy of as many bytes."""
    for name in options.dtypes:
        print(f"\n### {name}\n\n| case | ours, ms | ratio to torch | share of copy |")
        print("|---|--:|--:|--:|")
        ratios: dict[str, list[float]] = {rival: [] for rival in TARGETS}
        for case in cases(getattr(torch, name), options):
            times = median_seconds({**case.contenders, "a copy": _copy(case, options)}, options)
            for rival, values in ratios.items():
                values.append(times[rival] / times[OURS])
            ratio, share = (values[-1] for values in ratios.values())
            print(
                f"| {case.name} | {times[OURS] * 1e3:.3g} | {ratio:.2f} | {share:.0%} |", flush=True
            )
        print()
        for rival, values in ratios.items():
            if values:
                mean, target = statistics.geometric_mean(values), TARGETS[rival]
                print(
                    f"- Speed over {rival}: {mean:.2f} (target {target}), lowest {min(values):.2f}"
                )


def _copy(case: Case, options: Namespace) -> Contender:
    source, target = torch.zeros(
        2, case.bytes_moved // 16, dtype=torch.int64, device=options.device
    )
    return lambda: [target.copy_(source)]

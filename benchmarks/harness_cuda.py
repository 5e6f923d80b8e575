"""The command line and the timing that the GPU benchmarks share."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

import torch

from benchmarks.harness import Contender, race
from torch_tfops._core import native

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


def parse_options(description: str | None, arguments: list[str] | None) -> Namespace:
    parser = ArgumentParser(description=description)
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases whose name has TEXT")
    parser.add_argument("--other-shapes", action="store_true", help="in place of the core ones")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--scale", type=float, default=10, help="times the CPU's rows or batch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args(arguments)
    if options.device == "cuda":
        if not (torch.cuda.is_available() and "cuda" in native.DEVICES):
            raise SystemExit("this benchmark needs a GPU, and a build with the CUDA kernels")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    return options

import argparse
import importlib
import importlib.util
import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import figures, harness
from benchmarks.figures import Figure, Key
from benchmarks.harness import Options, Table
from torch_tfops._core import native

# Each module has a list, TABLES.
CPU_FAMILIES = {
    "everyday": "everyday.cpu",
    "compiled": "compiled.cpu",
    "segment": "segment.cpu",
    "segment_gather": "segment.gather_cpu",
    "embedding": "embedding.cpu",
    "pooling": "pooling.cpu",
    "batch_norm": "batch_norm.cpu",
    "elementwise": "elementwise.cpu",
    "image": "image.cpu",
    "parallel_for": "parallel_for.cpu",
    "loops": "loops.cpu",
    "pyg": "pyg.cpu",
    "backend": "backend.cpu",
    "convert": "convert.cpu",
    "scatter": "scatter.cpu",
}
CUDA_FAMILIES = {
    family: module.replace("cpu", "cuda")
    for family, module in CPU_FAMILIES.items()
    if importlib.util.find_spec(f"benchmarks.{module.replace('cpu', 'cuda')}")
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time torch_tfops beside its peers.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--family", nargs="+", choices=CPU_FAMILIES)
    parser.add_argument("--table", default="", metavar="REGEX", help="only titles that match")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases whose name has TEXT")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-jax", action="store_true", help="leave JAX out of everyday calls")
    parser.add_argument("--scale", type=float, default=10, help="a GPU's rows over the CPU's")
    parser.add_argument("--dry-run", action="store_true", help="run the GPU's cases on the CPU")
    parser.add_argument("--summarize", type=Path, metavar="FILE", help="only sum up a record")
    parser.add_argument(
        "--record",
        nargs="?",
        type=Path,
        const=figures.PATH,
        metavar="FILE",
        help="replace these cases' rows in FILE; by default docs/benchmarks.csv",
    )
    arguments = parser.parse_args()
    arguments.families = CUDA_FAMILIES if arguments.device == "cuda" else CPU_FAMILIES
    if missing := {*(arguments.family or ())} - {*arguments.families}:
        parser.error(f"there is no GPU benchmark for {', '.join(missing)}")
    if arguments.device == "cuda" and arguments.record == figures.PATH:
        parser.error("the manual's data file is for the CPU, so give --record another one")
    if arguments.device == "cuda" and not arguments.dry_run:
        if not (torch.cuda.is_available() and "cuda" in native.DEVICES):
            parser.error("--device cuda needs a GPU, and a build with the CUDA kernels")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    return arguments


def run(table: Table, options: Options) -> Iterator[Figure]:
    """Prints a Markdown table, each row as soon as it is measured."""
    found: list[Figure] = []
    for figure in table.measure(options):
        if not found:
            print(f"\n### {table.title}\n\n| case | ours | peer | theirs | ratio | over floor |")
            print("|---|--:|---|--:|--:|--:|")
        found.append(figure)
        over_floor = f"{figure.over_floor:.2f}" if figure.over_floor else ""
        print(
            f"| {figure.case} | {_amount(figure.ours, figure.unit)} | {figure.peer} "
            f"| {_amount(figure.theirs, figure.unit)} | {figure.ratio:.2f} | {over_floor} |",
            flush=True,
        )
        yield figure
    if found:
        print(f"\n{figures.summary(found)}" + f"\n- Target: {table.target}" * bool(table.target))


def summarize(path: Path) -> None:
    rows = figures.read(path)
    for heading, prefix in ("All segment ops", "segment"), ("All ops", ""):
        chosen = [figure for key, figure in rows.items() if key.family.startswith(prefix)]
        print(f"\n### {heading}\n\n{figures.summary(chosen)}")


def _amount(value: float, unit: str) -> str:
    return f"{value * 1e3:.4g} µs" if unit == "ms" and value < 1 else f"{value:.4g} {unit}"


def warm_up() -> None:
    """New threads share one core until the system has seen them busy, which slows a first case."""
    numbers, end = torch.ones(2**22), time.perf_counter() + 1.5
    while time.perf_counter() < end:
        numbers.sum()


def main() -> None:
    arguments = parse_arguments()
    if arguments.summarize:
        return summarize(arguments.summarize)
    device = "cpu" if arguments.dry_run else arguments.device
    options = Options(arguments.k, arguments.rounds, not arguments.no_jax, device, arguments.scale)
    # TensorFlow reads these when it is imported.
    os.environ.update(TF_ENABLE_ONEDNN_OPTS="1", TF_CPP_MIN_LOG_LEVEL="2")
    warnings.filterwarnings("ignore", "index_reduce|Sparse")
    if arguments.device == "cpu":
        warm_up()
    for family in arguments.family or arguments.families:
        start, measured = time.perf_counter(), {}
        whole_family = None if arguments.k or arguments.table else family
        for table in importlib.import_module(f"benchmarks.{arguments.families[family]}").TABLES:
            is_wanted = re.search(arguments.table, table.title, re.IGNORECASE)
            for figure in run(table, options) if is_wanted else ():
                measured[Key(family, table.title, figure.case)] = figure
                if arguments.record:  # at once, in case the run is cut off
                    figures.record(arguments.record, measured, None, list(CPU_FAMILIES))
        print(f"\n{family} took {time.perf_counter() - start:.0f} s.")
        if arguments.record:
            figures.record(arguments.record, measured, whole_family, list(CPU_FAMILIES))
    if harness.FAILED:
        raise SystemExit(f"{len(harness.FAILED)} of the cases failed")


if __name__ == "__main__":
    main()

import argparse
import importlib
import os
import re
import statistics
import time
import warnings
from pathlib import Path

import torch

from benchmarks import figures
from benchmarks.figures import Figure, Key
from benchmarks.harness import Options, Table

# Each module has a list, TABLES.
FAMILIES = {
    "everyday": "everyday.cpu",
    "compiled": "compiled.cpu",
    "segment": "segment.cpu",
    "segment_gather": "segment.gather_cpu",
    "embedding": "embedding.cpu",
    "pooling": "pooling.cpu",
    "batch_norm": "batch_norm.cpu",
    "elementwise": "elementwise.cpu",
    "parallel_for": "parallel_for.cpu",
    "tensor_array": "tensor_array.cpu",
    "pyg": "pyg.cpu",
    "convert": "convert.cpu",
    "scatter": "scatter.cpu",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time torch_tfops beside its peers.")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--table", default="", metavar="REGEX", help="only titles that match")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases whose name has TEXT")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-jax", action="store_true", help="leave JAX out of everyday calls")
    parser.add_argument(
        "--record",
        nargs="?",
        type=Path,
        const=figures.PATH,
        metavar="FILE",
        help="replace these cases' rows in FILE; by default docs/benchmarks.csv",
    )
    return parser.parse_args()


def run(table: Table, options: Options) -> list[Figure]:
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
    if ratios := [figure.ratio for figure in found]:
        target = f" Target: {table.target}." if table.target else ""
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean {mean:.2f}, lowest {min(ratios):.2f}.{target}")
    return found


def _amount(value: float, unit: str) -> str:
    return f"{value * 1e3:.4g} µs" if unit == "ms" and value < 1 else f"{value:.4g} {unit}"


def warm_up() -> None:
    """New threads share one core until the system has seen them busy, which slows a first case."""
    numbers, end = torch.ones(2**22), time.perf_counter() + 1.5
    while time.perf_counter() < end:
        numbers.sum()


def main() -> None:
    arguments = parse_arguments()
    options = Options(arguments.k, arguments.rounds, not arguments.no_jax)
    # TensorFlow reads these when it is imported.
    os.environ.update(TF_ENABLE_ONEDNN_OPTS="1", TF_CPP_MIN_LOG_LEVEL="2")
    warnings.filterwarnings("ignore", "index_reduce|Sparse")
    warm_up()
    for family in arguments.family:
        start = time.perf_counter()
        measured = {
            Key(family, table.title, figure.case): figure
            for table in importlib.import_module(f"benchmarks.{FAMILIES[family]}").TABLES
            if re.search(arguments.table, table.title, re.IGNORECASE)
            for figure in run(table, options)
        }
        print(f"\n{family} took {time.perf_counter() - start:.0f} s.")
        if arguments.record:
            whole_family = None if arguments.k or arguments.table else family
            figures.record(arguments.record, measured, whole_family, list(FAMILIES))


main()

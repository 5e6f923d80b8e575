"""Times the sparse and sorted reductions, softmax and message passing on the CPU."""

import functools
from collections.abc import Callable, Iterator

import jax
import tensorflow as tf
import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.figures import Figure
from benchmarks.harness import run_torch
from benchmarks.peers_jax import run_jax
from benchmarks.peers_tensorflow import run_tensorflow
from benchmarks.segment.gather_workloads import GRAPH, OTHER_GRAPH, OTHER_SPARSE, SPARSE, Problem
from benchmarks.segment.statistics_workloads import STATISTICS


def cases(makers: dict[str, Callable[[], Problem]], wanted: str) -> Iterator[harness.Case]:
    for name, make in makers.items():
        for backward in False, True:
            if wanted not in (title := name + ", backward" * backward):
                continue
            torch.manual_seed(0)
            problem = make()
            inputs, constants = problem.inputs, problem.constants
            out = problem.spellings[harness.OURS](*inputs)
            grad = torch.randn_like(out) if backward else None
            found = {key: run_torch(call, inputs, grad) for key, call in problem.spellings.items()}
            if problem.tensorflow:
                found["TensorFlow"] = run_tensorflow(
                    functools.partial(problem.tensorflow, tf), inputs, constants, grad
                )
            if problem.jax:
                found["JAX"] = run_jax(functools.partial(problem.jax, jax), inputs, constants, grad)
            moved = sum(tensor.nbytes for tensor in (*inputs, *constants, out))
            yield harness.Case(title, moved * (1 + backward), found)


def peak_memory(options: harness.Options) -> Iterator[Figure]:
    name, make = list(GRAPH.items())[-1]
    if options.wanted in (name := f"{name}, backward"):
        problem = make()
        grad: Tensor = torch.randn_like(problem.inputs[0])
        peaks = {
            key: harness.peak_megabytes(run_torch(call, problem.inputs, grad))
            for key, call in problem.spellings.items()
        }
        ours = peaks.pop(harness.OURS)
        for peer, theirs in peaks.items():
            yield Figure(f"{name}, beside {peer}", ours, peer, theirs, "MB")


TABLES = [
    *(
        harness.table_of(title, functools.partial(cases, makers), f"{target}, and no case slower")
        for title, makers, target in [
            ("Sparse reductions", SPARSE, 2.3),
            ("Sparse reductions: other shapes", OTHER_SPARSE, 2.3),
            ("Sorted, softmax, messages", GRAPH, 2),
            ("Sorted, softmax, messages: other shapes", OTHER_GRAPH, 2),
            ("Statistics and broadcast weights", STATISTICS, 2),
        ]
    ),
    harness.Table("Peak memory of message passing", peak_memory),
]

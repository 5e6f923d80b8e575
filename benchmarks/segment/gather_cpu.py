"""Times the sparse and sorted reductions, softmax and message passing on the CPU."""

import functools
from collections.abc import Callable, Iterator

import jax
import tensorflow as tf
import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import run_torch
from benchmarks.peers import run_jax, run_tensorflow
from benchmarks.segment.gather_workloads import GRAPH, OTHER_SHAPES, SPARSE, Problem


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


def report_memory() -> None:
    name, make = list(GRAPH.items())[-1]
    problem = make()
    grad: Tensor = torch.randn_like(problem.inputs[0])
    print(f"\n### Peak memory of {name}, with backward\n")
    for key, call in problem.spellings.items():
        print(f"- {key}: {harness.peak_megabytes(run_torch(call, problem.inputs, grad)):.0f} MB")


def run(wanted: str, rounds: int) -> None:
    harness.report("Sparse reductions", cases(SPARSE, wanted), rounds)
    harness.report("Sorted, softmax and message passing", cases(GRAPH, wanted), rounds)
    harness.report("Sorted and sparse: other shapes", cases(OTHER_SHAPES, wanted), rounds)
    if wanted in "memory":
        report_memory()

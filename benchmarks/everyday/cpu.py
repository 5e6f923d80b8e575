"""Times small calls and small models, where the cost of a call decides. TensorFlow is no peer."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import figures, harness
from benchmarks.everyday import steps
from benchmarks.everyday.calls import CHANGING, CORE, OTHER_SHAPES, Call
from benchmarks.figures import Figure
from benchmarks.harness import OURS, Case, Contender, Options, Table

DOZEN = 12
CHANGING_SIZES = 8 * DOZEN
SAMPLE_SECONDS = 0.002
FORWARD = "Everyday calls, forward"


def _as_given_to(way: str, call: Call, tensor: Tensor) -> Tensor:
    is_viewed = way != OURS and call.peers_are_channels_first and tensor.ndim > 2
    return (tensor.movedim(-1, 1) if is_viewed else tensor).detach()


def forward(way: str, calls: list[Call]) -> Contender:
    work = [
        (call.spellings[way], [_as_given_to(way, call, x) for x in call.inputs]) for call in calls
    ]
    if len(work) == 1:
        return harness.run_torch(*work[0], None)
    return lambda: [function(*inputs) for function, inputs in work]


def training(way: str, calls: list[Call], grads: list[Tensor]) -> Contender:
    """One backward pass for all the calls, as in a model. Each has its own leaves."""
    work = [
        (call.spellings[way], [_as_given_to(way, call, x).requires_grad_() for x in call.inputs])
        for call in calls
    ]
    leaves = tuple(leaf for _, inputs in work for leaf in inputs)
    upstream = tuple(map(partial(_as_given_to, way), calls, grads))
    # `torch.autograd.grad` would check each result in Python, which a model's calls are spared.
    backward = torch.autograd.Variable._execution_engine.run_backward

    def run() -> tuple[Tensor, ...]:
        results = tuple([function(*inputs) for function, inputs in work])
        return results + backward(results, upstream, False, False, leaves, False, False)

    return run


def as_case(name: str, calls: list[Call], backward: bool, with_jax: bool) -> Case:
    first = calls[0]
    if backward:
        grads = [torch.randn_like(call.spellings[OURS](*call.inputs)) for call in calls]
        if len(calls) == 1:
            calls, grads = calls * DOZEN, grads * DOZEN
        contenders = {way: training(way, calls, grads) for way in first.spellings}
    else:
        contenders = {way: forward(way, calls) for way in first.spellings}
        if first.in_jax and with_jax and (jax := harness.if_installed("jax")):
            from benchmarks.peers_jax import run_jax

            in_jax = partial(first.in_jax, jax)
            contenders["JAX"] = run_jax(in_jax, first.inputs, first.constants, None)
    return Case(name, 0, contenders, len(calls), first.peers_are_channels_first)


def measure_calls(
    fixed: dict[str, Callable[[], Call]],
    changing: dict[str, Callable[[int], Call]],
    backward: bool,
    options: Options,
) -> Iterator[Figure]:
    for name in fixed | changing:
        if options.wanted in name:
            torch.manual_seed(0)
            sizes = torch.randperm(CHANGING_SIZES).tolist()
            calls = [fixed[name]()] if name in fixed else [*map(changing[name], sizes)]
            case = as_case(name, calls, backward, options.with_jax)
            yield from harness.compare([case], options.rounds, SAMPLE_SECONDS)


def measure_without_accelerator(options: Options) -> Iterator[Figure]:
    """In another process, since the package reads the switch when it is imported."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.csv")
        arguments = [f"--table=^{FORWARD}$", f"--rounds={options.rounds}", "-k", options.wanted]
        arguments += [
            "--family=everyday",
            f"--record={path}",
            *["--no-jax"] * (not options.with_jax),
        ]
        subprocess.run(
            [sys.executable, "-m", "benchmarks", *arguments],
            env=os.environ | {"TFOPS_ACCELERATOR": "0"},
            cwd=Path(__file__).parents[2],
            stdout=subprocess.DEVNULL,
            check=True,
        )
        yield from figures.read(path).values()


_TARGET = "1.3; no segment, pooling or batch norm case under 1, and no elementwise case under 0.6"
TABLES = [
    *(
        Table(title + shapes, partial(measure_calls, *cases, backward), _TARGET)
        for title, backward in [(FORWARD, False), ("Everyday calls, with backward", True)]
        for shapes, cases in [("", (CORE, {})), (figures.OTHER_SHAPES, (OTHER_SHAPES, CHANGING))]
    ),
    Table("Everyday calls, no accelerator", measure_without_accelerator, "1.0"),
    harness.table_of("Whole small steps", steps.cases, "no case slower"),
]

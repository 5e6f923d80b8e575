"""Times pooling on a GPU, beside torch's own ops and a copy."""

import statistics
from argparse import Namespace

import torch

from benchmarks.harness import OURS, race
from benchmarks.harness_cuda import parse_options, waited_for
from benchmarks.pooling_workloads import (
    CORE,
    OTHER_SHAPES,
    Workload,
    make_inputs,
    named_passes,
    torch_contenders,
)


def measure(
    name: str, workload: Workload, dtype: torch.dtype, backward: bool, options: Namespace
) -> tuple[float, float]:
    """Returns our speed over torch's, and over that of a copy."""
    with torch.device(options.device):
        input, grad, moved = make_inputs(workload, backward, dtype)
    contenders = torch_contenders(workload, input, grad)
    # In float32, because torch may round every step of a bfloat16 sum.
    wide = torch_contenders(workload, input.float(), None if grad is None else grad.float())
    for result, expected in zip(contenders[OURS](), wide["torch"](), strict=True):
        if not torch.allclose(result.float(), expected, rtol=1e-2, atol=1e-3):
            raise AssertionError(f"{name}: torch disagrees with {OURS}")
    del wide

    source = input.new_zeros(moved // 2, dtype=torch.uint8)  # copying it moves as many bytes
    target = torch.empty_like(source)
    contenders["copy"] = lambda: [target.copy_(source)]
    calls = {key: waited_for(call, options.device) for key, call in contenders.items()}
    times = race(calls, options.rounds)
    ratio, share = times["torch"] / times[OURS], times["copy"] / times[OURS]
    print(f"| {name} | {times[OURS] * 1e3:.3g} | {ratio:.2f} | {share:.0%} |", flush=True)
    return ratio, share


def report(workloads: list[Workload], dtype: torch.dtype, options: Namespace) -> None:
    print(
        f"\n### {dtype}\n\n| case | ours, ms | ratio to torch | share of copy |\n|---|--:|--:|--:|"
    )
    scaled = [
        workload._replace(
            shape=(max(int(workload.shape[0] * options.scale), 1), *workload.shape[1:])
        )
        for workload in workloads
    ]
    results = [
        measure(name, workload, dtype, backward, options)
        for name, workload, backward in named_passes(scaled, options.k)
    ]
    print()
    targets = ("torch", 1), ("a copy", 0.7)
    for (what, target), values in zip(targets, zip(*results, strict=True), strict=False):
        mean = statistics.geometric_mean(values)
        print(f"- Speed over {what}: {mean:.2f} (target {target}), lowest {min(values):.2f}")


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(__doc__, arguments)
    for name in options.dtypes:
        report(OTHER_SHAPES if options.other_shapes else CORE, getattr(torch, name), options)


if __name__ == "__main__":
    main()

"""Times fused batch norm on a GPU, beside torch's own and a copy of as many bytes."""

import statistics
from argparse import Namespace

import torch

from benchmarks.batch_norm_workloads import (
    CORE,
    OTHER_SHAPES,
    Inputs,
    Workload,
    named_inputs,
    torch_contenders,
)
from benchmarks.harness import OURS
from benchmarks.harness_cuda import median_seconds, parse_options

TARGET_SHARE_OF_COPY = 0.7


def measure(
    name: str, workload: Workload, inputs: Inputs, options: Namespace
) -> tuple[float, float]:
    """Returns our speed over torch's, and over a copy's."""
    contenders = torch_contenders(workload, inputs)
    for ours, theirs in zip(contenders[OURS](), contenders["torch"](), strict=True):
        if (ours - theirs).abs().max() > 0.02 * theirs.abs().max():
            raise AssertionError(f"{name}: torch disagrees with {OURS}")

    source = inputs.x.new_zeros(inputs.bytes_moved // 16, dtype=torch.int64)
    target = torch.empty_like(source)
    times = median_seconds({**contenders, "copy": lambda: [target.copy_(source)]}, options)
    ratio, share = times["torch"] / times[OURS], times["copy"] / times[OURS]
    print(f"| {name} | {times[OURS] * 1e3:.3g} | {ratio:.2f} | {share:.0%} |", flush=True)
    return ratio, share


def report(dtype: torch.dtype, options: Namespace) -> None:
    workloads = [
        Workload((max(1, round(shape[0] * options.scale)), *shape[1:]), data_format)
        for shape, data_format in (OTHER_SHAPES if options.other_shapes else CORE)
    ]
    print(
        f"\n### {dtype}\n\n| case | ours, ms | ratio to torch | share of copy |\n|---|--:|--:|--:|"
    )
    cases = named_inputs(workloads, options.k, dtype, options.device)
    results = [measure(*case, options) for case in cases]
    print()
    rivals = "torch", f"a copy (target {TARGET_SHARE_OF_COPY})"
    for rival, values in zip(rivals, zip(*results, strict=True), strict=False):
        mean = statistics.geometric_mean(values)
        print(f"- Speed over {rival}: {mean:.2f}, lowest {min(values):.2f}")


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(__doc__, arguments)
    for name in options.dtypes:
        report(getattr(torch, name), options)


if __name__ == "__main__":
    main()

"""Times the unsorted segment reductions on a GPU, beside torch's own spellings."""

import contextlib
import statistics
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import OURS, Contender
from benchmarks.harness_cuda import median_seconds, parse_options
from benchmarks.segment.torch_peers import torch_contenders
from benchmarks.segment.workloads import CORE, OTHER_SHAPES, Workload, make_inputs

WIDE_ROW_BYTES = 128


class Result(NamedTuple):
    ratio: float
    deterministic_ratio: float | None  # torch has no deterministic product
    share_of_copy: float
    is_wide: bool


@contextlib.contextmanager
def deterministic_mode() -> Iterator[None]:
    torch.utils.deterministic.fill_uninitialized_memory = False  # which would slow the peers
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def check_agreement(
    name: str, ours: Contender, workload: Workload, data: Tensor, ids: Tensor, grad: Tensor | None
) -> None:
    """Compares with torch in float32, because its atomics would round every step in bfloat16."""
    wide_grad = None if grad is None else grad.float()
    peers = torch_contenders(workload.reduction, data.float(), ids, workload.segments, wide_grad)
    for result, expected in zip(ours(), peers["scatter_reduce_"](), strict=True):
        scale = expected.flatten()[:100_000].abs().median().item()
        if not torch.allclose(result.float(), expected, rtol=1e-2, atol=1e-2 * scale):
            raise AssertionError(f"{name}: torch disagrees with {OURS}")


def measure(
    name: str, workload: Workload, dtype: torch.dtype, backward: bool, options: Namespace
) -> Result:
    with torch.device(options.device):
        data, ids = make_inputs(workload)
        data = data.to(dtype)
        grad = torch.randn(workload.segments, *data.shape[1:], dtype=dtype)
    moved = data.nbytes + ids.nbytes + grad.nbytes
    if backward:  # a nonlinear reduction also reads its input and result again
        moved += moved + (data.nbytes + grad.nbytes) * (workload.reduction in ("max", "prod"))
    upstream = grad if backward else None
    contenders = torch_contenders(workload.reduction, data, ids, workload.segments, upstream)
    check_agreement(name, contenders[OURS], workload, data, ids, upstream)

    source = ids.new_zeros(moved // 16)  # copying it moves as many bytes
    target = torch.empty_like(source)
    times = median_seconds({**contenders, "copy": lambda: [target.copy_(source)]}, options)
    ours, copy = times.pop(OURS), times.pop("copy")
    peer = min(times, key=times.__getitem__)
    with deterministic_mode():
        steady = median_seconds({key: contenders[key] for key in times}, options)
    steady_ratio = min(steady.values()) / ours if steady else None
    print(
        f"| {name} | {ours * 1e3:.3g} | {peer} | {times[peer] / ours:.2f} "
        f"| {f'{steady_ratio:.2f}' if steady_ratio else 'none'} | {copy / ours:.0%} |",
        flush=True,
    )
    is_wide = workload.width * dtype.itemsize >= WIDE_ROW_BYTES
    return Result(times[peer] / ours, steady_ratio, copy / ours, is_wide)


def report(workloads: list[Workload], dtype: torch.dtype, options: Namespace) -> None:
    print(f"\n### {dtype}\n")
    print("| case | ours, ms | fastest peer | ratio | ratio to deterministic | share of copy |")
    print("|---|--:|---|--:|--:|--:|")
    results = []
    for workload in workloads:
        workload = workload._replace(rows=int(workload.rows * options.scale))
        reduction, rows, width, segments, kind, with_backward = workload
        for backward in (False, True) if with_backward else (False,):
            name = f"{reduction} {rows}x{width} into {segments}, {kind}" + ", backward" * backward
            if options.k in name:
                results.append(measure(name, workload, dtype, backward, options))
    print()
    for what, target, values in [
        ("the fastest peer", 1.5, [result.ratio for result in results]),
        ("deterministic mode", 3, [result.deterministic_ratio for result in results]),
        ("a copy, on wide rows", 0.7, [r.share_of_copy for r in results if r.is_wide]),
    ]:
        if known := [value for value in values if value]:
            mean = statistics.geometric_mean(known)
            print(f"- Speed over {what}: {mean:.2f} (target {target}), lowest {min(known):.2f}")


def main() -> None:
    options = parse_options(__doc__)
    warnings.filterwarnings("ignore", "index_reduce")
    for name in options.dtypes:
        report(OTHER_SHAPES if options.other_shapes else CORE, getattr(torch, name), options)


if __name__ == "__main__":
    main()

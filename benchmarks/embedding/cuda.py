"""Times `EmbeddingBag`'s lookup on a GPU beside torch's, alone and with the table's gradient."""

import functools
from collections.abc import Iterator

import torch

import torch_tfops as tfops
from benchmarks.embedding.cpu import Workload
from benchmarks.harness import OURS, Case, Options, run_torch
from benchmarks.on_gpu import making, tables

FUNCTIONS = {OURS: tfops.embedding_bag, "torch": torch.nn.functional.embedding_bag}
WORKLOADS = [
    Workload(None),
    Workload(None, "mean", skewed=True, sparse=False),
    Workload(None, weighted=True, width=32),
    Workload(None, "max", sparse=False),
]


def cases(dtype: torch.dtype, is_other: bool, options: Options) -> Iterator[Case]:
    bags = 256 if is_other else int(1_600 * options.scale) + 1
    for workload in (each._replace(rows=int(100_000 * options.scale)) for each in WORKLOADS):
        for suffix in "", f", {'sparse' if workload.sparse else 'dense'} gradient":
            if options.wanted not in (name := workload.name(bags) + suffix):
                continue
            with making(dtype, options):
                table = torch.randn(workload.rows, workload.width)
                input, offsets, weights = workload.batch(bags)
                grad = torch.randn(bags, workload.width) if suffix else None
            given = {"offsets": offsets, "per_sample_weights": weights}
            given |= {"mode": workload.mode, "sparse": workload.sparse}
            ways = {key: functools.partial(way, input, **given) for key, way in FUNCTIONS.items()}
            yield Case(name, 0, {key: run_torch(way, (table,), grad) for key, way in ways.items()})


TABLES = tables("Embedding bags", cases)

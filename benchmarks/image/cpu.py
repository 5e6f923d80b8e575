"""Times `image.resize` beside TensorFlow, and beside torch where its numbers are TensorFlow's."""

from collections.abc import Iterator
from functools import partial

import tensorflow as tf
import torch
from torch import Tensor
from torch.nn import functional

import torch_tfops as tfops
from benchmarks import harness
from benchmarks.peers_tensorflow import run_tensorflow

IN_TORCH = {"bilinear": "bilinear", "nearest": "nearest-exact"}  # its bicubic is another filter
# The shape, the new size, and the methods.
WORKLOADS = {
    "photographs down": ((8, 720, 1280, 3), (224, 224), ("bilinear", "bicubic")),
    "photographs up": ((4, 200, 300, 3), (800, 1200), ("bilinear", "bicubic")),
    "feature maps up": ((8, 48, 48, 64), (96, 96), ("bilinear", "nearest")),
    "masks up": ((10, 256, 256, 1), (1024, 1024), ("nearest", "bicubic")),
}


def _in_torch(x: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    return functional.interpolate(x.movedim(3, 1), size, mode=mode).movedim(1, 3)


def cases(wanted: str) -> Iterator[harness.Case]:
    for title, (shape, size, methods) in WORKLOADS.items():
        for method in methods:
            name = f"{title}, {'x'.join(map(str, shape))} to {size[0]}x{size[1]}, {method}"
            if wanted not in name:
                continue
            images, options = (torch.rand(shape),), {"size": size, "method": method}
            contenders = {
                harness.OURS: harness.run_torch(
                    partial(tfops.image.resize, **options), images, None
                ),
                "TensorFlow": run_tensorflow(partial(tf.image.resize, **options), images, (), None),
            }
            if method in IN_TORCH:
                in_torch = partial(_in_torch, size=size, mode=IN_TORCH[method])
                contenders["torch"] = harness.run_torch(in_torch, images, None)
            yield harness.Case(name, 0, contenders)


TABLES = [harness.table_of("Resizing", cases, "1.2, and no case slower")]

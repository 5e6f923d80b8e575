"""The graph ops that we convert, filed by topic. `registry.py` explains an entry."""

from torch_tfops.convert._table import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    audio,
    augmentation,
    cells,
    checks,
    creation,
    ctc,
    cudnn,
    detection,
    images,
    indexing,
    linalg,
    lists,
    lookup,
    morphology,
    normalization,
    quantization,
    random,
    recurrent,
    reductions,
    searching,
    segments,
    shapes,
    slicing,
    sparse,
    state,
    superseded,
    windows,
)
from torch_tfops.convert._table.registry import TABLE

__all__ = ["TABLE"]

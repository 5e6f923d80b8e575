"""TensorFlow's strides, padding and data formats, for every family that has them."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

from torch_tfops._core.arguments import Sizes, as_items, as_sizes, as_text
from torch_tfops._torch.tracing import larger

Padding = str | Sequence[Sizes] | npt.NDArray[np.integer[Any]] | Tensor

FORMATS = {3: ("NWC", "NCW"), 4: ("NHWC", "NCHW"), 5: ("NDHWC", "NCDHW")}


def as_steps(op: str, name: str, value: Sizes | None) -> list[Any]:
    return [1] if value is None else as_sizes(op, name, value)


def as_padding(op: str, padding: Padding) -> tuple[str, list[Any]]:
    """Returns the kind of padding, and its numbers in one list if it is explicit."""
    if isinstance(padding, str):
        return padding, []
    pairs = [as_sizes(op, "padding", pair) for pair in as_items(padding) or ()]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"{op}: padding must be 'SAME', 'VALID' or a [before, after] pair for each dimension, "
            f"got {reprlib.repr(padding)}"
        )
    return "EXPLICIT", [pad for pair in pairs for pad in pair]


def as_format(op: str, data_format: str | None) -> str | None:
    return None if data_format is None else as_text(op, "data_format", data_format)


def channel_dim(op: str, data_format: str | None, rank: int, any_rank: bool = False) -> int:
    """With `any_rank`, a format's name need not have a letter for each dimension."""
    name = "CHANNELS_LAST" if data_format is None else data_format.upper()
    for last, first in ("CHANNELS_LAST", "CHANNELS_FIRST"), *FORMATS.values():
        if name in (last, first) and (any_rank or len(name) == rank or "_" in name):
            return 1 if name == first else rank - 1
    last, first = FORMATS.get(rank, FORMATS[4])
    raise ValueError(
        f"{op}: data_format must be {last!r} or {first!r} for {rank} dimensions, "
        f"got {data_format!r}"
    )


def per_dimension(op: str, name: str, values: Sequence[int], rank: int, channels: int) -> list[int]:
    values = list(values)
    for value in values:
        if value < 1:
            raise ValueError(f"{op}: {name} must be positive, got {values}")
    if len(values) == rank:
        if values[0] != 1:
            raise ValueError(f"{op}: {name} must be 1 for the batch, got {values}")
        return values
    if len(values) == 1:
        values *= rank - 2
    elif len(values) != rank - 2:
        lengths = "1 or 3" if rank == 3 else f"1, {rank - 2} or {rank}"
        raise ValueError(f"{op}: {name} must have {lengths} numbers, got {values}")
    return [1, 1, *values] if channels == 1 else [1, *values, 1]


def fixed_pads(op: str, padding: str, explicit: Sequence[int], rank: int) -> list[int] | None:
    """The padding before and after each dimension, or None for SAME, which depends on the sizes."""
    kind, pads = padding.upper(), list(explicit)
    if kind == "EXPLICIT":
        if len(pads) != 2 * rank:
            raise ValueError(
                f"{op}: explicit padding must have a pair for each of the {rank} dimensions, "
                f"got {in_pairs(pads)}"
            )
        return pads
    if kind not in ("SAME", "VALID"):
        raise ValueError(f"{op}: padding must be 'SAME', 'VALID' or explicit, got {padding!r}")
    if pads:
        raise ValueError(f"{op}: explicit_paddings needs padding='EXPLICIT', got {kind!r}")
    return None if kind == "SAME" else [0] * (2 * rank)


def in_pairs(pads: list[int]) -> list[list[int]]:
    return [pads[index : index + 2] for index in range(0, len(pads), 2)]


def same_pad_before(size: int, extent: int, stride: int) -> int:
    """The smaller half of the padding that gives `ceil(size / stride)` windows."""
    return larger(extent - 1 - (size + stride - 1) % stride, 0) // 2


def exact_steps(steps: Any) -> tuple[int, ...]:
    """Empty unless they are ints, since 2.0 and True would be equal keys."""
    if type(steps) is int:
        return (steps,)
    return tuple(steps) if type(steps) in (list, tuple) and {*map(type, steps)} == {int} else ()

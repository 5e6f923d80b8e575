"""Turns the arguments of the pooling functions into what their ops' schemas take."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

from torch_tfops._core.arguments import Sizes, as_items, as_sizes, as_text

Padding = str | Sequence[Sizes] | npt.NDArray[np.integer[Any]] | Tensor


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


def as_window(
    op: str, ksize: Sizes | None, strides: Sizes | None, padding: Padding, data_format: str | None
) -> tuple[tuple[Any, ...], list[Any]]:
    """Returns those four arguments in order, and `explicit_paddings`."""
    kind, pads = as_padding(op, padding)
    steps = as_steps(op, "ksize", ksize), as_steps(op, "strides", strides)
    return (*steps, kind, as_format(op, data_format)), pads

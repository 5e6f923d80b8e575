"""Turns the arguments of the pooling functions into what their ops' schemas take."""

from typing import Any

from torch_tfops._core.arguments import Sizes
from torch_tfops._core.windows import Padding, as_format, as_padding, as_steps


def as_window(
    op: str, ksize: Sizes | None, strides: Sizes | None, padding: Padding, data_format: str | None
) -> tuple[tuple[Any, ...], list[Any]]:
    """Returns those four arguments in order, and `explicit_paddings`."""
    kind, pads = as_padding(op, padding)
    steps = as_steps(op, "ksize", ksize), as_steps(op, "strides", strides)
    return (*steps, kind, as_format(op, data_format)), pads

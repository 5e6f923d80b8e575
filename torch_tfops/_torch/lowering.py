"""Swaps primitives for torch's own ops as a graph is functionalised: to fuse them, or to lower it.

That happens below autograd and vmap, so their rules have been applied by then.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from torch_tfops._torch import lazy

_KEEPS_GRADIENTS: ContextVar[bool | None] = ContextVar("keeps_gradients", default=None)


def is_lowering() -> bool:
    """Whether the caller is being traced into a program that must do without this package."""
    return _KEEPS_GRADIENTS.get() is not None or _is_exporting_to_onnx()


def keeps_gradients() -> bool:
    """Whether that program's gradients, which torch's own rules will give, must be ours."""
    return bool(_KEEPS_GRADIENTS.get())


@contextlib.contextmanager
def lowering(differentiable: bool) -> Iterator[None]:
    token = _KEEPS_GRADIENTS.set(differentiable)
    try:
        yield
    finally:
        _KEEPS_GRADIENTS.reset(token)


def swap_in_graphs(
    op: Any,
    lowered: Callable[..., Any],
    fused: Callable[..., Any] | None,
    library: torch.library.Library,
) -> None:
    """Replaces `op` by `lowered` for `export.lower` and ONNX, and by `fused` in compiled graphs."""

    def swap(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # A DTensor goes to its rule first, which calls the op again on its local part.
        if not any(hasattr(x, "__tensor_flatten__") for x in args):
            if is_lowering():
                with mode:
                    return lowered(*args, **kwargs)
            # An exported program may yet be differentiated, which takes the op's own rules.
            if fused is not None and not torch.compiler.is_exporting():
                with mode:
                    return fused(*args, **kwargs)
        return mode.__torch_dispatch__(op, types, args, kwargs)

    with contextlib.suppress(lazy.MissingNameError):  # the op then stays, and is right
        torch.library.register_torch_dispatch(op, lazy.FunctionalTensorMode, swap, lib=library)


def _is_exporting_to_onnx() -> bool:
    is_possible = "torch.onnx" in sys.modules and torch.compiler.is_exporting()
    return is_possible and torch.onnx.is_in_onnx_export()

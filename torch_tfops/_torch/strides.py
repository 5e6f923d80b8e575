"""Keeps Inductor from transposing channels-last images, in graphs that hold our convolutions."""

import weakref
from typing import Any

import torch

from torch_tfops._torch import lazy, patches, rewriting
from torch_tfops._torch.tracing import dynamo_output, run_while_tracing

# A compilation has one shape environment, from Dynamo to the backward graph.
_CHANNELS_LAST: weakref.WeakSet[Any] = weakref.WeakSet()


@run_while_tracing
def keep_layouts(is_channels_last: bool) -> None:
    if (output := dynamo_output()) is not None:
        rewriting.notice_convolution(output.shape_env)
        if is_channels_last and not (_prefer_no_layout() or _lower_as_traced()):
            _CHANNELS_LAST.add(output.shape_env)


@patches.wraps("image layouts")
def _prefer_no_layout(guess: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor takes dimension 1 for the channels, and transposes each stored NHWC tensor."""
    is_ours = graph.sizevars.shape_env in _CHANNELS_LAST
    return () if is_ours else guess(graph, *args, **kwargs)


@patches.wraps("convolution backward")
def _lower_as_traced(lower: Any, *args: Any, **kwargs: Any) -> Any:
    """Without its layout pass, torch 2.13 would give the images the order of the filters."""
    graph, op = lazy.V.graph, torch.ops.aten.convolution_backward.default
    if graph.sizevars.shape_env in _CHANNELS_LAST and not graph.layout_opt:
        lower = lazy.fallback_handler(op, add_to_fallback_set=False)
    return lower(*args, **kwargs)


@run_while_tracing
def mend_traced_graph() -> None:
    """Applies to the graphs that `keep_layouts` has noticed."""
    if patches.is_needed("stride products") and dynamo_output() is not None:
        _compare_directly()


@patches.wraps("stride products")
def _compare_directly(compare: Any, left: Any, right: Any) -> bool:
    """To compare two strides, torch 2.13 also asks sympy whether one divides the other.

    If they multiply sizes that an earlier strided op derived, that raises ValueRangeError.
    """
    import sympy  # type: ignore[import-untyped]
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols  # slow to import

    sizes = lazy.V.graph.sizevars
    # Only a size that depends on data can leave the direct comparison open.
    if sizes.shape_env not in rewriting.WITH_CONVOLUTIONS or free_unbacked_symbols((left, right)):
        return compare(left, right)
    return sizes.guard_or_false(sympy.Ge(left, right))

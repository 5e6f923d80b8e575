"""Mends how Inductor treats channels-last images, in the graphs that hold our convolutions."""

import functools
import weakref
from typing import Any

import torch

from torch_tfops._torch import lazy, rewriting
from torch_tfops._torch.tracing import dynamo_output, run_while_tracing

FAILS_ON_STRIDE_PRODUCTS = torch.__version__.startswith("2.13.")

_TRAINED_CHANNELS_LAST: weakref.WeakSet[Any] = weakref.WeakSet()


@run_while_tracing
def prepare_backward(is_channels_last: bool) -> None:
    if (output := dynamo_output()) is not None:
        rewriting.notice_convolution(output.shape_env)
        if is_channels_last:
            _TRAINED_CHANNELS_LAST.add(output.shape_env)
            _keep_traced_layouts()


@functools.cache
def _keep_traced_layouts() -> None:
    op = torch.ops.aten.convolution_backward.default
    guess, lower = lazy.GraphLowering.find_nodes_prefer_channels_last, lazy.lowerings[op]

    def guess_unless_ours(graph: Any) -> Any:
        """Inductor takes dimension 1 for the channels, and transposes each saved NHWC tensor."""
        return () if graph.sizevars.shape_env in _TRAINED_CHANNELS_LAST else guess(graph)

    def lower_as_traced(*args: Any) -> Any:
        """Without its layout pass, torch 2.13 would give the images the order of the filters."""
        graph = lazy.V.graph
        if graph.layout_opt or graph.sizevars.shape_env not in _TRAINED_CHANNELS_LAST:
            return lower(*args)
        return lazy.fallback_handler(op, add_to_fallback_set=False)(*args)

    lazy.GraphLowering.find_nodes_prefer_channels_last = guess_unless_ours
    lazy.lowerings[op] = lower_as_traced


@run_while_tracing
def mend_traced_graph() -> None:
    """To compare two strides, torch 2.13 also asks sympy whether one divides the other.

    If they multiply sizes that an earlier strided op derived, that raises ValueRangeError.
    """
    if FAILS_ON_STRIDE_PRODUCTS and (output := dynamo_output()) is not None:
        rewriting.WITH_CONVOLUTIONS.add(output.shape_env)
        _compare_plainly()


@functools.cache
def _compare_plainly() -> None:
    compare = functools.partial(_is_at_least, lazy.Layout._stride_expr_ge_or_false)
    lazy.Layout._stride_expr_ge_or_false = staticmethod(compare)


def _is_at_least(compare: Any, left: Any, right: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols  # slow to import

    sizes = lazy.V.graph.sizevars
    # Only a size that depends on data can leave the plain comparison open.
    if sizes.shape_env not in rewriting.WITH_CONVOLUTIONS or free_unbacked_symbols((left, right)):
        return compare(left, right)
    return sizes.guard_or_false(left >= right)

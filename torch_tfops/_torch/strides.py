"""Lets Inductor order symbolic channels-last strides, in the graphs that hold our convolutions.

To compare two strides, torch 2.13 also asks sympy whether one divides the other. If they multiply
sizes that an earlier strided op derived, that raises ValueRangeError.
"""

import functools
import weakref
from typing import Any

import torch

from torch_tfops._torch import lazy
from torch_tfops._torch.tracing import dynamo_output, run_while_tracing

FAILS_ON_STRIDE_PRODUCTS = torch.__version__.startswith("2.13.")

_WITH_OUR_CONVOLUTIONS: weakref.WeakSet[Any] = weakref.WeakSet()


@run_while_tracing
def mend_traced_graph() -> None:
    if FAILS_ON_STRIDE_PRODUCTS and (output := dynamo_output()) is not None:
        _WITH_OUR_CONVOLUTIONS.add(output.shape_env)
        _install()


@functools.cache
def _install() -> None:
    compare = functools.partial(_is_at_least, lazy.Layout._stride_expr_ge_or_false)
    lazy.Layout._stride_expr_ge_or_false = staticmethod(compare)


def _is_at_least(compare: Any, left: Any, right: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols  # slow to import

    sizes = lazy.V.graph.sizevars
    # Only a size that depends on data can leave the plain comparison open.
    if sizes.shape_env not in _WITH_OUR_CONVOLUTIONS or free_unbacked_symbols((left, right)):
        return compare(left, right)
    return sizes.guard_or_false(left >= right)

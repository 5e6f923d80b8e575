"""An op that takes all its rules from the ops that it calls. Every public op is one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from torch_tfops._dtensor import detection
from torch_tfops._dtensor.detection import has_dtensor
from torch_tfops._dtensor.rules import COMPOSITES
from torch_tfops._torch.autocast import without_autocast
from torch_tfops._torch.autograd import Op
from torch_tfops._torch.exact_numbers import exact_numbers
from torch_tfops._torch.rewriting import notice_compilers
from torch_tfops._torch.torchscript import is_jit_tracing, record_in_trace
from torch_tfops._torch.tracing import (
    count_dispatch_modes,
    traced_whole_or_not_at_all,
    without_inner_sizes,
)

LIBRARY = torch.library.Library("tfops", "DEF")


def composite(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Registers `function` as an op, and returns a function that calls the op.

    That skips the dispatcher, which would only hand the arguments back to `function`, unless
    something wants to see the op by name. Autocast is off inside it.
    """
    op, function = define(schema), without_autocast(function)

    # Without fullgraph, a size that depends on data breaks the graph, and Python runs the op.
    @traced_whole_or_not_at_all
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if count_dispatch_modes():  # as there is under a compiler
            notice_compilers()
        if has_dtensor(args, kwargs):
            args, kwargs = detection.dispatch().with_dtensors_only(args, kwargs)
        with exact_numbers(args):
            return without_inner_sizes(function(*args, **kwargs))

    COMPOSITES[op] = kernel
    LIBRARY.impl(op, kernel, "CompositeImplicitAutograd")
    LIBRARY.impl(op, kernel, "FuncTorchBatchedDecomposition")  # or vmap would loop

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or has_torch_function(args):
            return op(*args, **kwargs)
        if is_jit_tracing():
            return record_in_trace(op, args, kwargs)
        return (kernel if has_dtensor(args, kwargs) else function)(*args, **kwargs)

    return call


def define(schema: str, *tags: torch.Tag) -> Op:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(torch.ops.tfops, name).default

"""The compiler backend "tfops": Inductor, which hands torch's segment reductions to our kernels."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from torch_tfops._torch import inductor, lazy
from torch_tfops.loops._internal import LOOP_NAME
from torch_tfops.segment._internal import ASKED


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="tfops")` calls, through the package's entry point."""
    compiler = inductor.settings(mode, options)
    # Either of the last two would be lost under cpp_wrapper.
    is_chosen = "cpp_wrapper" in compiler.config or any(
        inductor.setting(compiler, name) for name in ("triton.cudagraphs", "fx_wrapper")
    )
    if not is_chosen and _holds_a_loop(module):
        compiler.config["cpp_wrapper"] = True
    return inductor.compile_with(compiler, ASKED, module, inputs)


def _holds_a_loop(module: GraphModule) -> bool:
    graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
    return any(str(node.target) == LOOP_NAME for graph in graphs for node in graph.nodes)


# For a copy that pip did not install. Importing Dynamo for this would add a second to every start.
if "torch._dynamo.backends.registry" in sys.modules:
    with contextlib.suppress(lazy.MissingNameError):
        inductor.register("tfops", compile_graph)

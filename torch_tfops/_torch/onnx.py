"""Mends torch's ONNX exporter for the nested subgraphs that a lowered loop has."""

import functools
from typing import Any

from torch_tfops._torch import lazy


@functools.cache
def allow_nested_loops() -> None:
    """Each subgraph becomes a function, in a domain whose version means nothing.

    The exporter gives that domain one version in a function that holds a loop, and another in one
    that holds only a branch or a scan. It then refuses to inline them together.
    """
    add_imports = lazy.onnx_passes.add_opset_imports

    def add_equal_imports(model: Any) -> None:
        add_imports(model)
        domains = {function.domain for function in model.functions.values()}
        for function in model.functions.values():
            for domain in domains.intersection(function.opset_imports):
                function.opset_imports[domain] = model.opset_imports[domain]

    lazy.onnx_passes.add_opset_imports = add_equal_imports

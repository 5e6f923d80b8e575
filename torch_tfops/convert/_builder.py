"""Turns a prepared graph into torch.fx graphs, and lists whatever it cannot."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from torch_tfops.convert import _control, _sizes
from torch_tfops.convert._graph import Node, Output, Region
from torch_tfops.convert._passes.seeds import RANDOM
from torch_tfops.convert._reading import protos
from torch_tfops.convert._recording import Recorder, Value, recording, unpack
from torch_tfops.convert._refusals import Refusals, check_types, explain
from torch_tfops.convert._state import State
from torch_tfops.convert._table import TABLE
from torch_tfops.convert._table.layers import DRAWING
from torch_tfops.convert._table.registry import Entry, wants_list
from torch_tfops.convert._values import Values

# Their results are not those of the nodes so named.
_UNOBSERVED = "_Scan", "_LSTM", "_GRU", "_BatchNormTraining"
_LARGEST_FOLDED = 256  # a larger constant is made only from one as large, so that files stay small


def full_names(region: Region, scope: str = "") -> dict[str, str]:
    """A node in a branch or loop may lack its layer's scope, which it needs once moved out."""
    found = {}
    for node in region.nodes:
        name = found[node.name] = node.name if node.name.startswith(scope) else scope + node.name
        for inner in node.regions:
            found |= full_names(inner, name[: name.rfind("/") + 1])
    return found


class Builder:
    """`origins` comes from `full_names`.

    With `observer`, the graph reports each tensor to that attribute of the module.
    """

    def __init__(self, state: State, origins: dict[str, str], observer: str | None) -> None:
        self.origins = origins
        self.recorder = Recorder()
        self.values = Values(self.recorder, state)
        self.refusals = Refusals()
        self.observer = observer

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op == "_Variable" or node[0].constant is not None:
                continue
            self.recorder.origin, self.recorder.op = self.origins.get(node.name, node.name), node.op
            try:
                results = self._control(node) if node.regions else self._op(node)
            except fx.proxy.TraceError:
                self.refusals.add(node, "a rank, an axis or a count that only a run can tell")
            except NotImplementedError as error:
                self.refusals.add(node, str(error))
            else:
                if results is not None:
                    self.values.bind(node.outputs, results)
                    self._observe(node)

    def inside(self, region: Region, arguments: Iterable[Any], nodes: Any = None) -> None:
        self.values.bind([param[0] for param in region.params], list(arguments))
        origin = self.recorder.origin
        self.run(region.nodes if nodes is None else nodes)
        self.recorder.origin = origin

    def tensors(self, outputs: Iterable[Output]) -> tuple[Any, ...]:
        """After a refusal, values are missing. The graph is then built only to find others."""
        return tuple(
            self.recorder.parameter() if self.values[x] is None else self.values.tensor(x)
            for x in outputs
        )

    def _control(self, node: Node) -> list[Any] | None:
        results = _control.BUILDERS[node.op](self, node)
        return None if any(x is None for x in results) else results

    def _op(self, node: Node) -> list[Any] | None:
        if node.op == "Const":  # a string, whose users are refused
            return None
        if (entry := TABLE.get(node.op)) is None:
            raise NotImplementedError(explain(node))
        chosen = [] if node.op.startswith("_") else protos.chosen_attributes(node)
        if (reason := entry.refusal(node.attrs, chosen)) is not None:
            raise NotImplementedError(f"the attribute {reason}")
        check_types(node, wants_list(entry))
        inputs = [self.values[x] for x in node.inputs]
        if any(x is None for x in inputs):
            return None

        is_pure = entry.is_built_in and not node.is_effect and node.op not in (*RANDOM, *DRAWING)
        if is_pure and not any(isinstance(x, Value) for x in inputs):
            if not all(isinstance(x, Tensor) for x in inputs):
                results = _sizes.compute(node, inputs, lambda xs: self._fold(node, entry, xs))
                if results is not None:
                    return results
            elif _is_worth_folding(node, inputs):
                return self._fold(node, entry, inputs)
        arguments = self.values.arguments(entry.inputs, protos.grouped(node, node.inputs), False)
        results = _call(node, entry, arguments)
        if node.is_effect and isinstance(results, fx.Proxy):
            results.node.meta["is_effect"] = True
        return self._as_outputs(node, results)

    def _fold(self, node: Node, entry: Entry, inputs: list[Tensor]) -> list[Any]:
        constants = Values(self.recorder)
        stand_ins = Node(node.name, "_Param", types=[x.type for x in node.inputs]).outputs
        constants.bind(stand_ins, inputs)
        with recording(None), torch.device("cpu"):
            arguments = constants.arguments(entry.inputs, protos.grouped(node, stand_ins), True)
            return self._as_outputs(node, _call(node, entry, arguments))

    def _as_outputs(self, node: Node, results: Any) -> list[Any]:
        """An entry returns a tuple for several outputs, and Python's numbers for sizes."""
        count = len(node.types)
        if isinstance(results, fx.Proxy) and (count > 1 or _returns_list(node)):
            return unpack(results, count) if count else []
        if not isinstance(results, tuple):
            results = (results,) * min(count, 1)
        return [_sizes.as_sizes(x) if isinstance(x, list) else x for x in results[:count]]

    def _observe(self, node: Node) -> None:
        for output in node.outputs if self.observer and node.op not in _UNOBSERVED else ():
            if output.type.dtype != "variant":
                observer, value = (
                    self.recorder.attribute(str(self.observer)),
                    self.values.tensor(output),
                )
                observer.record(node.name, output.port, value).node.meta["is_effect"] = True


def _call(node: Node, entry: Entry, arguments: list[Any]) -> Any:
    attrs = {
        key: value
        for key, value in node.attrs.items()
        if key in entry.attributes or (entry.takes_any_attribute and not key.startswith("_"))
    }
    if not entry.is_built_in and any(isinstance(x, (Tensor, np.ndarray)) for x in attrs.values()):
        raise NotImplementedError("an attribute that is a tensor")
    return entry.function(*arguments, **attrs)


def _returns_list(node: Node) -> bool:
    op_def = protos.definition(node.op)
    return op_def is not None and any(x.number_attr or x.type_list_attr for x in op_def.output_arg)


def _is_worth_folding(node: Node, inputs: list[Tensor]) -> bool:
    limit = max(_LARGEST_FOLDED, sum(x.numel() for x in inputs))
    for dtype, shape in node.types:
        sizes: Any = shape
        if not isinstance(dtype, torch.dtype):
            return False
        if (shape is None or None in shape) and dtype in (torch.int32, torch.int64):
            continue  # most likely sizes, which later ops may need as constants
        if shape is None or None in shape or math.prod(sizes) > limit:
            return False
    return True

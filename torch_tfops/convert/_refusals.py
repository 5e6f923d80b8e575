"""Collects all that a graph uses and we do not support, and tells what is safe to run."""

import re

import torch

from torch_tfops.convert._graph import Node, walk
from torch_tfops.convert._passes.checks import CHECKS
from torch_tfops.convert._passes.seeds import RANDOM
from torch_tfops.convert._table.registry import is_built_in

_NAMES_SHOWN = 3
_REASONS = {
    "Placeholder": "a placeholder that is not among the inputs",
    "VarHandleOp": "a variable with no value: pass a checkpoint that holds it",
    "VariableV2": "a variable with no value: pass a checkpoint that holds it",
    "Variable": "a variable with no value: pass a checkpoint that holds it",
    "PyFunc": "a Python callback",
    "PyFuncStateless": "a Python callback",
    "EagerPyFunc": "a Python callback",
    "ReadFile": "file access",
    "WriteFile": "file access",
    "XlaCallModule": "compiled XLA code, as from jax2tf",
}
# Ops that read or make strings, or their sparse and ragged forms. A `Proto` op may read a file.
_ON_STRINGS = re.compile(
    r"(?!.*(Proto|Dataset|Accumulator|Apply))"
    r"(String|Unicode|(Static)?Regex|Decode|Encode|Parse|Sparse|Ragged|Unique|(Des|S)erialize).*"
    r"|AsString|Substr|ReduceJoin|UnsortedSegmentJoin|Fingerprint|ExtractJpegShape"
    r"|(DenseTo(Dense|Sparse))?Set(Operation|Size)|CTCBeamSearchDecoder"
)
_OURS = "Const", "_Input", "_Variable", "_If", "_Case", "_While"


def is_pure(node: Node) -> bool:
    """Whether the node is known to compute from its inputs alone: no file, callback or state."""
    if not all(is_pure(x) for region in node.regions for x in walk(region)):
        return False
    if node.op in (*_OURS, *CHECKS):
        return True
    has_state = node.is_effect or node.op in (*RANDOM, "ReadVariableOp")
    return not has_state and bool(is_built_in(node.op) or _ON_STRINGS.fullmatch(node.op))


def explain(node: Node) -> str:
    """Why an op has no entry."""
    dtypes = [x.type.dtype for x in (*node.inputs, *node.outputs)]
    if node.op == "Placeholder" and dtypes == ["resource"]:
        return "a resource that is neither a variable nor a table that is only read"
    if "Table" in node.op:
        return "a table that the graph changes, or that no initialiser, asset or checkpoint fills"
    if node.op.startswith("TensorArrayGrad"):
        return "the gradient of an array: convert the forward graph"
    return _REASONS.get(node.op, "strings" if "string" in dtypes else "no entry in the table")


def check_types(node: Node, may_be_list: bool) -> None:
    for dtype in (x.type.dtype for x in (*node.inputs, *node.outputs)):
        if dtype == "string":
            raise NotImplementedError("strings")
        is_handle = dtype == "resource" and node.op != "_Input"  # whose source is refused
        is_list = dtype == "variant" and may_be_list
        if not (dtype is None or isinstance(dtype, torch.dtype) or is_handle or is_list):
            raise NotImplementedError(f"the dtype {dtype}")


class Refusals:
    def __init__(self) -> None:
        self.names: dict[tuple[str, str], dict[str, None]] = {}
        self.advice: dict[str, None] = {}  # the first tensors that come after what was refused

    def add(self, node: Node, reason: str) -> None:
        self.names.setdefault((node.op.lstrip("_"), reason), {})[node.name] = None
        for output in node.outputs:
            if isinstance(output.type.dtype, torch.dtype) and not node.op.startswith("_"):
                self.advice[f"{node.name}:{output.port}"] = None

    def raise_if_any(self) -> None:
        if not self.names:
            return
        lines = ["convert: the graph uses what is not supported:"]
        for (op, reason), names in self.names.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
            shown = ", ".join(map(repr, list(names)[:_NAMES_SHOWN]))
            lines.append(f"  {op} ({reason}), at {shown}{more}")
        example = f", such as {list(self.advice)[-1]!r}" if self.advice else ""
        lines.append(
            f"To leave out the start of a model, name a later tensor in `inputs`{example}. "
            "To add an op, use torch_tfops.convert.register."
        )
        raise NotImplementedError("\n".join(lines))

"""Finds a pattern of ops in a graph, and replaces the node at its top."""

import math
from typing import Any

import torch

from torch_tfops.convert._graph import Node, Output

# A pattern is an op and the patterns of its inputs, a constant, or a name that binds any value.
Pattern = Any
Found = dict[str, Output]

_SYNONYMS = {"Add": "AddV2"}
_COMMUTATIVE = "AddV2", "Mul"


def match(pattern: Pattern, output: Output, found: Found) -> Found | None:
    if isinstance(pattern, str):
        is_same = _are_same(found.get(pattern, output), output)
        return found | {pattern: output} if is_same else None
    if isinstance(pattern, float):
        value = number(output)
        return found if value is not None and math.isclose(value, pattern, rel_tol=1e-7) else None
    (op, *parts), node = pattern, output.node
    if _SYNONYMS.get(node.op, node.op) != op:
        return None
    for inputs in [node.inputs, node.inputs[::-1]][: 2 if op in _COMMUTATIVE else 1]:
        attempt: Found | None = found
        for part, x in zip(parts, inputs, strict=True):
            attempt = None if attempt is None else match(part, x, attempt)
        if attempt is not None:
            return attempt
    return None


def _are_same(first: Output, second: Output) -> bool:
    one, other = first.constant, second.constant
    return first == second or (one is not None and other is not None and torch.equal(one, other))


def number(output: Output) -> float | None:
    value = output.constant
    return None if value is None or value.ndim or value.is_complex() else float(value)


def numbers(output: Output) -> Any:
    """Of a constant, or of constant vectors that are joined."""
    if output.node.op == "ConcatV2" and len(output.type.shape or ()) == 1:
        parts = [numbers(x) for x in output.node.inputs[:-1]]
        return None if None in parts else [x for part in parts for x in part]
    return None if output.constant is None else output.constant.tolist()


def is_shape_of(shape: Output, x: Output) -> bool:
    if shape.node.op == "Shape":
        return shape.node.inputs == [x]
    return x.type.shape is not None and numbers(shape) == list(x.type.shape)


def is_float(output: Output) -> bool:
    return getattr(output.type.dtype, "is_floating_point", False)


def become(node: Node, op: str, inputs: list[Output], **attrs: Any) -> None:
    node.op, node.inputs, node.attrs = op, inputs, attrs

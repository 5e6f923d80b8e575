"""Finds a pattern of ops in a graph, and replaces the node at its top."""

import math
from typing import Any

import torch

from torch_tfops.convert._graph import Node, Output, Shape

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


def is_filled(output: Output, value: int) -> bool:
    node = output.node
    if node.op == "Fill":
        return node.inputs[1].equals(value)
    if output.constant is not None:
        return bool((output.constant == value).all())
    return {"ZerosLike": 0, "OnesLike": 1}.get(node.op) == value


def is_along_last(output: Output, shape: Shape) -> bool:
    """Whether it is a number, or varies only along the last axis of that shape."""
    own = output.type.shape
    return own is not None and own in ((), (*[1] * (len(own) - 1), shape[-1]))


def as_vector(output: Output, shape: Shape) -> Output:
    """Looks through the reshapes of a vector along the last axis of that shape."""
    while output.node.op in ("Squeeze", "Reshape"):
        if not all(is_along_last(x, shape) for x in (output, output.node.inputs[0])):
            break
        output = output.node.inputs[0]
    return output


def is_float(output: Output) -> bool:
    return getattr(output.type.dtype, "is_floating_point", False)


def become(node: Node, op: str, inputs: list[Output], **attrs: Any) -> None:
    node.op, node.inputs, node.attrs = op, inputs, attrs

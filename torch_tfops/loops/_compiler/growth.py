"""Tries to prove, from Dynamo's graph of a body, that its growing arrays stay within their buffers.

A compiled loop sets aside one element for each possible step, and a write past those raises. So an
index that is written in step t must be at most `capacity - steps + t`. Each integer gets an upper
bound of the form `base + slope * t`. A carried integer is assumed to rise by at most 1 in each
step, and keeps that bound only if the body, under the assumption, bears it out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_tfops._torch.tracing import changes_in_place, is_known
from torch_tfops.loops._compiler import graphs

_CHECK = "loop_check_room"
_KEEP_THE_BOUND = {
    *(_CHECK, "clone", "detach", "to", "long", "int", "getitem"),
    *("squeeze", "unsqueeze", "flatten", "reshape", "view"),
}


class _Bound(NamedTuple):
    base: Any
    slope: int = 0

    def is_within(self, base: Any) -> bool:
        """Whether this is at most `base + t`."""
        return self.slope <= 1 and is_known(self.base <= base)


def fits(body: Graph, state: Sequence[Node], steps: Any) -> bool:
    """`state` are the outer graph's nodes for the first carry."""
    checks = [node for node in body.nodes if _name(node) == _CHECK]
    if not checks:
        return True
    firsts = zip(graphs.inputs_of(body), map(_bounds({}), state), strict=False)
    assumed = {node: _Bound(first.base, 1) for node, first in firsts if first}
    results = dict(zip(graphs.inputs_of(body), graphs.outputs_of(body), strict=False))
    while True:
        bound = _bounds(assumed)
        kept = {x: old for x, old in assumed.items() if _within(bound(results[x]), old.base + 1)}
        if len(kept) == len(assumed):
            break
        assumed = kept
    return steps is not None and all(
        _within(bound(check), _value(check.args[1]) - steps) for check in checks
    )


def _within(bound: _Bound | None, base: Any) -> bool:
    return bound is not None and bound.is_within(base)


def _bounds(assumed: dict[Node, _Bound]) -> Callable[[Any], _Bound | None]:
    @functools.cache
    def bound(node: Any) -> _Bound | None:
        fake = _value(node)
        if isinstance(fake, (int, torch.SymInt)):
            return _Bound(fake)
        if not isinstance(fake, Tensor) or fake.is_floating_point() or changes_in_place(fake):
            return None
        if fake.dtype == torch.bool:
            return _Bound(1)
        return assumed.get(node) or _from_operands(node, bound)

    return bound


def _from_operands(node: Node, bound: Callable[[Any], _Bound | None]) -> _Bound | None:
    args: Any = node.args
    match _name(node), args:
        case (name, [x, *_]) if name in _KEEP_THE_BOUND:
            return bound(x)
        case ("max" | "tensor", [x]) | ("full" | "tensor_array_size", [_, x]):
            return bound(x)
        case ("zeros" | "zeros_like" | "new_zeros", _):
            return _Bound(0)
        case ("clamp_max", [_, x]):
            return bound(x)
        case ("add", [x, y]) if not node.kwargs and (a := bound(x)) and (b := bound(y)):
            return _Bound(a.base + b.base, a.slope + b.slope)
        case ("sub", [x, int(y)]) if not node.kwargs and (a := bound(x)):
            return _Bound(a.base - y, a.slope)
        case ("floordiv" | "__floordiv__" | "floor_divide", [x, int(y)]) if y > 0:
            return _largest([bound(x), _Bound(0)])
        case ("mod" | "remainder", [_, int(y)]) if y > 0:
            return _Bound(y - 1)
        case ("cat" | "stack", [parts, *_]) | ("where", [_, *parts]) | ("maximum", parts):
            return _largest(list(map(bound, parts)))
    return None


def _largest(bounds: list[Any]) -> _Bound | None:
    if not bounds or None in bounds:
        return None
    bases, slopes = zip(*bounds, strict=True)
    return _Bound(functools.reduce(torch.sym_max, bases), max(slopes))


def _name(node: Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node

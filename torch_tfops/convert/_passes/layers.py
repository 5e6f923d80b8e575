"""Recognises dropout, and batch norm with its updates, in any of TensorFlow's spellings."""

import math
from collections.abc import Container
from typing import Any

import torch

from torch_tfops.convert._graph import Node, Output, Region, ancestors, operands, rewrite, users
from torch_tfops.convert._passes.matching import become, is_float, is_shape_of, match, number
from torch_tfops.convert._passes.products import Users
from torch_tfops.convert._passes.pruning import prune
from torch_tfops.convert._values import as_numbers

# The factor of each value in a sum. None stands for the number 1.
Linear = dict[Output | None, float]

_FUSED = "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"
_FULL_FLOATS = torch.float32, torch.float64  # in a half type, the rate itself is rounded
_DRAWS = "RandomUniform", "RandomStandardNormal", "TruncatedNormal"
_SIGNS = {"AssignVariableOp": 0, "AssignAddVariableOp": 1, "AssignSubVariableOp": -1}
_SCALED = ("Mul", "x", "factor"), ("RealDiv", "x", "divisor")
_KEPT = "GreaterEqual", "draw", "rate"
_DROPOUTS = [
    form
    for scaled in _SCALED
    for form in [
        ("SelectV2", _KEPT, scaled, "zero"),
        ("Mul", scaled, ("Cast", _KEPT)),
        ("Mul", scaled, ("Floor", "shifted")),
    ]
]


def fuse(root: Region, keeps_draws: bool) -> None:
    """With `keeps_draws`, dropout stays spelled out, on numbers that give torch's own mask."""
    rewrite(root, _plain_draw)
    prune(root)
    used_by = users(root)
    rewrite(root, lambda node, region: _dropout(node, used_by, keeps_draws))
    _batch_norms(root, used_by)
    prune(root)


def is_batch_norm_in_training(node: Node) -> bool:
    return node.op == "_BatchNorm" or (node.op in _FUSED and node.attrs["is_training"])


def _linear(x: Output, depth: int = 8) -> Linear:
    """As a sum of multiples of what is not itself such a sum. A read stands for its variable."""
    node = x.node
    if (value := number(x)) is not None:
        return {None: value}
    if node.op == "ReadVariableOp":
        return {node.inputs[0]: 1}
    is_number_cast = node.op == "Cast" and is_float(x) and node.inputs[0].constant is not None
    if depth and (node.op in ("Squeeze", "Reshape") or is_number_cast):
        return _linear(node.inputs[0], depth - 1)
    if not depth or node.op not in ("Add", "AddV2", "Sub", "Mul", "RealDiv"):
        return {x: 1}
    first, second = (_linear(y, depth - 1) for y in node.inputs)
    if node.op not in ("Mul", "RealDiv"):
        return _sum(first, second, -1 if node.op == "Sub" else 1)
    if node.op == "Mul" and first.keys() == {None}:
        first, second = second, first
    if second.keys() != {None} or not second[None]:
        return {x: 1}
    return _sum({}, first, second[None] if node.op == "Mul" else 1 / second[None])


def _sum(first: Linear, second: Linear, factor: float) -> Linear:
    return {x: first.get(x, 0) + factor * second.get(x, 0) for x in first | second}


def _as_number(x: Output) -> float:
    terms = _linear(x)
    return terms[None] if terms.keys() == {None} else math.nan


def _are_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=2e-7)


def _shortest(value: float) -> float:
    """0.1, and not what is left of it after arithmetic in float32."""
    return next((x for x in (round(value, n) for n in range(7)) if abs(x - value) < 6e-8), value)


def _plain_draw(node: Node, region: Region) -> list[Output] | None:
    """TensorFlow scales and shifts its random numbers, even if only by 1 and 0."""
    if node.op not in ("Add", "AddV2", "Mul"):
        return None
    draw, other = node.inputs
    is_neutral = _as_number(other) == (node.op == "Mul") if draw.node.op in _DRAWS else False
    return [draw] if is_neutral and draw.type.shape == node.types[0].shape else None


def _dropout(node: Node, used_by: Users, keeps_draws: bool) -> None:
    if node.op not in ("SelectV2", "Mul") or node.types[0].dtype not in _FULL_FLOATS:
        return
    for found in filter(None, (match(pattern, node[0], {}) for pattern in _DROPOUTS)):
        x, other = found["x"], found.get("factor") or found["divisor"]
        terms = _linear(found.get("draw") or found["shifted"])
        shift = terms.pop(None, 0)
        rate = _as_number(found["rate"]) - shift if "rate" in found else 1 - shift
        if list(terms.values()) != [1] or not 0 < rate < 1 or ("rate" in found and shift):
            continue
        draw: Any = next(iter(terms))
        is_zero = "zero" not in found or found["zero"].equals(0)
        scale = 1 / (1 - rate) if "factor" in found else 1 - rate
        if draw.node.op != "RandomUniform" or not (
            is_zero and _are_close(_as_number(other), scale)
        ):
            continue
        if not _feeds_only(draw, node, used_by):
            continue
        [shape] = draw.node.inputs
        if is_shape_of(shape, x) and keeps_draws:
            become(draw.node, "_DropoutDraw", [x], rate=_shortest(rate))
        elif is_shape_of(shape, x):
            become(node, "_Dropout", [x], rate=_shortest(rate))
        elif "rate" in found and not keeps_draws:  # which draws the same numbers as before
            become(node, "_DropoutOfShape", [x, shape], rate=_shortest(rate))
        return


def _feeds_only(x: Output, end: Node, used_by: Users) -> bool:
    while len(found := used_by.get(x, [])) == 1 and found[0] is not None and found[0].types:
        if found[0] is end:
            return True
        x = found[0][0]
    return False


def _batch_norms(root: Region, used_by: Users) -> None:
    """Those outside branches and loops. Each takes over the updates of its two statistics."""
    # By a statistic, each update that moves a variable towards it, and the weight of the old value.
    updates: dict[Output | None, list[tuple[Node, float]]] = {}
    for node in (x for x in root.nodes if x.op in _SIGNS):
        variable, value = node.inputs
        sign = _SIGNS[node.op]
        terms = _sum({variable: 1}, _linear(value), sign) if sign else _linear(value)
        momentum = terms.pop(variable, 0)
        if len(terms) == 1 and _are_close(momentum + sum(terms.values()), 1) and 0 <= momentum <= 1:
            updates.setdefault(next(iter(terms)), []).append((node, momentum))
    places = {node: place for place, node in enumerate(root.nodes)}
    touching: dict[Output, list[Node]] = {}
    for node in root.nodes:
        for x in operands(node):
            touching.setdefault(x, []).append(node)

    def rule(node: Node, region: Region) -> list[Output] | None:
        if region is not root or not is_batch_norm_in_training(node):
            return None
        y, *statistics = node.outputs[:3] if node.op in _FUSED else (node[2], node[0], node[1])
        found = [updates.get(x, []) for x in statistics]
        if list(map(len, found)) != [1, 1] or (fused := _fused(node, found)) is None:
            return None
        own = [update for [(update, _)] in found]
        own += ancestors(
            (x.inputs[1].node for x in own), lambda x: x is not node and bool(x.inputs)
        )
        own += [node, *(x.node for x in node.inputs[3:5] if x.node.op == "ReadVariableOp")]
        others = [x for part in own for x in part.outputs if x != y]
        if any(user not in own for x in others for user in used_by.get(x, ())):
            return None
        span = range(min(map(places.__getitem__, own)), max(map(places.__getitem__, own)) + 1)
        if any(_is_touched(touching[x], places, span, own) for x in fused.inputs[3:]):
            return None
        for update in own[:2]:
            update.is_effect = False
        fused.types = [y.type]
        region.nodes.append(fused)
        return [fused[0] if x == y else x for x in node.outputs]

    rewrite(root, rule)


def _is_touched(
    nodes: list[Node], places: dict[Node, int], span: range, own: Container[Node]
) -> bool:
    return any(places[node] in span and node not in own for node in nodes)


def _fused(node: Node, updates: list[list[tuple[Node, float]]]) -> Node | None:
    [(mean, momentum)], [(variance, other)] = updates
    variables = [mean.inputs[0], variance.inputs[0]]
    if not _are_close(momentum, other) or any(x.node.op != "_Variable" for x in variables):
        return None
    if node.op in _FUSED:
        x, scale, offset = node.inputs[:3]
        axis, epsilon = 1 if node.attrs["data_format"][1] == "C" else -1, node.attrs["epsilon"]
        if (factor := node.attrs["exponential_avg_factor"]) != 1:  # so the op has done the mixing
            if momentum or [_linear(y) for y in node.inputs[3:]] != [{y: 1} for y in variables]:
                return None
            momentum = 1 - factor
    else:
        x, offset, scale, given = node.inputs
        constant: Any = given.constant
        axis, epsilon = -1, as_numbers(constant)
    if any(y.type.dtype != x.type.dtype for y in (scale, *variables)):
        return None
    attrs = {"axis": axis, "momentum": _shortest(momentum), "epsilon": epsilon}
    attrs["unbiased_variance"] = node.op in _FUSED
    return Node(
        node.name, "_BatchNormTraining", [x, scale, offset, *variables], attrs, is_effect=True
    )

"""Recognises dot-product attention, so that the scores of all pairs are never stored.

It is a product, a scale, a mask or a bias, a softmax and a second product, all in one layer.
"""

import re
import string
from typing import Any, NamedTuple

import torch

from torch_tfops.convert._graph import Node, Output, Region, Type, rewrite, users
from torch_tfops.convert._passes.matching import become, is_filled, is_float, match, number, numbers
from torch_tfops.convert._passes.products import Users
from torch_tfops.convert._passes.pruning import prune

_MATMULS = "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"
_HIGHEST_FILL = -1e9  # beside which any real score has all of the weight


class _Product(NamedTuple):
    """Its axes have letters, as in einsum."""

    operands: list[tuple[Output, str]]
    result: str


def fuse(root: Region) -> None:
    if not any(x.node.op == "Softmax" for x in users(root)):
        return
    rewrite(root, _shape_of_scores)
    used_by = users(root)
    rewrite(root, lambda node, region: _attention(node, used_by))
    prune(root)


def _product(node: Node) -> _Product | None:
    if node.op == "Transpose" and (order := numbers(node.inputs[1])):
        found = _product(node.inputs[0].node)
        return found and found._replace(result="".join(found.result[axis] for axis in order))
    ranks = {len(x.type.shape or ()) for x in (*node.inputs, *node.outputs)}
    if len(node.inputs) != 2 or ranks not in ({3}, {4}) or not is_float(node[0]):
        return None
    if node.op == "Einsum":
        names = re.split(",|->", node.attrs["equation"])
    elif node.op in _MATMULS and node.inputs[0].type.dtype == node.types[0].dtype:
        batch = string.ascii_uppercase[: ranks.pop() - 2]
        matrices = (
            "ji" if node.attrs["adj_x"] else "ij",
            "kj" if node.attrs["adj_y"] else "jk",
            "ik",
        )
        names = [batch + x for x in matrices]
    else:
        return None
    is_plain = all(x.isalpha() and len(set(x)) == len(x) for x in names) and len(names) == 3
    return _Product(list(zip(node.inputs, names, strict=False)), names[2]) if is_plain else None


def _unscaled(x: Output) -> tuple[Output, float]:
    if x.node.op in ("Mul", "RealDiv"):
        for scores, factor in [x.node.inputs, x.node.inputs[::-1]][: 1 + (x.node.op == "Mul")]:
            if (value := number(factor)) is not None and 0 < value < 1e4:
                return scores, value if x.node.op == "Mul" else 1 / value
    return x, 1.0


def _shape_of_scores(node: Node, region: Region) -> None:
    """Keras asks for it to make a mask. The operands tell it too."""
    if node.op != "Shape" or (scores := _unscaled(node.inputs[0])[0].node).op != "Einsum":
        return
    if (product := _product(scores)) is not None:
        places = {x: [i, y.index(x)] for i, (_, y) in enumerate(product.operands) for x in y}
        become(node, "_SizesOf", scores.inputs, places=[places[x] for x in product.result])


def _attention(node: Node, used_by: Users) -> None:
    product = None if node.op == "Transpose" else _product(node)
    for order in (product.operands, product.operands[::-1]) if product else ():
        (weights, letters), (value, of_value) = order
        steps, mask, options = _steps(weights)
        scores = _product(steps[-1].node) if steps else None
        if scores is None or product is None:
            continue
        while steps[-1].node.op == "Transpose":
            steps.append(steps[-1].node.inputs[0])
        if _layer(steps[-1].node) != _layer(node) or any(len(used_by[x]) > 1 for x in steps):
            continue
        pair = sorted(scores.operands, key=lambda x: scores.result[-1] in x[1])
        (query, of_query), (key, of_key) = pair
        orders = [
            _order(of_query, scores.result[:-1], scores.result),
            _order(of_key, scores.result[:-2] + scores.result[-1], scores.result),
            _order(of_value, letters[:-2] + letters[-1], letters),
            _order(product.result, letters[:-1], letters),
        ]
        if not all(orders) or of_query[orders[0][-1]] != of_key[orders[1][-1]]:
            continue
        if of_value[orders[2][-1]] == product.result[orders[3][-1]]:
            orders[3] = [orders[3].index(axis) for axis in range(len(letters))]
            return become(node, "_Attention", [query, key, value, *mask], orders=orders, **options)


def _order(letters: str, leading: str, of_scores: str) -> list[int]:
    """The axes named `leading`, then the one that the scores lack. Empty if it has others."""
    features = "".join(x for x in letters if x not in of_scores)
    wanted = leading + features
    return [letters.index(x) for x in wanted] if sorted(wanted) == sorted(letters) else []


def _steps(weights: Output) -> tuple[list[Output], list[Output], dict[str, Any]]:
    """The values from the weights back to the product that gives the scores, and any mask."""
    steps, masks, options = [weights], [], {}
    zeroed = match(("SelectV2", "mask", "weights", 0.0), weights, {})
    steps += [zeroed["weights"]] if zeroed else []
    if steps[-1].node.op != "Softmax":
        return [], [], {}
    steps.append(steps[-1].node.inputs[0])
    if shifted := match(("AddV2", "scores", 1e-9), steps[-1], {}):  # as in Hugging Face's models
        steps.append(shifted["scores"])
    masked = steps[-1]
    found = match(("SelectV2", "mask", "scores", "fill"), masked, {})
    if found and (fill := number(found["fill"])) is not None and -torch.inf < fill <= _HIGHEST_FILL:
        steps.append(found["scores"])
        masks, options = [_without_ones(found["mask"], found["scores"].type)], {"fill": fill}
    elif masked.node.op in ("Add", "AddV2"):
        scores, *masks = sorted(
            masked.node.inputs, key=lambda x: not _product(_unscaled(x)[0].node)
        )
        steps.append(scores)
    if zeroed and not (options and found and found["mask"] == zeroed["mask"]):
        return [], [], {}
    scores, scale = _unscaled(steps[-1])
    options |= {"zeroes": True} if zeroed else {}
    options |= {"scale": scale} if scale != 1 else {}
    return [*steps, scores], masks, options


def _without_ones(mask: Output, scores: Type) -> Output:
    """Keras starts from a true mask as large as the scores."""
    found = match(("LogicalAnd", "ones", "mask"), mask, {})
    is_idle = found and is_filled(found["ones"], 1) and found["ones"].type.shape == scores.shape
    return found["mask"] if found and is_idle else mask


def _layer(node: Node) -> str:
    return re.sub(r"(einsum(_\d+)?/)?[^/]*$", "", node.name, count=1)

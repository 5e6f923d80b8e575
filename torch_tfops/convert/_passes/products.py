"""Recognises dense layers, so that a product and its bias are one call."""

from typing import Any

from torch_tfops.convert._graph import Node, Output, Region, rewrite, users
from torch_tfops.convert._passes.matching import become, is_float, is_shape_of, match, numbers
from torch_tfops.convert._passes.pruning import prune

Users = dict[Output, list[Node | None]]


def fuse(root: Region) -> None:
    for rule in _product, _tensordot, _einsum:
        rewrite(root, rule)
    prune(root)
    used_by = users(root)
    rewrite(root, lambda node, region: _dense(node, used_by))
    rewrite(root, lambda node, region: _gates(node, region, used_by))
    prune(root)


def _product(node: Node, region: Region) -> None:
    """A `_Product` sums over the last `axes` of its input, and the first of its kernel."""
    is_plain = not (node.attrs.get("transpose_a") or node.attrs.get("transpose_b"))
    if node.op == "MatMul" and is_plain and is_float(node[0]):
        become(node, "_Product", node.inputs)


def _tensordot(node: Node, region: Region) -> None:
    """`tf.tensordot` joins the leading axes for a matrix product, and splits them again."""
    pattern = "Reshape", ("_Product", ("Reshape", "x", "joined"), "kernel"), "split"
    if node.op != "Reshape" or not (found := match(pattern, node[0], {})):
        return
    x, kernel = found["x"], found["kernel"]
    if x.node.op == "Transpose" and numbers(x.node.inputs[1]) == _axes(x):
        x = x.node.inputs[0]
    shape: Any = x.type.shape
    sizes: Any = kernel.type.shape
    if not shape or not sizes or None in sizes or shape[-1] != sizes[0]:
        return
    if _keeps_leading_sizes(found["split"], x, sizes[1]):
        become(node, "_Product", [x, kernel])


def _axes(x: Output) -> list[int]:
    return list(range(len(x.type.shape or ())))


def _keeps_leading_sizes(split: Output, x: Output, width: int) -> bool:
    if split.constant is not None:
        return numbers(split) == [*(x.type.shape or ())[:-1], width]
    pattern = "ConcatV2", ("GatherV2", "shape", "leading", "axis"), "last", "along"
    found = len(split.node.inputs) == 3 and match(pattern, split, {})
    if not found or not is_shape_of(found["shape"], x):
        return False
    return [numbers(found["leading"]), numbers(found["last"])] == [_axes(x)[:-1], [width]]


def _einsum(node: Node, region: Region) -> None:
    """As in the projections of attention: `abc,cde->abde` and `abcd,cde->abe`."""
    if node.op != "Einsum" or len(node.inputs) != 2 or not is_float(node[0]):
        return
    operands, _, result = node.attrs["equation"].partition("->")
    first, second = operands.split(",")
    shape, sizes = (x.type.shape for x in node.inputs)
    axes = len(set(first) & set(second))
    is_plain = all(len(set(x)) == len(x) and x.isalpha() for x in (first, second, result))
    if not (is_plain and shape and sizes and None not in sizes and 0 < axes < len(sizes)):
        return
    is_summed = first[-axes:] == second[:axes] and shape[-axes:] == sizes[:axes]
    if is_summed and result == first[:-axes] + second[axes:]:
        become(node, "_Product", node.inputs, axes=axes)


def _is_only_use(x: Output, used_by: Users) -> bool:
    return len(used_by.get(x, ())) == 1


def _takes_bias(x: Output, bias: Output, used_by: Users) -> bool:
    product = x.node
    if product.op != "_Product" or len(product.inputs) != 2 or not _is_only_use(x, used_by):
        return False
    sizes = product.inputs[1].type.shape
    is_fixed = sizes is not None and None not in sizes
    return is_fixed and bias.type.shape == (sizes or ())[product.attrs.get("axes", 1) :]


def is_addition(node: Node) -> bool:
    is_last = node.attrs.get("data_format", "NHWC") == "NHWC"
    return node.op in ("Add", "AddV2", "BiasAdd") and is_last


def _dense(node: Node, used_by: Users) -> None:
    if is_addition(node) and _takes_bias(node.inputs[0], node.inputs[1], used_by):
        (product, _), bias = node.inputs
        become(node, "_Product", [*product.inputs, bias], **product.attrs)


def _gates(node: Node, region: Region, used_by: Users) -> None:
    """A recurrent cell's `x @ a + h @ b + bias`. A scan then takes the bias out of its loop."""
    if not is_addition(node) or not is_addition(node.inputs[0].node):
        return
    total, bias = node.inputs
    parts = total.node.inputs
    is_matrix = all(len(x.type.shape or ()) == 2 and not x.node.attrs for x in parts)
    take_bias = all(_takes_bias(x, bias, used_by) for x in parts)
    if is_matrix and take_bias and _is_only_use(total, used_by):
        first, second = (x.node for x in parts)
        biased = region.add(f"{node.name}/first", "_Product", [*first.inputs, bias], first.types[0])
        become(node, "_AddProduct", [biased, *second.inputs])

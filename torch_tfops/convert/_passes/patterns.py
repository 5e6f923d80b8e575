"""Recognises layers that Keras and TensorFlow spell out in arithmetic, so that one kernel runs."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_tfops.convert._graph import Node, Output, Region, rewrite, users
from torch_tfops.convert._passes.matching import (
    as_vector,
    become,
    is_along_last,
    is_float,
    is_shape_of,
    match,
    number,
    numbers,
)
from torch_tfops.convert._passes.plumbing import UPDATES
from torch_tfops.convert._passes.pruning import prune

_RSQRT = "Rsqrt", ("AddV2", "variance", "epsilon")
_SLOPES = ("Mul", _RSQRT, "scale"), _RSQRT
_NORMALIZATIONS = [
    form
    for slope in _SLOPES
    for form in [
        ("AddV2", ("Mul", "x", slope), ("Sub", "offset", ("Mul", "mean", slope))),
        ("AddV2", ("Mul", "x", slope), ("Mul", ("Neg", "mean"), slope)),
        ("AddV2", ("Mul", ("Sub", "x", "mean"), slope), "offset"),
    ]
]
_CENTER = "StopGradient", "mean"
_CENTERED = "Sub", "x", _CENTER
_VARIANCES = [
    ("Mean", ("SquaredDifference", "x", _CENTER), "axes"),
    (
        "Maximum",
        ("Sub", ("Mean", ("Square", _CENTERED), "axes"), ("Square", ("Mean", _CENTERED, "axes"))),
        0.0,
    ),
]
_HALF, _ROOT = ("Mul", 0.5, "x"), math.sqrt(2)
_RAMP = "Relu6", ("AddV2", "x", 3.0)
_ACTIVATIONS = [
    ("_HardSwish", ("Mul", "x", ("RealDiv", _RAMP, 6.0))),
    ("_Silu", ("Mul", "x", ("Sigmoid", ("Mul", 1.0, "x")))),
    ("_Silu", ("Mul", "x", ("Sigmoid", "x"))),
    ("_Gelu", ("Mul", _HALF, ("Erfc", ("Mul", ("Neg", "x"), 1 / _ROOT)))),
    ("_Gelu", ("Mul", _HALF, ("AddV2", 1.0, ("Erf", ("RealDiv", "x", _ROOT))))),
]


def fuse(root: Region) -> None:
    for rule in (
        _fold_cast,
        _rounded_ratio,
        _reshaped_back,
        _dilated,
        _resize,
        _activation,
        _moments,
        _normalization,
    ):
        rewrite(root, rule)
    prune(root)
    used_by = users(root)
    rewrite(root, lambda node, region: _normalization_by_moments(node, region, used_by))
    prune(root)


def _fold_cast(node: Node, region: Region) -> None:
    if node.op == "Cast" and number(node.inputs[0]) is not None and is_float(node[0]):
        value: Any = node.inputs[0].constant
        become(node, "Const", [], value=value.to(node.attrs["DstT"]))


def _rounded_ratio(node: Node, region: Region) -> None:
    """A rounded ratio of two sizes is the same in any precision, so Python may compute it."""
    integers = torch.int32, torch.int64

    def is_whole(x: Output) -> bool:
        is_cast = x.node.op == "Cast" and x.node.inputs[0].type.dtype in integers
        return is_cast or ((value := number(x)) is not None and value.is_integer())

    if node.op in ("Floor", "Ceil") or (node.op == "Cast" and node.attrs["DstT"] in integers):
        ratio = node.inputs[0].node
        if ratio.op == "RealDiv" and all(map(is_whole, ratio.inputs)):
            name, attrs = f"{node.name}/ratio", ratio.attrs | {"_is_rounded": True}
            node.inputs = [region.add(name, ratio.op, ratio.inputs, ratio.types[0], **attrs)]


def _reshaped_back(node: Node, region: Region) -> list[Output] | None:
    """Keras 3 reshapes a bias to four dimensions, and then squeezes it."""
    source, shape = node[0], node.types[0].shape if node.types else None
    while shape is not None and None not in shape and source.node.op in ("Reshape", "Squeeze"):
        source = source.node.inputs[0]
        if source.type.shape == shape:
            return [source]
    return None


def _dilated(node: Node, region: Region) -> None:
    """TensorFlow dilates some convolutions by moving pixels into the batch, and back."""
    for op in ("Conv2D", "DepthwiseConv2dNative") if node.op == "BatchToSpaceND" else ():
        moved = "SpaceToBatchND", "x", "rates", "paddings"
        found = match((node.op, (op, moved, "filter"), "rates", "crops"), node[0], {})
        attrs = node.inputs[0].node.attrs
        if found and found["rates"].constant is not None and found["rates"].type.shape == (2,):
            steps = attrs["strides"] + attrs["dilations"]
            if (attrs["padding"], attrs["data_format"], max(steps)) == ("VALID", "NHWC", 1):
                inputs = [found[name] for name in ("x", "filter", "rates", "paddings", "crops")]
                return become(node, "_Dilated", inputs, is_depthwise=op != "Conv2D")


def _resize(node: Node, region: Region) -> None:
    """`tf.image.resize` spells its filters as a scaling by the ratio of the sizes."""
    old = "StridedSlice", "shape", "begin", "end", "strides"
    ratio = "RealDiv", ("Cast", "size"), ("Cast", old)
    found = node.types and match(("ScaleAndTranslate", "x", "size", ratio, "shift"), node[0], {})
    if not found or not is_shape_of(found["shape"], found["x"]):
        return
    given = [numbers(found[name]) for name in ("begin", "end", "strides", "shift")]
    if given == [[1], [3], [1], [0, 0]]:
        options = {key: node.attrs[key] for key in ("kernel_type", "antialias")}
        become(node, "_Resize", [found["x"], found["size"]], **options)


def _activation(node: Node, region: Region) -> None:
    for op, pattern in _ACTIVATIONS if node.op == "Mul" and is_float(node[0]) else ():
        if found := match(pattern, node[0], {}):
            return become(node, op, [found["x"]])


def _moments(node: Node, region: Region) -> list[Output] | None:
    """The variance, and from then on the mean, come from one node."""
    if node.op not in ("Mean", "Maximum") or not is_float(node[0]):
        return None
    for pattern in _VARIANCES:
        found = match(pattern, node[0], {})
        if not found or not match(("Mean", "x", "axes"), found["mean"], found):
            continue
        mean, axes, shape = found["mean"], found["axes"].constant, found["x"].type.shape
        kept = [mean.node, node]
        if node.op == "Maximum":
            squares, shift = (x.node for x in node.inputs[0].node.inputs)
            kept = [mean.node, squares, shift.inputs[0].node]
        if axes is None or not shape or not all(x.attrs["keep_dims"] for x in kept):
            return None
        dims = sorted({axis % len(shape) for axis in axes.flatten().tolist()})
        become(mean.node, "_Moments", [found["x"]], axes=dims)
        mean.node.types *= 2
        return [mean.node[1]]
    return None


def _normalization(node: Node, region: Region) -> None:
    if node.op not in ("Add", "AddV2") or not is_float(node[0]):
        return
    for pattern in _NORMALIZATIONS:
        found = match(pattern, node[0], {})
        if found and (epsilon := found["epsilon"].constant) is not None and epsilon.ndim == 0:
            # Elsewhere, the parameters could give the result more dimensions than x has.
            if found["x"].type.shape is None or found["x"].type.shape != node.types[0].shape:
                continue
            dtype = node.types[0].dtype
            for name, value in ("scale", 1), ("offset", 0):
                if name not in found:
                    found[name] = region.add_integers(f"{node.name}/{name}", value, dtype)
            shape: Any = node.types[0].shape or (None,)
            vectors = [as_vector(found[x], shape) for x in ("mean", "variance", "offset", "scale")]
            return become(node, "_Normalize", [found["x"], *vectors, found["epsilon"]])


def _normalization_by_moments(
    node: Node, region: Region, used_by: dict[Output, list[Node | None]]
) -> list[Output] | None:
    """Normalising by the input's own moments has kernels with a shorter backward pass."""
    if node.op != "_Normalize":
        return None
    x, mean, variance, offset, scale, epsilon = node.inputs
    shape: Any = x.type.shape
    moments = mean.node
    if moments.op != "_Moments" or [mean, variance] != moments.outputs or moments.inputs != [x]:
        return None
    last, axes = len(shape) - 1, moments.attrs["axes"]
    if shape[last] is None or not all(is_along_last(y, shape) for y in (offset, scale)):
        return None
    if axes == [last]:
        become(node, "_LayerNorm", [x, offset, scale, epsilon])
    elif axes == list(range(last)) and _feed_only_updates(moments, node, used_by):
        # The updates come before this node, and its parameters may be read after the moments.
        early = _before(moments, region)
        if early is not None and all(early(y.node) for y in (offset, scale, epsilon)):
            become(moments, "_BatchNorm", [x, offset, scale, epsilon])
            moments.types.append(node.types[0])
            return [moments[2]]
    return None


def _feed_only_updates(moments: Node, node: Node, used_by: dict[Output, list[Node | None]]) -> bool:
    """Whether no gradient can reach the moments, except through `node`."""
    pending, seen = [moments], {node}
    while pending:
        for user in (user for x in pending.pop().outputs for user in used_by.get(x, ())):
            if user is None or user.regions or len(seen) > 32:
                return False
            if user not in seen and user.op not in UPDATES:
                seen.add(user)
                pending.append(user)
    return True


def _before(moments: Node, region: Region) -> Callable[[Node], bool] | None:
    """A test of whether a value exists when `moments` runs. Constants exist everywhere."""
    later = set()
    for node in reversed(region.nodes):
        if node is moments:
            return lambda node: node.op in ("Const", "_Variable") or node not in later
        later.add(node)
    return None

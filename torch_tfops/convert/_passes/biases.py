"""Hands each convolution the bias that follows it, and lets a ReLU overwrite the result."""

from dataclasses import replace

from torch_tfops.convert._graph import Node, Region, rewrite, users
from torch_tfops.convert._passes.matching import as_vector, become, is_float
from torch_tfops.convert._passes.products import Users, is_addition
from torch_tfops.convert._passes.pruning import prune

_CONVOLUTIONS = (
    *("Conv2D", "Conv3D", "DepthwiseConv2dNative"),
    *("Conv2DBackpropInput", "Conv3DBackpropInputV2"),
)


def fuse(root: Region) -> None:
    used_by = users(root)
    rewrite(root, lambda node, region: _biased(node, region, used_by))
    rewrite(root, lambda node, region: _overwriting(node, region, used_by))
    prune(root)


def _biased(node: Node, region: Region, used_by: Users) -> None:
    if not is_addition(node) or not is_float(node[0]) or not (shape := node.inputs[0].type.shape):
        return
    # In 1-D, TensorFlow convolves an image of one row, in a scope of its own.
    steps = [node.inputs[0]]
    if (squeeze := steps[0].node).op == "Squeeze" and squeeze.attrs["squeeze_dims"] in ([1], [-3]):
        steps.append(squeeze.inputs[0])
    source, bias = steps[-1].node, as_vector(node.inputs[1], shape)
    if source.op not in _CONVOLUTIONS or source.attrs.get("data_format", "NHWC")[-1] != "C":
        return
    if shape[-1] is None or bias.type.shape != shape[-1:] or node.types[0].shape != shape:
        return
    # A convolution in another layer or region must stay there.
    scope = _scope(source) if len(steps) == 1 else _scope(squeeze).rpartition("/")[0]
    if scope != _scope(node) or source not in reversed(region.nodes):
        return
    if any(len(used_by.get(x, ())) != 1 for x in steps):
        return
    op, inputs = f"_Biased{source.op}", [*source.inputs, bias]
    if len(steps) == 1:
        return become(node, op, inputs, **source.attrs)
    region.nodes.append(replace(source, name=f"{node.name}/convolution", op=op, inputs=inputs))
    become(node, "Squeeze", [region.nodes[-1][0]], **squeeze.attrs)


def _overwriting(node: Node, region: Region, used_by: Users) -> None:
    if node.op != "Relu" or len(used_by.get(x := node.inputs[0], ())) != 1:
        return
    is_own = _scope(x.node) == _scope(node) and x.node in reversed(region.nodes)
    # Of a 1-D convolution, only the squeeze that `_biased` made knows the result.
    source = x.node.inputs[0] if x.node.op == "Squeeze" and x.node.inputs[0] not in used_by else x
    if is_own and source.node.op.startswith("_Biased"):
        node.op = "_ReluInPlace"


def _scope(node: Node) -> str:
    return node.name.rpartition("/")[0]

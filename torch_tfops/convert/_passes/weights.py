"""Decides what is a parameter where the graph does not say: frozen weights, and an RNN's state.

Freezing turns a variable into a constant, but leaves the node that read it, which gives it away.
Optimisers of graphs remove even that. Then a weight is known by its use, as a kernel or a bias, and
by a name or by values that look learned, which a filter bank's or a Fourier basis's do not.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops.convert._graph import (
    Names,
    Node,
    Output,
    Region,
    Variable,
    ancestors,
    split_tensor_name,
    users,
    walk,
)
from torch_tfops.convert._passes.products import Users

_CONVOLUTIONS = "Conv2D", "Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2"
_NORM = {1: "gamma", 2: "beta", 3: "moving_mean", 4: "moving_variance"}
_LSTM = {0: "kernel", 1: "input_peephole", 2: "forget_peephole", 3: "output_peephole", 4: "bias"}
# For each op, the Keras name of the weight that an input would be.
_ROLES: dict[str, dict[int, str]] = {
    **{op: {1: "kernel"} for op in ("Conv2D", "Conv3D", "_Dilated", "Dilation2D")},
    **{op: {1: "kernel"} for op in ("Conv2DBackpropInput", "Conv3DBackpropInputV2")},
    **{op: {0: "kernel", 1: "kernel"} for op in ("MatMul", "Einsum", "BatchMatMul")},
    **{op: {0: "kernel", 1: "kernel"} for op in ("BatchMatMulV2", "BatchMatMulV3")},
    **{op: _NORM for op in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")},
    **{op: {0: "embeddings"} for op in ("Gather", "GatherV2", "SparseSegmentSum")},
    **{op: {0: "embeddings"} for op in ("SparseSegmentMean", "SparseSegmentSqrtN")},
    **{op: {1: "bias"} for op in ("BiasAdd", "BiasAddV1")},
    **{op: {1: "beta", 2: "gamma"} for op in ("_LayerNorm", "_BatchNorm")},
    **{op: {3: "kernel"} for op in ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")},
    **{op: {4 + i: x for i, x in _LSTM.items()} for op in ("BlockLSTM", "BlockLSTMV2")},
    "LSTMBlockCell": {3 + i: x for i, x in _LSTM.items()},
    "GRUBlockCell": {2: "gate_kernel", 3: "candidate_kernel", 4: "gate_bias", 5: "candidate_bias"},
    "DepthwiseConv2dNative": {1: "depthwise_kernel"},
    "BatchNormWithGlobalNormalization": {1: _NORM[3], 2: _NORM[4], 3: "beta", 4: "gamma"},
    "_Normalize": {1: _NORM[3], 2: _NORM[4], 3: "beta", 4: "gamma"},
    "_Product": {0: "kernel", 1: "kernel", 2: "bias"},
    "_AddProduct": {2: "recurrent_kernel"},
}
_BY_CHANNEL = {"Add": "bias", "AddV2": "bias", "Mul": "scale"}
_REARRANGING = (
    *("Reshape", "ExpandDims", "Squeeze", "Transpose", "Cast", "Split", "SplitV", "Unpack"),
    *("StridedSlice", "Slice", "Concat", "ConcatV2", "Pack", "FakeQuantWithMinMaxVars"),
)
_LARGE_PRIME = 2**31 - 1  # whose multiples scatter over any tensor
_PASSING = "Identity", "Enter", "RefEnter", "Switch", "RefSwitch"
_WEIGHT = re.compile(r"kernel|weight|bias|gamma|beta|embedding|(^|[/_])[wbu]\d*(_\d+)*$", re.I)
_STATISTIC = re.compile(r"(moving|running|pop\w*)_?(mean|var|std)|(^|/)(mean|var\w*ce)$", re.I)
_DESIGNED = re.compile("stft|dft|fft|dct|fourier|mel_|cqt|sobel|blur|anchor|prior", re.I)
_READ = re.compile(r"/ReadVariableOp(_\d+)?(/resource)?$|/embedding_lookup(_\d+)?/\d+$")
# The end of a name that tells only of ops, not of a layer. Folding gives a constant such a name.
_OPS = re.compile(
    r"(/(MatMul|BiasAdd|Conv\dD|Cast|Tensordot|[eE]insum|batchnorm|convolution|depthwise|ExpandDims"
    r"|Reshape|Squeeze|[tT]ranspose|FusedBatchNorm\w*|[mM]ul|[aA]dd|[sS]ub|Neg|split|while|GatherV2"
    r"|strided_slice|unstack|concat|\w*PartitionedCall|input/|Shape|[rR]ead|[^/]*__cf__[^/]*)"
    r"(_\d+)*)+$"
)
# The names that TensorFlow makes up for an op's operand, or for a constant that it has folded.
_MADE_UP = re.compile(
    r"(^|/)((const|unknown|\d+)(_\d+)?|(matmul|add|mul|sub|\w*div)\w*/[abxy]|conv\w*/filter"
    r"|gather\w*/params|biasadd\w*/bias|.*__cf__.*)$",
    re.IGNORECASE,
)


def thaw(roots: Sequence[Region], graph_def: Any, is_from_file: bool) -> None:
    """Makes variables of the weights of a frozen graph. The regions are those of its modes."""
    if any(_is_weight_variable(node) for root in roots for node in walk(root)):
        return
    were_read = _former_variables(graph_def)
    if not were_read and not is_from_file:
        return
    finder = _Finder(were_read)
    for root in roots:
        finder.search(root)
    for node in (node for root in roots for node in walk(root)):
        if node.op == "Const" and node.name in finder.found:
            node.op, node.attrs = "_Variable", {"variable": finder.found[node.name]}


def _is_weight_variable(node: Node) -> bool:
    return node.op == "_Variable" and node.attrs["variable"].value.is_floating_point()


def _former_variables(graph_def: Any) -> set[str]:
    """The constants that lead to what was a variable's read."""
    nodes = {node.name: node for node in graph_def.node}
    found = set()
    for node in nodes.values():
        is_read = node.op == "Identity" and re.search(r"/(read|ReadVariableOp(_\d+)?)$", node.name)
        while is_read and node is not None and node.op in _PASSING:
            node = nodes.get(split_tensor_name(node.input[0])[0])
        if node is not None and node.op == "Const" and (is_read or _READ.search(node.name)):
            found.add(node.name)
    return found


class _Finder:
    def __init__(self, were_read: set[str]) -> None:
        self.were_read, self.names = were_read, Names()
        self.found: dict[str, Variable] = {}  # by the name of the constant

    def search(self, root: Region) -> None:
        used_by = users(root)
        computed = _computed(root)
        # Kernels go first, since a bias is known by the product that it is added to.
        constants = [node for node in walk(root) if node.op == "Const" and _is_float(node[0])]
        place = {node: place for place, node in enumerate(walk(root))}
        uses = {node: next(_uses(node[0], used_by, computed), None) for node in constants}
        for node in sorted(constants, key=lambda x: place[use[0]] if (use := uses[x]) else 0):
            if node.name not in self.found and self._is_weight(node, uses[node]):
                self.found[node.name] = self._variable(node, uses[node], used_by)

    def _is_weight(self, node: Node, use: tuple[Node, str] | None) -> bool:
        value = node.attrs["value"]
        if node.name in self.were_read:
            return value.ndim > 0 or use is not None
        if use is None or value.ndim == 0:
            return False
        (user, role), last = use, node.name.rpartition("/")[2]
        is_named = bool(_WEIGHT.search(last) or _STATISTIC.search(last))
        is_named = is_named and not _MADE_UP.search(node.name)
        # Where reads are left, any other constant is the author's own, unless it was folded.
        may_be_learned = not self.were_read or bool(_OPS.search(node.name))
        may_be_learned = may_be_learned and not _DESIGNED.search(node.name)
        if user.op in _BY_CHANNEL:
            is_vector = value.numel() == max(value.shape) == value.shape[-1]
            is_likely = is_named or (may_be_learned and _looks_learned(value))
            is_in_layer = "batchnorm" in node.name or self._follows_weight(user)
            return is_likely and is_vector and is_in_layer
        if is_named or not may_be_learned:
            return is_named
        if role in ("bias", *_NORM.values()):
            return self._follows_weight(user) if role == "bias" else len(value.unique()) > 1
        return value.ndim > 1 and _looks_learned(value)

    def _follows_weight(self, user: Node) -> bool:
        """Whether the node is a layer with a kernel, or directly takes the result of one."""
        passing = (*_REARRANGING, *_BY_CHANNEL, "BiasAdd")
        chain = ancestors([user], lambda x: x is user or x.op in passing)
        layers = [x.node for node in chain for x in node.inputs if x.node.op in _ROLES] + [user]
        sources = ancestors(
            (x.node for layer in layers for x in layer.inputs),
            lambda x: x.op in (*_REARRANGING, "Const"),
        )
        return any(node.name in self.found for node in sources)

    def _variable(self, node: Node, use: tuple[Node, str] | None, used_by: Users) -> Variable:
        name, role = node.name, use[1] if use else "weight"
        if _READ.search(name) or _OPS.search(name):
            name = self._in_layer(_READ.sub("", name), role)
        elif _MADE_UP.search(name):
            user = use[0] if use else next(filter(None, used_by[node[0]]), node)
            name = self._in_layer(user.name.rpartition("/")[0] or user.name, role)
        is_statistic = role.startswith("moving") or _STATISTIC.search(name)
        return Variable(self.names.fresh(name), node.attrs["value"], not is_statistic)

    def _in_layer(self, op: str, role: str) -> str:
        """Keras's name for the weight that has this role, in the layer of that op."""
        # A layer `conv1d_2` may hold a scope `conv1d`.
        scope = re.sub(r"(^|/)(\w+?)(_\d+)?/\2$", r"\1\2\3", _OPS.sub("", op))
        if role == "kernel" and f"{scope}/depthwise_kernel" in self.names.counts:
            role = "pointwise_kernel"
        elif f"{scope}/{role}" in self.names.counts and re.search("lstm|gru|rnn", scope):
            role = f"recurrent_{role}"
        return f"{scope}/{role}"


def _is_float(x: Output) -> bool:
    return x.constant is not None and x.constant.is_floating_point() and x.constant.numel() > 0


def _computed(root: Region) -> set[Node]:
    """The nodes whose values are not just rearranged constants."""
    found = set()
    for node in walk(root):
        is_rearranged = node.op in _REARRANGING and all(
            x.node.op in ("Const", *_REARRANGING) and x.node not in found for x in node.inputs
        )
        if node.op != "Const" and not is_rearranged:
            found.add(node)
    return found


def _uses(x: Output, used_by: Users, computed: set[Node]) -> Iterator[tuple[Node, str]]:
    """The ops that take a constant as a weight, with its role there."""
    for user in filter(None, used_by.get(x, ())):
        if role := _ROLES.get(user.op, {}).get(user.inputs.index(x)) or _BY_CHANNEL.get(user.op):
            yield user, "depthwise_kernel" if user.attrs.get("is_depthwise") else role
        elif user not in computed or (user.op in ("Reshape", "Cast") and user.inputs[0] == x):
            for output in user.outputs:
                yield from _uses(output, used_by, computed)


def _looks_learned(value: Tensor) -> bool:
    """Learned values hardly repeat, and are mostly small. A sinusoid's are mostly near its peak."""
    sizes = value.flatten().abs().float()
    # Few enough that values which were stored as float16 still differ.
    sample = sizes[torch.arange(min(len(sizes), 256), device="cpu") * _LARGE_PRIME % len(sizes)]
    is_round = bool((sample * 16 == (sample * 16).round()).all())
    is_sinusoid = value.ndim > 1 and len(sample) == 256 and sample.mean() > 0.58 * sample.max()
    return not (is_round or is_sinusoid) and len(sample.unique()) > 0.75 * len(sample)


def demote_recurrent_state(root: Region) -> None:
    """Keras 2 marks a stateful RNN's state as trainable, though each call overwrites it."""
    for node in walk(root):
        if node.op != "AssignVariableOp" or node.inputs[0].node.op != "_Variable":
            continue
        target = node.inputs[0].node
        variable = target.attrs["variable"]
        is_unnamed = re.fullmatch(r"Variable(_\d+)?", variable.name.rpartition("/")[2])
        if variable.is_trainable and (is_unnamed or node.inputs[1].node.op == "_While"):
            sources = ancestors([node.inputs[1].node])
            is_recurrent = target in sources and variable.value.ndim > 1
            if is_recurrent and not sources.isdisjoint(root.params):
                target.attrs["variable"] = variable._replace(is_trainable=False)


def filters(root: Region) -> Iterator[Tensor]:
    """The variables that ungrouped, channels-last convolutions take as their filters."""
    for node in walk(root):
        if node.op not in _CONVOLUTIONS or node.attrs.get("data_format", "NHWC")[-1] != "C":
            continue
        source = node.inputs[1].node
        while source.op in ("ExpandDims", "Identity", "ReadVariableOp"):
            source = source.inputs[0].node
        if source.op == "_Variable":
            value = source.attrs["variable"].value
            images = node.types[0] if "Backprop" in node.op else node.inputs[0].type
            if value.ndim > 2 and (images.shape or [None])[-1] in (None, value.shape[-2]):
                yield value

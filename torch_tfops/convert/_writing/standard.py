"""Finds the layers that torch or this package already has a class for."""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from torch_tfops.convert._state import Item, State, is_uniform
from torch_tfops.convert._table.layers import batch_norm_training
from torch_tfops.convert._writing.expressions import literal
from torch_tfops.convert._writing.layers import Call, Layer, key_of

_POOLS = {"tfops.max_pool": "MaxPool", "tfops.avg_pool": "AvgPool"}
_STATISTICS = "moving_mean", "moving_variance"
# The places of the mean, variance, offset, scale and epsilon among the arguments.
_NORMALIZATIONS = {
    "tfops.batch_normalization": (1, 2, 3, 4, 5),
    "tfops.batch_norm_with_global_normalization": (1, 2, 3, 4, 5),
    "tfops.fused_batch_norm": (3, 4, 2, 1, 5),
}


def standard_layer(
    layer: Layer, weights: dict[str, Item], state: State, has_both_modes: bool
) -> str | None:
    """The call of a constructor, if that class does in each mode just what this layer does."""
    training, inference = (layer.calls.get(mode, []) for mode in (True, False))
    if layer.children or not all(map(_is_unary, training + inference)):
        return None
    if weights:
        # Every call must fit, and a shared layer has several.
        pairs = itertools.product(training, inference)
        found = {_batch_norm(*pair, weights, state) for pair in pairs}
    elif has_both_modes and not inference:
        found = set(map(_dropout, training))
    else:
        found = set(map(_pooling, training + inference))
    return found.pop() if len(found) == 1 else None


def _is_unary(call: Call) -> bool:
    values = [x for x in call.params if isinstance(x, fx.Node)]
    is_plain = all(isinstance(step, fx.Node) for step in call.steps)
    return is_plain and len(values) == len(call.results) == 1


def _spelling(node: Any) -> str | None:
    return getattr(node.target, "spelling", None)


def _is_all(call: Call, node: Any) -> bool:
    """Whether the node is the call's one step, and takes its argument."""
    return call.steps == [node] and list(node.args[:1]) == call.params[:1]


def _dropout(call: Call) -> str | None:
    [node] = call.results
    if _spelling(node) == "functional.dropout" and _is_all(call, node) and len(call.params) == 1:
        return f"torch.nn.Dropout({literal(node.args[1])})"
    return None


def _pooling(call: Call) -> str | None:
    node: Any = call.results[0]
    if _spelling(node) not in _POOLS or not _is_all(call, node) or len(node.all_input_nodes) > 1:
        return None
    options = {"pool_size": node.args[1], **node.kwargs}
    keywords = ", ".join(f"{key}={literal(value)}" for key, value in options.items())
    rank = 3 if node.meta["op"].endswith("3D") else 2
    return f"tfops.nn.{_POOLS[str(_spelling(node))]}{rank}d({keywords})"


def _batch_norm(
    training: Call, inference: Call, weights: dict[str, Item], state: State
) -> str | None:
    node: Any = training.results[0]
    if node.target is not batch_norm_training or not _is_all(training, node):
        return None
    expected = {"gamma": 1.0, "beta": 0.0, "moving_mean": None, "moving_variance": None}
    operands = _inference_operands(inference, node.kwargs)
    if operands is None or not set(_STATISTICS) <= weights.keys() <= expected.keys():
        return None
    prefix = f"{training.layer.path}."
    for (name, default), *pair in zip(expected.items(), node.args[1:], operands, strict=True):
        for path in map(key_of, pair):
            if name in weights and path != prefix + name:
                return None
            if name not in weights and not _is_filled(path, default, state):
                return None
    if any(item.is_parameter == (name in _STATISTICS) for name, item in weights.items()):
        return None
    if len({(item.value.shape, item.value.dtype) for item in weights.values()}) > 1:
        return None
    mean = weights["moving_mean"].value
    options = {**node.kwargs, "center": "beta" in weights, "scale": "gamma" in weights}
    options |= {"num_features": mean.numel(), "dtype": mean.dtype}
    defaults = {"axis": -1, "center": True, "scale": True, "unbiased_variance": False}
    defaults |= {"momentum": 0.99, "epsilon": 0.001, "dtype": torch.float32}  # type: ignore[dict-item]
    chosen = [f"{key}={literal(x)}" for key, x in options.items() if defaults.get(key) != x]
    return f"tfops.nn.BatchNormalization({', '.join(chosen)})" if mean.ndim == 1 else None


def _inference_operands(call: Call, options: dict[str, Any]) -> list[fx.Node] | None:
    """The scale, offset, mean and variance, if the call only normalises as `options` say."""
    node: Any = call.results[0]
    steps = [node]
    if node.target is operator.getitem and node.args[1] == 0:
        steps.insert(0, node := node.args[0])
    if (places := _NORMALIZATIONS.get(str(_spelling(node)))) is None:
        return None
    *operands, epsilon = (node.args[place] for place in places)
    is_fused = _spelling(node) == "tfops.fused_batch_norm"
    axis = 1 if is_fused and node.args[6].startswith("NC") else -1
    if (is_fused and node.args[7]) or (axis, epsilon) != (options["axis"], options["epsilon"]):
        return None
    if call.steps != steps or node.args[0] is not call.params[0]:
        return None
    mean, variance, offset, scale = operands
    return [scale, offset, mean, variance]


def _is_filled(path: fx.Node | str, number: float | None, state: State) -> bool:
    """Whether it is a constant that holds only this number."""
    if not isinstance(path, str) or path not in dict(x[::-1] for x in state.constants):
        return False
    value = state.items[path].value
    return is_uniform(value) and value.flatten()[0].item() == number

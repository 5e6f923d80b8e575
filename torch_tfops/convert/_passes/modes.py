"""What differs between training and inference: fixed branches, and the ops that show the mode."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from torch_tfops.convert._graph import Node, Output, Region, rewrite, walk
from torch_tfops.convert._passes.layers import is_batch_norm_in_training
from torch_tfops.convert._passes.plumbing import read_constant_variables_in_place
from torch_tfops.convert._passes.pruning import prune

_LOGIC: dict[str, Callable[..., Any]] = {
    "LogicalNot": operator.not_,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Squeeze": lambda x: x,
}


def take_known_branches(root: Region) -> None:
    """A TF1 graph holds both modes as branches on a switch, which by now is a constant."""
    taken: dict[Output, Output] = {}

    def rule(node: Node, region: Region) -> list[Output] | None:
        if node.op != "_If" or (truth := _known(node.inputs[0])) is None:
            return None
        branch = node.regions[bool(truth)]
        region.nodes += branch.nodes
        return branch.results

    rewrite(root, rule, taken)
    if taken:
        prune(root)
        read_constant_variables_in_place(root)


def _known(x: Output) -> Any:
    if x.constant is not None:
        return x.constant.item() if x.constant.ndim == 0 else None
    is_to_bool = x.node.op == "Cast" and x.type.dtype == torch.bool
    if not is_to_bool and x.node.op not in _LOGIC:
        return None
    values = [_known(y) for y in x.node.inputs]
    return None if None in values else _LOGIC.get(x.node.op, bool)(*values)


def draws_noise(root: Region) -> bool:
    return any("Random" in node.op or "Dropout" in node.op for node in walk(root))


def is_for_training(root: Region) -> bool:
    """Whether it has dropout, or a batch norm that takes the statistics of the batch."""
    return any(
        node.op.startswith(("_Dropout", "_BatchNormTraining"))
        or is_batch_norm_in_training(node)
        or ("Random" in node.op and "dropout" in node.name.lower())
        or (node.op.startswith("Assign") and "moving_" in _variable_name(node))
        for node in walk(root)
    )


def _variable_name(update: Node) -> str:
    source = update.inputs[0].node
    return source.attrs["variable"].name if source.op == "_Variable" else ""


def custom_gradients(root: Region) -> list[str]:
    """The names of the nodes that have one."""
    return list(dict.fromkeys(x.attrs["node"] for x in walk(root) if x.op == "_OwnGradient"))


def use_true_gradients(root: Region) -> None:
    rewrite(root, lambda node, region: node.inputs if node.op == "_OwnGradient" else None)

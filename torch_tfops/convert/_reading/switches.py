"""Finds the placeholders by which a TF1 graph is told that it is training, and its updates."""

import re
from typing import Any

import tensorflow as tf

from torch_tfops.convert._reading.subgraphs import Index, node_name

# Not `pretrained` or `constraint`.
_TRAINING = re.compile("(is|(?<!s))train(?!ed)|phase", re.IGNORECASE)
_OPPOSITE = re.compile("test|infer|eval|valid|not?_", re.IGNORECASE)
_LAYERS = re.compile("dropout|batch_?norm", re.IGNORECASE)
_UNNAMED = re.compile(r"(Placeholder|PlaceholderWithDefault|input)(_\d+)?")
# An op's type, and its name. The second form is that of a fused batch norm.
_UPDATE = re.compile(r"AssignSub\w* .*AssignMovingAvg|AssignVariableOp .*AssignNewValue")


def switches(graph_def: Any) -> list[str]:
    """Scalar booleans that are named so, or unnamed ones that dropout or batch norm branches on."""
    deciding = {
        node_name(node.input[node.op == "Switch"])
        for node in graph_def.node
        if node.op in ("Switch", "If", "StatelessIf") and _LAYERS.search(node.name)
    }
    found = []
    for node in graph_def.node:
        if not node.op.startswith("Placeholder") or node.attr["shape"].shape.dim:
            continue
        name = node.name.rpartition("/")[2]
        is_named = _TRAINING.search(name) and not _OPPOSITE.search(name)
        is_switch = is_named or (_UNNAMED.fullmatch(name) and node.name in deciding)
        if (is_switch and node.attr["dtype"].type == tf.bool) or "keras_learning_phase" in name:
            found.append(node.name)
    return found


def moves_an_average(node: Any, index: Index) -> bool:
    """Whether it updates a batch norm's statistics, itself or in a branch."""
    return any(_UPDATE.match(f"{x.op} {x.name}") for x in index.with_bodies([node]))

"""Chooses the nodes that are spelled inside the expression of their one user."""

import operator
import re
from collections.abc import Sequence
from typing import Any

from torch import fx

from torch_tfops.convert._recording import define
from torch_tfops.convert._writing.layers import Call

# The longest expression that is inlined, in characters: within one TensorFlow op, and across ops.
_LONGEST, _LONGEST_ACROSS = 48, 30
_DRAWING = re.compile("Random|Dropout|Multinomial")


def inlined(steps: Sequence[fx.Node | Call]) -> set[fx.Node]:
    """No node moves past a layer's call or an effect, and random numbers keep their order."""
    stretches: dict[fx.Node, int] = {}  # how many of those come before each node
    count = 0
    for step in steps:
        if isinstance(step, fx.Node):
            stretches[step] = count
        count += isinstance(step, Call) or bool(step.meta.get("is_effect"))

    lengths: dict[fx.Node, int] = {}
    found = set()
    for node, stretch in stretches.items():
        if node.target is define:
            found |= inlined(list(node.meta["graph"].nodes))
        elif (user := _only_user(node)) is not None and stretches.get(user) == stretch:
            is_across = user.meta["origin"] != node.meta["origin"]
            if is_across and (not node.meta["origin"] or _DRAWING.search(node.meta["op"])):
                continue
            length = _length(node, lengths)
            if length <= (_LONGEST_ACROSS if is_across else _LONGEST):
                lengths[node] = length
    return found | lengths.keys()


def is_unpacked(node: fx.Node) -> bool:
    """Whether it is one of the targets in `a, b = f()`."""
    source: Any = node.args[0] if node.target is operator.getitem else None
    return source is not None and "count" in source.meta


def _only_user(node: fx.Node) -> fx.Node | None:
    if not node.op.startswith("call") or len(node.users) != 1:
        return None
    if "count" in node.meta or node.meta.get("is_effect") or is_unpacked(node):
        return None
    [user] = node.users
    uses: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), uses.append)
    return user if uses.count(node) == 1 and not user.meta.get("has_loss") else None


def _length(node: fx.Node, lengths: dict[fx.Node, int]) -> int:
    """An estimate, which does not depend on any name that differs between layers of one kind."""

    def stand_in(x: fx.Node) -> str:
        return "x" * (9 if x.op == "get_attr" else lengths.get(x, 2) - 2)

    name = getattr(node.target, "spelling", None) or getattr(node.target, "__name__", node.target)
    arguments = re.sub(r"[\d.]+", "0", repr(fx.map_arg(node.args, stand_in)))
    is_operator = getattr(node.target, "__module__", "") == "_operator"
    return (0 if is_operator else len(str(name))) + len(arguments) + 16 * len(node.kwargs)

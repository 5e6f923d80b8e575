"""Finds the inputs and the output of a graph that was given without their names."""

import re
from collections.abc import Callable
from typing import Any

from torch_tfops.convert._reading import protos
from torch_tfops.convert._reading.subgraphs import Index, node_name

_CANDIDATES_SHOWN = 20
# What trains, saves, logs or checks a model, and is no part of its result.
_BOOKKEEPING_OPS = re.compile(r"Assign|Apply|Save|Restore|Summary|^(Assert|NoOp|Initialize)")
_BOOKKEEPING_SCOPES = re.compile(
    r"(^|/)(gradients|gradient_tape|AssignMovingAvg|Assert|report_uninitialized\w+?)(_\d+)?(/|$)"
)
# These have outputs that nothing reads in any graph with control flow or updates.
_LEFTOVERS = re.compile(r"^(Ref)?(Switch|Exit|Enter|NextIteration)$|^(Resource)?Scatter[A-MO-Z]")
_PIVOTS = re.compile(r"/(switch_[tf]|pred_id)$")


def placeholders(index: Index, results: list[str], is_left_out: Callable[[Any], bool]) -> list[str]:
    """Those that the results need, in the graph's order. One with a default keeps it."""
    nodes = index.upstream(results)
    return [
        x.name for x in nodes if x.op in ("Placeholder", "PlaceholderV2") and not is_left_out(x)
    ]


def sole_sink(index: Index) -> str:
    """The one tensor that is computed from a placeholder, and that nothing uses."""
    users: dict[str, list[str]] = {name: [] for name in index.nodes}
    for node in index.nodes.values():
        for source in node.input:
            users.setdefault(node_name(source), []).append(node.name)
    fed = [name for name, node in index.nodes.items() if node.op.startswith("Placeholder")]
    model = {name for name in _downstream(fed, users) if not _is_bookkeeping(index.nodes[name])}
    ends = [
        name
        for name, node in index.nodes.items()
        if name in model and name not in fed and _is_result(node) and model.isdisjoint(users[name])
    ]
    # A loss is used, by its gradient. So it comes after the tensors that nothing at all uses.
    unused = [name for name in ends if not users[name]]
    if len(sinks := unused or ends) == 1:
        return sinks[0]
    candidates = list(dict.fromkeys(unused + ends))
    more = len(candidates) - _CANDIDATES_SHOWN
    inputs = [name for name in fed if model.intersection(users[name])]
    raise ValueError(
        "convert: name the graph's outputs, with `outputs` or --outputs. The candidates are "
        f"{candidates[:_CANDIDATES_SHOWN]}{f' and {more} more' * (more > 0)}, and its "
        f"placeholders are {inputs}."
    )


def _downstream(names: list[str], users: dict[str, list[str]]) -> set[str]:
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += users[name]
    return found


def _is_bookkeeping(node: Any) -> bool:
    is_saver = re.match(r"save(_\d+)?/", node.name)
    return bool(
        is_saver or _BOOKKEEPING_OPS.search(node.op) or _BOOKKEEPING_SCOPES.search(node.name)
    )


def _is_result(node: Any) -> bool:
    definition = protos.definition(node.op)
    has_outputs = definition is None or bool(definition.output_arg)
    is_leftover = node.op == "Const" or _LEFTOVERS.search(node.op) or _PIVOTS.search(node.name)
    return has_outputs and not is_leftover

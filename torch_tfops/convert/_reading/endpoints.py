"""Finds the inputs and the output of a graph that was given without their names."""

import re
from collections.abc import Collection
from typing import Any

from torch_tfops.convert._reading import protos
from torch_tfops.convert._reading.subgraphs import Index, node_name
from torch_tfops.convert._reading.switches import moves_an_average

_CANDIDATES_SHOWN = 20
_PLACEHOLDERS = "Placeholder", "PlaceholderV2"
_QUEUES = re.compile("IteratorGetNext|QueueDequeue")
# What trains, saves, logs or checks a model, and is no part of its result.
_BOOKKEEPING_OPS = re.compile(r"Assign|Apply|Save|Restore|Summary|^(Assert|NoOp|Initialize)")
_BOOKKEEPING_SCOPES = re.compile(
    r"(^|/)(gradients|gradient_tape|AssignMovingAvg|Assert|assert_\w+?|report_uninitialized\w+?)(_\d+)?(/|$)"
)
# These have outputs that nothing reads in any graph with control flow or updates.
_LEFTOVERS = re.compile(
    r"^(Ref)?(Switch|Exit|Enter|NextIteration)$|^(Resource)?Scatter[A-MO-Z]|^TensorListReserve$"
)
# The pivots of `tf.cond`, and the sizes that `dynamic_rnn` computes and may not use.
_LEFTOVER_NAMES = re.compile(
    r"/(switch_[tf]|pred_id)$|(^|/)(rnn|fw|bw)(_\d+)?/(Min|Max|strided_slice(_\d+)?)$"
)
_CONTROL = re.compile("(Stateless)?(If|Case|While)")


def inputs_for(index: Index, results: list[str], switches: Collection[str]) -> list[str]:
    """The placeholders that the results need, in the graph's order. One with a default keeps it.

    An input pipeline ends at the tensors that its iterator or queue gives, which are inputs too.
    """
    queues = {name for name, node in index.nodes.items() if _QUEUES.match(node.op)}
    defaults = [
        node.name
        for node in index.nodes.values()
        if node.op == "PlaceholderWithDefault" and node_name(node.input[0]) in queues
    ]
    given = [x for node in index.upstream(results, defaults) for x in node.input]
    given = [x for x in given if x in defaults or (node_name(x) in queues and x[0] != "^")]
    plain = [x.name for x in index.upstream(results, given) if x.op in _PLACEHOLDERS]
    return [name for name in dict.fromkeys(plain + given) if name not in switches]


def sole_sink(index: Index) -> str:
    """The one tensor that is computed from a placeholder, and that nothing uses."""
    users: dict[str, list[str]] = {name: [] for name in index.nodes}
    for node in index.nodes.values():
        for source in node.input:
            users.setdefault(node_name(source), []).append(node.name)
    fed = [name for name, node in index.nodes.items() if _is_fed(node)]
    model = _downstream(fed, users, index)
    ends = [
        name
        for name, node in index.nodes.items()
        if name in model and name not in fed and _is_result(node) and model.isdisjoint(users[name])
    ]
    # A branch or loop has an Identity for each value. Once it has another use, those are spare.
    spare = {
        output
        for name in model
        if _CONTROL.fullmatch(index.nodes[name].op)
        if any(model.intersection(users[x]) for x in users[name])
        or moves_an_average(index.nodes[name], index)
        for output in users[name]
        if index.nodes[output].op == "Identity"
    }
    ends = [name for name in ends if name not in spare]
    # Bookkeeping uses the others, which are mostly a loss, and a batch norm's statistics.
    candidates = [name for name in ends if not users[name]] or ends
    if len(candidates) == 1:
        return candidates[0]
    more = len(candidates) - _CANDIDATES_SHOWN
    inputs = [name for name in fed if model.intersection(users[name])]
    raise ValueError(
        "convert: name the graph's outputs, with `outputs` or --outputs. The candidates are "
        f"{candidates[:_CANDIDATES_SHOWN]}{f' and {more} more' * (more > 0)}, and its "
        f"placeholders are {inputs}."
    )


def _downstream(names: list[str], users: dict[str, list[str]], index: Index) -> set[str]:
    """As far as the bookkeeping."""
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found and not _is_bookkeeping(index.nodes[name]):
            found.add(name)
            pending += users[name]
    return found


def _is_fed(node: Any) -> bool:
    return bool(node.op.startswith("Placeholder") or _QUEUES.match(node.op))


def _is_bookkeeping(node: Any) -> bool:
    is_saver = re.match(r"save(_\d+)?/", node.name)
    return bool(
        is_saver or _BOOKKEEPING_OPS.search(node.op) or _BOOKKEEPING_SCOPES.search(node.name)
    )


def _is_result(node: Any) -> bool:
    definition = protos.definition(node.op)
    has_outputs = definition is None or bool(definition.output_arg)
    is_leftover = _LEFTOVERS.search(node.op) or _LEFTOVER_NAMES.search(node.name)
    return has_outputs and node.op != "Const" and not is_leftover

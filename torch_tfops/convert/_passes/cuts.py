"""Divides a graph that works on strings into a start, a numeric middle and an end.

The start and the end stay in TensorFlow, so they must hold no weights and touch no file. The start
runs on past the last string, to where the fewest tensors cross: padded ids, say, and not the three
parts of a ragged tensor. The end reaches back over integer ops such as `ArgMax`, so that the middle
returns scores, which can be trained.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tfops.convert._graph import (
    Node,
    Output,
    Region,
    has_effects,
    operands,
    substitute,
    walk,
)
from torch_tfops.convert._refusals import is_pure
from torch_tfops.convert._table import TABLE

_HASHING = "SparseCross", "RaggedCross", "Fingerprint"  # which take numbers too
_LARGEST_SETTING = 4  # a float constant with more elements than a pixel may have been learned
_LARGEST_FIXED_MATRIX = 16  # as between colour spaces


class Part(NamedTuple):
    inputs: list[Output]
    nodes: list[Node]
    results: list[Output]


class Cut(NamedTuple):
    """The start or the end has no results if the model needs none."""

    start: Part
    middle: Part  # its results are what only the end needs, then the model's own
    end: Part
    end_places: list[int]  # which of the model's results the end gives


def handles_strings(node: Node) -> bool:
    def is_direct(x: Node) -> bool:
        dtypes = [y.type.dtype for y in (*x.inputs, *x.outputs)]
        return "string" in (*dtypes, x.attrs.get("element_dtype")) or x.op.startswith(_HASHING)

    return any(map(is_direct, with_inner(node))) or any(
        x.type.dtype == "string" for x in operands(node)
    )


def with_inner(node: Node) -> Iterator[Node]:
    yield node
    for region in node.regions:
        yield from walk(region)


def descendants(root: Region, sources: Iterable[Node]) -> set[Node]:
    """The sources, and the outermost nodes that depend on them."""
    found = set(sources)
    for node in root.nodes:
        if any(x.node in found for x in operands(node)):
            found.add(node)
    return found


def find(root: Region) -> Cut | None:
    """None if there are no strings, or if they cannot be kept apart from the weights."""
    on_strings = set(filter(handles_strings, [*root.params, *root.nodes]))
    weights = _weights(root)
    # Strings that depend on weights, and whatever is made from those.
    late = descendants(root, on_strings & descendants(root, weights))
    varying = descendants(root, root.params)
    movable = _movable(root, on_strings - late, varying)

    end_places = [
        place for place, x in enumerate(root.results) if x.type.dtype == "string" or x.node in late
    ]
    kept = [x for place, x in enumerate(root.results) if place not in end_places]
    effects = list(filter(has_effects, root.nodes))
    early_effects = [x for x in effects if x in movable]
    late_effects = [x for x in effects if x in late]
    own_effects = [x for x in effects if x not in movable and x not in late]
    needed = set(_part(root, kept, own_effects, lambda x: False).nodes)

    def enters_end(x: Output) -> bool:
        if x.node in on_strings or x.node in late or x.node not in varying:
            return False
        uses_weights = any(y.node in weights for y in operands(x.node)) or bool(x.node.regions)
        return _is_float(x.type.dtype) or x.node in needed or uses_weights or not is_pure(x.node)

    end_results = [root.results[place] for place in end_places]
    end = _part(root, end_results, late_effects, enters_end)
    results = [x for x in end.inputs if x not in kept and x.node not in root.params] + kept

    demanded = _part(root, results, own_effects, lambda x: x.node in movable).inputs
    forced = {x for x in movable if x in on_strings or not (x.op in TABLE or x.regions)}
    crossing = _narrowest(movable, forced, [x for x in demanded if x.node in movable])
    if crossing is None or not results or not (crossing or end_places):
        return None
    boundary = [x for node in root.nodes for x in node.outputs if x in crossing]
    if not boundary:
        end = _part(root, end_results, late_effects + early_effects, enters_end)
    start = _part(root, boundary, early_effects if boundary else [], lambda x: False)
    outside = [*start.nodes, *end.nodes]
    if not all(map(is_pure, outside)) or any(weights.intersection(with_inner(x)) for x in outside):
        return None
    middle = _part(root, results, own_effects, crossing.__contains__)
    return Cut(start, middle, end, end_places)


def keep_middle(root: Region, cut: Cut) -> None:
    """The start's results become parameters, after the model's own."""
    for param in root.params:
        if param[0] not in cut.middle.inputs:
            param.op = "_Unused"
    added = {x: Node(x.node.name, "_Input", types=[x.type])[0] for x in cut.start.results}
    root.params = [*root.params, *(x.node for x in added.values())]
    root.nodes, root.results = list(cut.middle.nodes), list(cut.middle.results)
    substitute(root, dict(added))


def _part(
    root: Region, results: list[Output], effects: list[Node], is_given: Callable[[Output], bool]
) -> Part:
    """What the results and effects need, back to the parameters and to what is given."""
    nodes, inputs, params = set(effects), set(), set(root.params)
    pending = results + [x for node in effects for x in operands(node)]
    while pending:
        if (output := pending.pop()).node in params or is_given(output):
            inputs.add(output)
        elif output.node not in nodes:
            nodes.add(output.node)
            pending += operands(output.node)
    ordered = [x for node in (*root.params, *root.nodes) for x in node.outputs if x in inputs]
    return Part(ordered, [node for node in root.nodes if node in nodes], results)


def _is_float(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)


def _stored_floats(node: Node) -> Tensor | None:
    value = node.attrs["variable"].value if node.op == "_Variable" else node.attrs.get("value")
    return value if isinstance(value, Tensor) and _is_float(value.dtype) else None


def _weights(root: Region) -> set[Node]:
    """Trainable variables, and the matrices of frozen layers."""
    found = set()
    for node in walk(root):
        if (value := _stored_floats(node)) is not None:
            is_trainable = node.op == "_Variable" and node.attrs["variable"].is_trainable
            if is_trainable or (value.ndim > 1 and value.numel() > _LARGEST_FIXED_MATRIX):
                found.add(node)
    return found - {node.inputs[2].node for node in walk(root) if node.op == "_Lookup"}


def _movable(root: Region, on_strings: set[Node], varying: set[Node]) -> set[Node]:
    """The nodes that may go in the start: they use only what strings gave, and plain constants."""

    def may_be_learned(node: Node) -> bool:
        value = _stored_floats(node)
        return value is not None and (node.op == "_Variable" or value.numel() > _LARGEST_SETTING)

    movable = set(on_strings)
    constants: set[Node] = set()
    for node in root.nodes:
        sources = {x.node for x in operands(node)}
        if node in movable or not is_pure(node) or any(map(may_be_learned, with_inner(node))):
            continue
        if node not in varying and sources <= constants:
            constants.add(node)
        elif all(x in movable or x in constants for x in sources):
            movable.add(node)
    return movable


def _cost(output: Output) -> float:
    """Of crossing. Among equally few tensors, those with fixed sizes are easier to batch."""
    dtype, shape = output.type
    if not isinstance(dtype, torch.dtype):
        return math.inf
    return 100 + (50 if shape is None else shape.count(None))


def _narrowest(movable: set[Node], forced: set[Node], demanded: list[Output]) -> set[Output] | None:
    """The earliest minimum cut between the forced nodes and the demanded tensors, by max flow."""
    spare: dict[Any, dict[Any, float]] = defaultdict(lambda: defaultdict(float))
    for node in movable:
        spare[node].update((x, _cost(x)) for x in node.outputs)
        for x in operands(node):
            spare[x][node] = math.inf
    spare["source"].update(dict.fromkeys(forced, math.inf))
    for x in demanded:
        spare[x]["sink"] = math.inf
    while True:
        parents: dict[Any, Any] = {"source": None}
        queue: list[Any] = ["source"]
        for vertex in queue:
            reached = [x for x, room in spare[vertex].items() if room and x not in parents]
            parents |= dict.fromkeys(reached, vertex)
            queue += reached
        if "sink" not in parents:
            return {
                x for node in movable & parents.keys() for x in node.outputs if x not in parents
            }
        path, vertex = [], "sink"
        while vertex != "source":
            path.append((parents[vertex], vertex))
            vertex = parents[vertex]
        if (flow := min(spare[a][b] for a, b in path)) == math.inf:
            return None
        for a, b in path:
            spare[a][b] -= flow
            spare[b][a] += flow

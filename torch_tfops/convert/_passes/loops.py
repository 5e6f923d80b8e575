"""Turns a loop that counts up to a size, as every RNN does, into a scan.

Lists that are read or written at the counter become the scan's sequences. No counter or list is
carried, so a step costs only its arithmetic, and vmap and the compiler know the number of steps.
"""

from collections.abc import Callable, Container

import torch

from torch_tfops.convert._graph import (
    Node,
    Output,
    Region,
    Type,
    ancestors,
    has_effects,
    substitute,
    users,
    walk,
)
from torch_tfops.convert._passes.arrays import LIST
from torch_tfops.convert._passes.plumbing import UPDATES
from torch_tfops.convert._passes.seeds import RANDOM

_SIZES = "Shape", "ShapeN", "Size"
_NOT_FROM_SIZES = {"_Input", "_Param", "_Variable", "_While", "_Scan", *RANDOM}


def as_scan(loop: Node, region: Region) -> list[Output] | None:
    if loop.op != "_While":
        return None
    [body] = loop.regions
    # The condition runs at least once. So does a scan's step, if only to show its shapes.
    _hoist(body, region, ancestors([body.results[0].node], set(body.nodes).__contains__))
    counters = {
        param[0]: first
        for param, first, result in zip(body.params, loop.inputs, body.results[1:], strict=True)
        if _adds_one(result, param[0]) and _is_from_sizes(first)
    }
    terms, inner = _terms(body.results[0]), {*body.params, *body.nodes}
    bounds = [
        (counter, limit)
        for counter, limit in terms
        if counter in counters and limit.node not in inner and _is_from_sizes(limit)
    ]
    if bounds and len(bounds) == len(terms) and not any(x.op in UPDATES for x in walk(body)):
        _hoist(body, region, set(body.nodes))
        return _Scan(loop, region, counters, bounds).finish()
    # A compiled loop needs a bound to carry a list that grows.
    for counter, limit in bounds:
        if counters[counter].equals(0) and limit.constant is not None:
            loop.attrs["limit"] = max(int(limit.constant), 0)
    return None


def _hoist(body: Region, region: Region, among: Container[Node]) -> None:
    """What is computed from outer values alone goes before the loop."""
    inner = {*body.params, *body.nodes}
    for node in body.nodes:
        is_pure = not (node.is_effect or node.regions or node.op in (*RANDOM, "ReadVariableOp"))
        if node in among and is_pure and not any(x.node in inner for x in node.inputs):
            inner.remove(node)
            region.nodes.append(node)
    body.nodes = [node for node in body.nodes if node in inner]


def _adds_one(result: Output, counter: Output) -> bool:
    node = result.node
    is_integer = counter.type.dtype in (torch.int32, torch.int64)
    is_sum = node.op in ("Add", "AddV2") and counter in node.inputs
    return is_integer and is_sum and any(x.equals(1) for x in node.inputs)


def _is_from_sizes(output: Output) -> bool:
    sources = ancestors([output.node], lambda node: node.op not in _SIZES)
    return output.type.shape == () and not any(x.op in _NOT_FROM_SIZES for x in sources)


def _terms(condition: Output) -> list[tuple[Output, Output]]:
    """The operands of each `<` in a conjunction. Any other term stands for both."""
    node = condition.node
    if node.op == "LogicalAnd":
        return [term for x in node.inputs for term in _terms(x)]
    return [(node.inputs[0], node.inputs[1]) if node.op == "Less" else (condition, condition)]


def _rows(elements: Output) -> Output | None:
    """The tensor that a list was unstacked from."""
    node = elements.node
    if node.op == "TensorListFromTensor":
        return node.inputs[0]
    if node.op != "TensorListScatterIntoExistingList" or node.inputs[2].node.op != "Range":
        return None
    start, _, delta = node.inputs[2].node.inputs
    return node.inputs[1] if start.equals(0) and delta.equals(1) else None


def _stacked(type: Type) -> Type:
    return Type(type.dtype, None if type.shape is None else (None, *type.shape))


class _Scan:
    def __init__(
        self,
        loop: Node,
        region: Region,
        counters: dict[Output, Output],
        bounds: list[tuple[Output, Output]],
    ) -> None:
        self.loop, self.body, self.region, self.counters = loop, loop.regions[0], region, counters
        self.indices = {counter for counter, first in counters.items() if first.equals(0)}
        spans = dict.fromkeys(self._span(counters[counter], limit) for counter, limit in bounds)
        self.limit, *others = spans
        for other in others:
            self.limit = self._add("Minimum", self.limit, other)
        self.steps = self._add("Maximum", self.limit, self._integer(0))
        self.sequences: dict[Node, Output] = {}  # by the parameter that is a slice of each

    def finish(self) -> list[Output]:
        loop, body = self.loop, self.body
        used_by = users(body)
        ports = [i for i, param in enumerate(body.params) if param[0] not in self.counters]
        writes = {i: x for i in ports if (x := self._only_write(i, used_by)) is not None}
        if any(loop.types[i].dtype == "variant" for i in ports if i not in writes):
            writes = {}  # the loop that carries a list stacks nothing
        state = [i for i in ports if i not in writes]
        params = body.params
        body.results = [body.results[i + 1] for i in state] + [x.inputs[2] for x in writes.values()]
        body.params = [params[i] for i in state]
        self._slice_lists()
        self._slice_counters()
        self._hoist_over_steps(_is_dropout_of_inputs)
        self._hoist_over_steps(lambda node: node.op == "_Product")
        used_by = users(body)
        sequences = {param: x for param, x in self.sequences.items() if param[0] in used_by}
        body.params += sequences

        inputs = [self.steps, *(loop.inputs[i] for i in state), *sequences.values()]
        types = [loop.types[i] for i in state] + [
            _stacked(x.inputs[2].type) for x in writes.values()
        ]
        scan = Node(loop.name, "_Scan", inputs, {"state": len(state)}, types, [body])
        self.region.nodes.append(scan)
        outputs = dict(zip([*state, *writes], scan.outputs, strict=True))
        for port, write in writes.items():
            outputs[port] = self._as_list(
                loop.inputs[port], outputs[port], write.inputs[1].equals(0)
            )
        for port, first in enumerate(loop.inputs):
            if port not in outputs:
                steps = self._add("Cast", self.steps, type=first.type, DstT=first.type.dtype)
                outputs[port] = self._add("AddV2", first, steps)
        return [outputs[port] for port in range(len(params))]

    def _add(self, op: str, *inputs: Output, type: Type | None = None, **attrs: object) -> Output:
        name = f"{self.loop.name}/{op}"
        return self.region.add(name, op, inputs, type or inputs[0].type, **attrs)

    def _integer(self, value: int) -> Output:
        return self.region.add_integers(f"{self.loop.name}/Const", value)

    def _span(self, first: Output, limit: Output) -> Output:
        return limit if first.equals(0) else self._add("Sub", limit, first)

    def _slice_of(self, sequence: Output, type: Type) -> Output:
        param = Node(self.loop.name, "_Param", types=[type])
        self.sequences[param] = sequence
        return param[0]

    def _only_write(self, port: int, used_by: dict[Output, list[Node | None]]) -> Node | None:
        """The write to a fresh list that the body does nothing else with."""
        write, first = self.body.results[port + 1].node, self.loop.inputs[port].node
        if write.op != "TensorListSetItem" or first.op != "TensorListReserve":
            return None
        keeps_last = write.inputs[1].equals(0) and first.inputs[1].equals(1)
        is_alone = used_by.get(self.body.params[port][0]) == [write] and used_by[write[0]] == [None]
        return write if is_alone and (write.inputs[1] in self.indices or keeps_last) else None

    def _slice_lists(self) -> None:
        inner, slices = set(self.body.nodes), {}
        for node in self.body.nodes:
            if node.op == "TensorListGetItem" and node.inputs[1] in self.indices:
                rows = _rows(node.inputs[0])
                if rows is not None and node.inputs[0].node not in inner:
                    slices[node[0]] = self._slice_of(rows, node.types[0])
        substitute(self.body, slices)

    def _slice_counters(self) -> None:
        slices = {}
        for counter, first in self.counters.items():
            end = self._add("AddV2", first, self.steps)
            values = self._add("Range", first, end, self._integer(1), type=_stacked(first.type))
            values.node.attrs["Tidx"] = first.type.dtype
            slices[counter] = self._slice_of(values, counter.type)
        substitute(self.body, slices)

    def _hoist_over_steps(self, can_hoist: Callable[[Node], bool]) -> None:
        """One op on the whole sequence is much faster than one for each step."""
        _drop_unused(self.body)
        inner, slices = {*self.body.params, *self.body.nodes, *self.sequences}, {}
        for node in filter(can_hoist, self.body.nodes):
            rows, *weights = node.inputs
            if rows.node in self.sequences and not any(x.node in inner for x in weights):
                whole, type = self.sequences[rows.node], _stacked(node.types[0])
                # A NaN in a row that no step reads must not reach the weights' gradient.
                whole = self._add("_FirstRows", whole, self.steps, type=_stacked(rows.type))
                result = self._add(node.op, whole, *weights, type=type, **node.attrs)
                slices[node[0]] = self._slice_of(result, node.types[0])
        substitute(self.body, slices)
        _drop_unused(self.body)

    def _as_list(self, first: Output, rows: Output, keeps_last: bool) -> Output:
        element_shape, size = first.node.inputs
        if keeps_last:
            rows = self._add("_LastRow", rows)
        elif not _are_same(size, self.limit):
            return self._add("_Unstack", first, rows)
        whole = self._add("TensorListFromTensor", rows, element_shape, type=LIST)
        whole.node.attrs["_grows"] = first.node.attrs.get("_grows", False)
        return whole


def _is_dropout_of_inputs(node: Node) -> bool:
    """A cell multiplies each step's `[batch, features]` by the same mask."""
    shapes = {x.type.shape or () for x in (*node.inputs, *node.outputs)}
    return node.op == "Mul" and [len(x) == 2 and x[1] is not None for x in shapes] == [True]


def _are_same(first: Output, second: Output) -> bool:
    return first == second or (first.constant is not None and second.equals(first.constant.item()))


def _drop_unused(body: Region) -> None:
    inner = set(body.nodes)
    roots = [x.node for x in body.results] + [x for x in body.nodes if has_effects(x)]
    live = ancestors(roots, inner.__contains__)
    body.nodes = [node for node in body.nodes if node in live]

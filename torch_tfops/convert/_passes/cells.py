"""Recognises a scan whose step is a standard LSTM or GRU cell, so that torch's own kernel runs."""

from typing import Any

from torch_tfops.convert._graph import Node, Output, Region, Type, has_effects
from torch_tfops.convert._passes.matching import Found, match, numbers

_CELL = "AddV2", ("Mul", ("Sigmoid", "f"), "c"), ("Mul", ("Sigmoid", "i"), ("Tanh", "g"))
_LSTM = "Mul", ("Sigmoid", "o"), ("Tanh", "new_c")
_CANDIDATE = "Tanh", ("AddV2", "xn", ("Mul", ("Sigmoid", ("AddV2", "xr", "hr")), "hn"))
_GRU = "AddV2", ("Mul", "z", "h"), ("Mul", ("Sub", 1.0, "z"), _CANDIDATE)


def as_recurrent_layer(scan: Node, region: Region) -> list[Output] | None:
    """The scan's one sequence must be the product of the inputs, as `loops.py` hoists it."""
    if scan.op != "_Scan" or has_effects(scan) or len(scan.inputs) != scan.attrs["state"] + 2:
        return None
    [body], product = scan.regions, scan.inputs[-1].node
    if product.op != "_Product" or product.attrs or len(product.inputs) != 3:
        return None
    if (
        product.inputs[0].node.op != "_FirstRows"
        or product.inputs[0].node.inputs[1] != scan.inputs[0]
    ):
        return None
    *state, gates = (param[0] for param in body.params)
    updates = dict(zip(state, body.results, strict=False))
    for op, recognise in ("_LSTM", _lstm), ("_GRU", _gru):
        for h, new_h in updates.items():
            found = recognise(h, new_h, gates)
            if found is None or any(x != new_h for x in body.results[len(state) :]):
                continue
            wanted, weights = found
            if wanted != updates or any(x.node in (*body.nodes, *body.params) for x in weights):
                continue
            ports = [state.index(x) for x in wanted]
            inputs = [*product.inputs, *weights, *(scan.inputs[1 + port] for port in ports)]
            dtype, shape = new_h.type
            types = [*(scan.types[port] for port in ports), Type(dtype, (None, *(shape or ())))]
            region.nodes.append(layer := Node(scan.name, op, inputs, {}, types))
            order = [ports.index(port) for port in range(len(state))]
            return [layer[x] for x in order + [len(state)] * (len(scan.types) - len(state))]
    return None


# Each returns the next value of each state, with `h` first, and the recurrent weights.
Cell = tuple[dict[Output, Output], list[Output]] | None


def _lstm(h: Output, new_h: Output, gates: Output) -> Cell:
    found = match(_LSTM, new_h, {})
    found = found and match(_CELL, found["new_c"], found)
    total = found and _joined(found, "i", "f", "g", "o")
    if not (
        found and total and total.node.op == "_AddProduct" and total.node.inputs[:2] == [gates, h]
    ):
        return None
    return {h: new_h, found["c"]: found["new_c"]}, total.node.inputs[2:]


def _gru(h: Output, new_h: Output, gates: Output) -> Cell:
    """The reset gate comes after the product, as with Keras's `reset_after`."""
    found = match(_GRU, new_h, {"h": h})
    found = found and match(("Sigmoid", ("AddV2", "xz", "hz")), found["z"], found)
    if not found or _joined(found, "xz", "xr", "xn") != gates:
        return None
    total = _joined(found, "hz", "hr", "hn")
    if total is None or total.node.op != "_Product" or total.node.attrs:
        return None
    first, *weights = total.node.inputs
    return ({h: new_h}, weights) if first == h and len(weights) == 2 else None


def _joined(found: Found, *names: str) -> Output | None:
    """The matrix whose columns these are, in equal parts and in order."""
    parts = [found[name] for name in names]
    node = parts[0].node
    if node.op not in ("Split", "SplitV", "StridedSlice"):
        return None
    whole = node.inputs[1 if node.op == "Split" else 0]
    shapes: Any = [x.type.shape for x in (whole, *parts)]
    if any(shape is None or len(shape) != 2 or not shape[1] for shape in shapes):
        return None
    width = shapes[1][1]
    if [shape[1] for shape in shapes] != [width * len(parts), *[width] * len(parts)]:
        return None
    if node.op != "StridedSlice":
        return whole if parts == node.outputs else None
    starts = [_first_column(x.node, whole) for x in parts]
    return whole if starts == [width * place for place in range(len(parts))] else None


def _first_column(node: Node, whole: Output) -> int | None:
    """Of `whole[:, first:last]`."""
    if node.op != "StridedSlice" or node.inputs[0] != whole or numbers(node.inputs[3]) != [1, 1]:
        return None
    masks, begin = node.attrs, numbers(node.inputs[1])
    is_odd = any(masks[f"{kind}_mask"] for kind in ("ellipsis", "new_axis", "shrink_axis"))
    if is_odd or begin is None or not masks["begin_mask"] & masks["end_mask"] & 1:
        return None
    return 0 if masks["begin_mask"] & 2 else begin[1]

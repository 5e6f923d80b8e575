"""Recognises a scan whose step is a standard LSTM or GRU cell, so that torch's own kernel runs."""

from typing import Any

from torch_tfops.convert._graph import Node, Output, Region, Type, has_effects, rewrite, users
from torch_tfops.convert._passes.matching import Found, is_filled, match, numbers
from torch_tfops.convert._passes.products import Users
from torch_tfops.convert._passes.pruning import prune

_CELL = "AddV2", ("Mul", ("Sigmoid", "f"), "c"), ("Mul", ("Sigmoid", "i"), ("Tanh", "g"))
_LSTM = "Mul", ("Sigmoid", "o"), ("Tanh", "new_c")
_CANDIDATE = "Tanh", ("AddV2", "xn", ("Mul", ("Sigmoid", ("AddV2", "xr", "hr")), "hn"))
_GRU = "AddV2", ("Mul", "z", "h"), ("Mul", ("Sub", 1.0, "z"), _CANDIDATE)


def fuse(root: Region) -> None:
    used_by = users(root)
    rewrite(root, lambda node, region: _as_layer(node, region, used_by))
    prune(root)


def _as_layer(scan: Node, region: Region, used_by: Users) -> list[Output] | None:
    """The scan's sequences must be any mask, then the inputs' product, as `loops.py` hoists it."""
    if scan.op != "_Scan" or has_effects(scan):
        return None
    [body], count, product = scan.regions, scan.attrs["state"], scan.inputs[-1].node
    state, slices = ([x[0] for x in part] for part in (body.params[:count], body.params[count:]))
    if len(slices) not in (1, 2) or product.op != "_Product" or product.attrs:
        return None
    rows = product.inputs[0].node
    if len(product.inputs) != 3 or rows.op != "_FirstRows" or rows.inputs[1] != scan.inputs[0]:
        return None
    firsts, emitted = dict(zip(state, scan.inputs[1:], strict=False)), body.results[count:]
    updates = dict(zip(state, body.results, strict=False))
    options: dict[str, Any] = {}
    if len(slices) == 2:
        if (unmasked := _without_mask(slices[0], updates, emitted, firsts)) is None:
            return None
        updates, emitted, options = unmasked
        if any(scan[port] in used_by for port, x in enumerate(state) if x not in updates):
            return None
    for op, recognise in ("_LSTM", _lstm), ("_GRU", _gru):
        for h, new_h in updates.items():
            found = recognise(h, new_h, slices[-1])
            if found is None or any(x != new_h for x in emitted):
                continue
            wanted, own = found
            if wanted != updates or any(x.node in (*body.nodes, *body.params) for x in own):
                continue
            x, kernel, bias = product.inputs
            weights = kernel, own[0], bias, *own[1:]
            inputs = [x, *weights, *map(firsts.__getitem__, wanted), *scan.inputs[1 + count : -1]]
            dtype, shape = new_h.type
            types = [scan.types[state.index(x)] for x in wanted]
            types.append(Type(dtype, (None, *(shape or ()))))
            attrs = {"weights": len(weights), "state": len(wanted), **options}
            region.nodes.append(layer := Node(scan.name, op, inputs, attrs, types))
            ports = {x: port for port, x in enumerate(wanted)}
            return [layer[ports.get(x, 0)] for x in state] + [layer[len(wanted)]] * len(emitted)
    return None


def _without_mask(
    mask: Output, updates: dict[Output, Output], emitted: list[Output], firsts: dict[Output, Output]
) -> tuple[dict[Output, Output], list[Output], dict[str, Any]] | None:
    """Where the mask is false, Keras keeps each state, and emits zeros or the output before."""

    def choices(x: Output) -> list[Output]:
        chosen = x.node.inputs[0] if x.node.op == "SelectV2" else None
        if chosen and chosen.node.op == "Tile" and numbers(chosen.node.inputs[1]) == [1, 1]:
            chosen = chosen.node.inputs[0]
        return x.node.inputs[1:] if chosen == mask else [x, x]

    pairs = {x: choices(new) for x, new in updates.items()}
    if (mask.type.shape or ())[1:] != (1,):
        return None
    if any(old != x or new == x for x, (new, old) in pairs.items()) or len(set(emitted)) > 1:
        return None
    options = {}
    for new, old in map(choices, emitted[:1]):
        if old in pairs and pairs[old][0] == new and is_filled(firsts[old], 0):
            options["repeats"] = True
            if sum(x == new for x, _ in pairs.values()) > 1:  # so it is not `h` itself
                del pairs[old]
        elif not is_filled(old, 0):
            return None
    return {x: new for x, (new, _) in pairs.items()}, [choices(x)[0] for x in emitted], options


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

"""Puts TF1's TensorArrays and TF2's TensorLists in one form, and finds out which can grow."""

import re

import torch

from torch_tfops.convert._graph import Node, Output, Region, Type, loop_outputs, rewrite, walk

LIST = Type("variant", ())
_GROWING = "TensorListPushBack", "TensorListPopBack", "TensorListResize"


def as_lists(root: Region) -> None:
    """Replaces the ops of all three generations of TensorArray."""
    _start_flows_at_arrays(root)
    rewrite(root, _as_list_op)


def _kind(node: Node) -> str | None:
    """`Read` for TensorArrayRead, TensorArrayReadV2 and TensorArrayReadV3."""
    match = re.fullmatch(r"TensorArray(\w*?)(V[23])?", node.op)
    return match[1] if match else None


def _start_flows_at_arrays(root: Region) -> None:
    """Before V3, an array's first flow is a constant 0. The array itself takes its place."""
    loop_of = loop_outputs(root)
    # Each is a list of outputs, the place of a flow in it, and the array.
    pending = [
        (node.inputs, -1, node.inputs[0])
        for node in walk(root)
        if _kind(node) not in (None, "", "Close")
        and node.inputs[0].node.op in ("TensorArray", "TensorArrayV2")
    ]
    seen = set()
    while pending:
        outputs, place, array = pending.pop()
        node, port = flow = loop_of.get(outputs[place].node, outputs[place])
        if node.op == "Const":
            outputs[place] = array
        elif flow not in seen:
            seen.add(flow)
            if node.op == "_While":
                pending += [(node.inputs, port, array), (node.regions[0].results, port + 1, array)]
            else:
                pending += [(branch.results, port, array) for branch in node.regions]


def _as_list_op(node: Node, region: Region) -> list[Output] | None:
    """An array's ops take a handle first and a "flow" last. The flow becomes the list itself."""
    if (kind := _kind(node)) is None:
        return None
    attrs, name = node.attrs, node.name

    def element_shape() -> Output:
        shape = attrs.get("element_shape")
        sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
        return region.add_integers(f"{name}/element_shape", sizes)

    def reading(op: str, *inputs: Output, **more: int) -> list[Output]:
        inputs = (*inputs, element_shape())
        return [region.add(name, op, inputs, node.types[0], element_dtype=attrs["dtype"], **more)]

    if kind == "":
        inputs = [element_shape(), node.inputs[0]]
        options = {"element_dtype": attrs["dtype"], "_grows": attrs["dynamic_size"]}
        return [region.add(name, "TensorListReserve", inputs, LIST, **options)] * len(node.types)
    *operands, flow = node.inputs[1:] or node.inputs
    grows = node.inputs[0].node.attrs.get("_grows", False)
    match kind:
        case "Read":
            return reading("TensorListGetItem", flow, *operands)
        case "Gather":
            return reading("TensorListGather", flow, *operands)
        case "Pack":
            return reading("TensorListStack", flow, num_elements=-1)
        case "Write":
            options = {"resize_if_index_out_of_bounds": grows}
            return [region.add(name, "TensorListSetItem", [flow, *operands], LIST, **options)]
        case "Scatter":
            inputs = [flow, *reversed(operands)]
            return [region.add(name, "TensorListScatterIntoExistingList", inputs, LIST)]
        case "Unpack":  # which must fill the whole array
            inputs = [operands[0], element_shape()]
            return [region.add(name, "TensorListFromTensor", inputs, LIST, _grows=grows)]
        case "Size":
            return [region.add(name, "TensorListLength", [flow], node.types[0])]
        case "Split":
            inputs = [operands[0], element_shape(), operands[1]]
            return [region.add(name, "TensorListSplit", inputs, LIST, _grows=grows)]
        case "Concat":
            lengths = region.add_integers(f"{name}/lengths", [], torch.int64)
            node.op, node.inputs = "TensorListConcatV2", [flow, element_shape(), lengths]
            node.attrs, node.is_effect = {"element_dtype": attrs["dtype"]}, False
        case "Close":
            return []
    return None


def mark_growing(root: Region) -> None:
    """Our arrays must know from the start whether they grow."""
    firsts = {
        param: first
        for node in walk(root)
        if node.op == "_While"
        for param, first in zip(node.regions[0].params, node.inputs, strict=True)
    }
    pending = [
        node.inputs[0]
        for node in walk(root)
        if node.op in _GROWING or node.attrs.get("resize_if_index_out_of_bounds")
    ]
    seen = set()
    while pending:
        if (output := pending.pop()) in seen:
            continue
        seen.add(output)
        node, port = output
        node.attrs["_grows"] = True
        if node in firsts:
            pending.append(firsts[node])
        elif node.op == "_While":
            pending += [node.inputs[port], node.regions[0].results[port + 1]]
        elif node.regions:
            pending += [branch.results[port] for branch in node.regions]
        else:
            pending += [x for x in node.inputs if x.type.dtype == "variant"]


def skip_round_trips(root: Region) -> None:
    """A list that is made from a tensor only to be stacked is that tensor."""

    def rule(node: Node, region: Region) -> list[Output] | None:
        is_whole = node.op == "TensorListStack" and node.inputs[0].node.op == "TensorListFromTensor"
        return node.inputs[0].node.inputs[:1] if is_whole else None

    rewrite(root, rule)

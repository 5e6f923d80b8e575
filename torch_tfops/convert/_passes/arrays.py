"""Puts TF1's TensorArrays and TF2's TensorLists in one form, and finds out which can grow."""

import torch

from torch_tfops.convert._graph import Node, Output, Region, Type, rewrite, walk

LIST = Type("variant", ())
_GROWING = "TensorListPushBack", "TensorListPopBack", "TensorListResize"


def as_list_op(node: Node, region: Region) -> list[Output] | None:
    """An array's ops take a handle first and a "flow" last. The flow becomes the list itself."""
    if not node.op.startswith("TensorArray"):
        return None
    attrs, name = node.attrs, node.name

    def element_shape() -> Output:
        shape = attrs.get("element_shape")
        sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
        return region.add_integers(f"{name}/element_shape", sizes)

    def reading(op: str, *inputs: Output) -> list[Output]:
        inputs = (*inputs, element_shape())
        return [region.add(name, op, inputs, node.types[0], element_dtype=attrs["dtype"])]

    if node.op == "TensorArrayV3":
        inputs = [element_shape(), node.inputs[0]]
        options = {"element_dtype": attrs["dtype"], "_grows": attrs["dynamic_size"]}
        return [region.add(name, "TensorListReserve", inputs, LIST, **options)] * 2
    *operands, flow = node.inputs[1:] or node.inputs
    match node.op:
        case "TensorArrayReadV3":
            return reading("TensorListGetItem", flow, *operands)
        case "TensorArrayGatherV3":
            return reading("TensorListGather", flow, *operands)
        case "TensorArrayWriteV3":
            return [region.add(name, "TensorListSetItem", [flow, *operands], LIST)]
        case "TensorArrayScatterV3":
            inputs = [flow, *reversed(operands)]
            return [region.add(name, "TensorListScatterIntoExistingList", inputs, LIST)]
        case "TensorArraySizeV3":
            return [region.add(name, "TensorListLength", [flow], node.types[0])]
        case "TensorArraySplitV3":
            inputs = [operands[0], element_shape(), operands[1]]
            return [region.add(name, "TensorListSplit", inputs, LIST)]
        case "TensorArrayConcatV3":
            lengths = region.add_integers(f"{name}/lengths", [], torch.int64)
            node.op, node.inputs = "TensorListConcatV2", [flow, element_shape(), lengths]
            node.attrs = {"element_dtype": attrs["dtype"]}
        case "TensorArrayCloseV3":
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

"""Removes what only moves values about, and spells alike what TensorFlow spells in many ways."""

import torch

from torch_tfops.convert._graph import Node, Output, Region, Type, rewrite, substitute, walk
from torch_tfops.convert._passes.matching import match, numbers

_IDENTITIES = "Identity", "IdentityN", "RefIdentity", "Snapshot", "PlaceholderWithDefault"
_REFERENCE_UPDATES = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
    "ScatterUpdate": "ResourceScatterUpdate",
    "ScatterAdd": "ResourceScatterAdd",
    "ScatterSub": "ResourceScatterSub",
}
UPDATES = (
    *_REFERENCE_UPDATES.values(),
    *("ResourceScatterNdUpdate", "ResourceScatterNdAdd", "ResourceScatterNdSub"),
    *("ResourceStridedSliceAssign", "RngReadAndSkip"),
)


def simplify(root: Region) -> None:
    for rule in (
        _mark_own_gradient,
        _use_handle,
        _forward,
        _unguard,
        _shorten_assertion,
        _check_steps,
    ):
        rewrite(root, rule)
    _read_references(root)


def read_constant_variables_in_place(root: Region) -> None:
    """Only a variable that the graph changes needs a copy when it is read."""
    changed = {node.inputs[0] for node in walk(root) if node.op in UPDATES}

    def rule(node: Node, region: Region) -> list[Output] | None:
        is_read = node.op == "ReadVariableOp" and node.inputs[0].node.op == "_Variable"
        return node.inputs if is_read and node.inputs[0] not in changed else None

    rewrite(root, rule)


def _mark_own_gradient(node: Node, region: Region) -> list[Output] | None:
    """`tf.custom_gradient` and `gradient_override_map` leave only a name in the graph."""
    name = node.attrs.pop("_gradient_op_type", None)
    if name is None or (node.op == "IdentityN" and _has_true_gradient(node.inputs)):
        return None
    region.nodes.append(node)
    return [
        region.add(f"{node.name}/gradient", "_OwnGradient", [x], x.type, node=node.name)
        for x in node.outputs
    ]


def _has_true_gradient(values: list[Output]) -> bool:
    """Of a result and its arguments. TensorFlow's own rules only save memory or digits."""
    forms = [("Mul", "x", ("Sigmoid", inner)) for inner in ("x", ("Mul", "beta", "x"))]
    tanh = [("Tanh", "x")] if values[0].type.dtype == torch.float64 else []
    return any(match(form, values[0], {"x": x}) for form in forms + tanh for x in values[1:2])


def _use_handle(node: Node, region: Region) -> list[Output] | None:
    """Makes every use of a resource a read, and every update one through a handle."""

    def read(handle: Output, dtype: torch.dtype) -> Output:
        name = f"{node.name}/read"
        return region.add(name, "ReadVariableOp", [handle], Type(dtype), dtype=dtype)

    attrs = node.attrs
    if node.op in _REFERENCE_UPDATES:
        op = _REFERENCE_UPDATES[node.op]
        region.nodes.append(Node(node.name, op, node.inputs, {"dtype": attrs["T"]}, is_effect=True))
        return node.inputs[:1]
    if node.op == "ResourceGather":
        axis = region.add_integers(f"{node.name}/axis", attrs["batch_dims"])
        node.inputs = [read(node.inputs[0], attrs["dtype"]), node.inputs[1], axis]
        node.op, node.attrs = "GatherV2", {"batch_dims": attrs["batch_dims"]}
    elif node.op == "ResourceGatherNd":
        node.inputs[0] = read(node.inputs[0], attrs.pop("dtype"))
        node.op = "GatherNd"
    elif node.op == "VariableShape":
        node.op = "Shape"
    elif node.op in ("VarIsInitializedOp", "IsVariableInitialized"):
        return [region.add_integers(node.name, True, torch.bool)]
    return None


def _read_references(root: Region) -> None:
    """Reads a TF1 reference variable just before each op that uses it.

    TensorFlow's `Identity` of one, and the result of its update, share its memory. So an op sees
    the value that the variable has when that op runs, and a result has its last value.
    """

    def read(x: Output, region: Region) -> Output:
        if not x.node.attrs.get("is_reference"):
            return x
        return region.add(f"{x.node.name}/read", "ReadVariableOp", [x], x.type, dtype=x.type.dtype)

    def rule(node: Node, region: Region) -> None:
        first = int(node.op in UPDATES)
        node.inputs[first:] = [read(x, region) for x in node.inputs[first:]]
        for inner in node.regions:
            inner.results = [read(x, inner) for x in inner.results]

    rewrite(root, rule)
    root.results = [read(x, root) for x in root.results]


def _forward(node: Node, region: Region) -> list[Output] | None:
    if node.op in _IDENTITIES:
        return node.inputs
    if node.op in ("Print", "PrintV2"):  # the first also passes a tensor on
        return node.inputs[: len(node.types)]
    if node.op != "_While":
        return None
    # A variable that no step changes is used from outside. Pruning then drops it.
    [body] = node.regions
    triples = zip(body.params, body.results[1:], node.inputs, strict=True)
    fixed = {param[0]: first for param, result, first in triples if result == param[0]}
    substitute(body, dict(fixed))
    region.nodes.append(node)
    return [fixed.get(param[0], x) for param, x in zip(body.params, node.outputs, strict=True)]


def _unguard(node: Node, region: Region) -> list[Output] | None:
    """`tf.Assert` hides in a branch, which runs only if its condition is false."""
    if node.op != "_If":
        return None
    failing, passing = node.regions
    assertions = [x for x in failing.nodes if x.op == "Assert" and x.inputs[0] == node.inputs[0]]
    others = [x for x in failing.nodes + passing.nodes if x not in assertions]
    if not assertions or any(x.op not in ("Const", "NoOp") for x in others):
        return None
    region.nodes += failing.nodes + passing.nodes
    return passing.results


def _check_steps(node: Node, region: Region) -> None:
    """Keras 3.16 saves a `TimeDistributed` on a free length with the batch size as its steps."""
    scope, _, name = node.name.rpartition("/")
    if node.op != "Transpose" or name != "transpose_1":
        return
    own = {x.name.removeprefix(f"{scope}/"): x for x in region.nodes if x.name.startswith(scope)}
    if not own.keys() >= {"transpose", "range", "pfor/all_indices"}:
        return
    first, steps = own["transpose"], own["range"]
    swaps = all((numbers(x.inputs[-1]) or [])[:2] == [1, 0] for x in (first, node))
    if not swaps or steps.op != "Range" or first.op != "Transpose":
        return
    vector, count = Type(torch.int32, (None,)), Type(torch.int32, ())
    shape = region.add(f"{scope}/shape", "Shape", first.outputs, vector, out_type=torch.int32)
    zero = region.add_integers(f"{scope}/zero", 0)
    length = region.add(f"{scope}/length", "GatherV2", [shape, zero, zero], count, batch_dims=0)
    operands, options = [length, steps.inputs[1]], {"incompatible_shape_error": True}
    is_right = region.add(f"{scope}/is_right", "Equal", operands, Type(torch.bool, ()), **options)
    message = (
        f"{scope}: Keras saved this TimeDistributed with the batch size as its number of steps. "
        "Convert the Keras model itself, or save it with a fixed length."
    )
    attrs = {"message": message}
    region.nodes.append(Node(f"{scope}/check", "_Assert", [is_right], attrs, is_effect=True))


def _shorten_assertion(node: Node, region: Region) -> None:
    """Keeps the constant text of the message, so that no string is computed."""
    if node.op == "Assert":
        texts = [x.node for x in node.inputs[1:] if x.node.op == "Const" and x.constant is None]
        words = [text for x in texts for text in x.attrs["value"].flat if isinstance(text, bytes)]
        message = " ".join([f"{node.name}:", *(x.decode(errors="replace") for x in words)])
        node.op, node.inputs, node.attrs = "_Assert", node.inputs[:1], {"message": message}

"""From a model's protos to a typed graph that holds only what its results need."""

from torch import Tensor

from torch_tfops.convert._graph import (
    Node,
    Output,
    Region,
    Type,
    Variable,
    ancestors,
    rewrite,
    split_tensor_name,
    walk,
)
from torch_tfops.convert._model import Model
from torch_tfops.convert._passes import arrays, cuts, plumbing, seeds, tables
from torch_tfops.convert._passes.pruning import prune
from torch_tfops.convert._reading import kernels
from torch_tfops.convert._reading.inference import infer
from torch_tfops.convert._reading.parsing import Parser
from torch_tfops.convert._reading.protos import as_torch

_PLACEHOLDERS = "Placeholder", "PlaceholderV2", "PlaceholderWithDefault"


def prepare(model: Model) -> Region:
    """The region's parameters are the inputs. One that a later input replaces is `_Unused`."""
    outermost = {node.name for node in model.graph_def.node}
    named = [x for x in model.inputs if split_tensor_name(x)[0] in outermost]
    root = Parser(model.graph_def).region(model.results, [*model.updates, *named])
    sources = [_find(root, name) for name in model.inputs]
    if len(set(sources)) < len(sources):
        raise ValueError(f"convert: the inputs must differ, got {model.inputs}")
    starts_later = any(x.node.op not in _PLACEHOLDERS for x in sources)
    params = [Node(x.node.name, "_Input", [], {}, [x.type]) for x in sources]
    _bind(root, model, dict(zip(sources, params, strict=True)))

    plumbing.simplify(root)
    rewrite(root, _dequantize_constant)
    seeds.drop_seeds(root)
    plumbing.read_constant_variables_in_place(root)
    arrays.as_lists(root)
    tables.as_lookups(root, model.table_of)
    # Pruning must spare the inputs, and for now their sources, which give them their shapes.
    root.results += [param[0] for param in params]
    prune(root)
    infer(root)
    del root.results[len(model.results) :]

    upstream = ancestors(x.node for param in params for x in param.inputs)
    for param in params:
        param.inputs = []
    if starts_later:
        _drop_what_was_cut_off(root, params, upstream)
    root.params, root.nodes = params, [node for node in root.nodes if node not in params]
    prune(root)
    arrays.mark_growing(root)
    if model.is_cut:
        _keep_middle(root, model)
    return root


def uses_strings(model: Model) -> bool:
    """Whether it may. This is much quicker than `prepare`."""
    root = Parser(model.graph_def).region(model.results, model.updates)
    plumbing.simplify(root)
    prune(root)
    return any(map(cuts.handles_strings, root.nodes))


def _keep_middle(root: Region, model: Model) -> None:
    """Each mode of a model is a graph of its own, and all must take the same tensors."""
    cut = cuts.find(root)
    added = [x for x in model.arguments.values() if isinstance(x, int) and x >= len(root.params)]
    if cut is None or len(cut.start.results) != len(added):
        raise NotImplementedError(
            "convert: the model treats its strings differently in training and in inference. "
            "Name the tensors that come after them in `inputs`."
        )
    cuts.keep_middle(root, cut)
    prune(root)


def _find(root: Region, text: str) -> Output:
    name, port = split_tensor_name(text)
    found = [node for node in root.nodes if node.name == name]
    found = found or [node for node in root.nodes if node.name.endswith(f"/{name}")]
    if len(found) > 1:
        raise ValueError(f"convert: the input {text!r} could be any of {[x.name for x in found]}")
    if not found or port >= len(found[0].types):
        raise ValueError(
            f"convert: the input {text!r} is not a tensor that the outputs depend on, outside any "
            "branch or loop"
        )
    return found[0][port]


def _bind(root: Region, model: Model, params: dict[Output, Node]) -> None:
    def rule(node: Node, region: Region) -> list[Output] | None:
        value = model.value_of(node) if region is root and not node.inputs else None
        if isinstance(value, Variable) and isinstance(value.value, Tensor):
            attrs = {"variable": value, "is_reference": node.op in ("Variable", "VariableV2")}
            node.op, node.attrs = "_Variable", attrs
            node.types = [Type(value.value.dtype, tuple(value.value.shape))]
        elif isinstance(value, Variable):  # of strings
            node.op, node.attrs, node.types = "Const", {"value": value.value}, [Type("string")]
        elif value is not None:
            node.op, node.attrs = "Const", {"value": value}
        if not any(x in params for x in node.outputs):
            return None
        if node.op == "PlaceholderWithDefault":  # whose default says nothing of what may be fed
            node.op, node.inputs = "Placeholder", []
        region.nodes.append(node)
        for output in filter(params.__contains__, node.outputs):
            params[output].inputs = [output]
            region.nodes.append(params[output])
        return [params[x][0] if x in params else x for x in node.outputs]

    rewrite(root, rule)


def _dequantize_constant(node: Node, region: Region) -> None:
    """A graph that was shrunk for download stores its weights in 8 bits. They become floats."""
    if node.op == "Dequantize" and all(x.node.op == "Const" for x in node.inputs):
        [value] = kernels.call(node, [kernels.constant(x.node.attrs["value"]) for x in node.inputs])
        node.op, node.inputs, node.attrs = "Const", [], {"value": as_torch(value)}


def _drop_what_was_cut_off(root: Region, params: list[Node], upstream: set[Node]) -> None:
    """Checks and callbacks on the way to a later input go with the ops that they belong to."""
    needed = ancestors(x.node for x in root.results)
    gone = {x for x in upstream | set(params) if x not in needed and x.op != "_Variable"}
    gone = {x for x in gone if x.op != "Const"}
    for node in walk(root):
        if node in gone or (node not in needed and any(x.node in gone for x in node.inputs)):
            gone.add(node)
            for part in node, *(x for inner in node.regions for x in walk(inner)):
                part.is_effect = False
    for param in gone.intersection(params):
        param.op = "_Unused"

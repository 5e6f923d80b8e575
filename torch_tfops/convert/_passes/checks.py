"""Makes a graph's results depend on its checks, since ONNX runs only what results depend on.

Each check gives a token: a scalar that is true, and that exists only once the check has passed.
Branches and loops hand the tokens of their checks outward, as one more result.
"""

import torch

from torch_tfops.convert._graph import Node, Output, Region, Type

NUMERIC_CHECKS = "CheckNumerics", "CheckNumericsV2"
CHECKS = "_Assert", "EnsureShape", *NUMERIC_CHECKS
_TOKEN = Type(torch.bool, ())


def tie_to_results(root: Region) -> None:
    """This must be the last pass, since the others know nothing of tokens."""
    tokens = _tokens(root)
    if tokens and root.results:
        root.results[0] = _after(root, root.results[0], tokens)


def _after(region: Region, value: Output, tokens: list[Output]) -> Output:
    for token in tokens:
        value = region.add(f"{token.node.name}/passed", "_After", [value, token], value.type)
    return value


def _passed(region: Region, name: str) -> Output:
    return region.add_integers(f"{name}/true", True, torch.bool)


def _tokens(region: Region) -> list[Output]:
    nodes, region.nodes, tokens = region.nodes, [], []
    for node in nodes:
        inner = [_tokens(x) for x in node.regions]
        if any(inner):
            _hand_outward(node, inner, region)
        region.nodes.append(node)
        if any(inner):
            tokens.append(node[node.attrs["_token"]])
        elif node.op == "_Assert":
            node.types = [_TOKEN]
            tokens.append(node[0])
        elif node.op in NUMERIC_CHECKS:
            tokens.append(region.add(f"{node.name}/token", "_Token", [node[0]], _TOKEN))
    return tokens


def _hand_outward(node: Node, inner: list[list[Output]], region: Region) -> None:
    """Adds a last output. A scan stacks a token for each step, and other loops carry one."""
    is_carried = node.op == "_While" or (
        node.op == "_Scan" and node.attrs["state"] == len(node.types)
    )
    for body, tokens in zip(node.regions, inner, strict=True):
        first = _passed(body, node.name)
        if is_carried:
            place = len(node.types)
            body.params.insert(place, Node(node.name, "_Param", types=[_TOKEN]))
            node.inputs.insert(place + (node.op == "_Scan"), _passed(region, node.name))
            first = body.params[place][0]
        body.results.append(_after(body, first, tokens))
    if node.op == "_Scan":
        node.attrs["state"] += is_carried
    is_stacked = node.op == "_Scan" and not is_carried
    node.attrs["_token"] = len(node.types)
    node.types = [*node.types, Type(torch.bool, (None,)) if is_stacked else _TOKEN]

"""Drops what no result or effect needs, down to the single variables of a loop."""

import dataclasses

from torch_tfops.convert._graph import (
    Node,
    Output,
    Region,
    has_effects,
    loop_outputs,
    rewrite,
    walk,
)

_BY_PORT = "_If", "_Case", "_While"


def prune(root: Region) -> None:
    live = _find_live(root)

    def sweep(node: Node, region: Region) -> list[Output] | None:
        if node not in live:
            return []
        if node.op not in _BY_PORT:
            return None
        ports = [x.port for x in node.outputs if x in live]
        kept = dataclasses.replace(node, types=[node.types[i] for i in ports])
        if node.op == "_While":
            [body] = node.regions
            kept.inputs = [node.inputs[i] for i in ports]
            body.params = [body.params[i] for i in ports]
            body.results = [body.results[0], *(body.results[i + 1] for i in ports)]
        else:
            for branch in node.regions:
                branch.results = [branch.results[i] for i in ports]
        region.nodes.append(kept)
        moved = dict(zip(ports, kept.outputs, strict=True))
        return [moved.get(x.port, x) for x in node.outputs]

    rewrite(root, sweep)


def _find_live(root: Region) -> set[Node | Output]:
    loop_of = loop_outputs(root)
    live: set[Node | Output] = set()
    pending: list[Node | Output] = [*root.results, *filter(has_effects, walk(root))]
    while pending:
        if (item := pending.pop()) in live:
            continue
        live.add(item)
        if isinstance(item, Output):
            node, port = item
            pending.append(loop_of.get(node, node))
            if node.op == "_While":
                pending += [node.inputs[port], node.regions[0].results[port + 1]]
            elif node.op in _BY_PORT:
                pending += [branch.results[port] for branch in node.regions]
        elif item.op == "_While":
            pending.append(item.regions[0].results[0])
        else:
            pending += item.inputs
            if item.op not in _BY_PORT:
                pending += [x for inner in item.regions for x in inner.results]
    return live

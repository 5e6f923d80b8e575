"""Turns TF1's Switch and Merge nodes back into the branches and loops that they were built from.

Every value lies in a context, which is the path of frames and branches around it. Enter and Switch
lead one level down, Exit and Merge one level up, and any other node lies with its deepest input.
"""

from dataclasses import dataclass, field
from typing import Any

from torch_tfops.convert._graph import Node, Output, Region, in_order, operands, substitute

# Each level is a frame's name and 0, or a predicate and its value.
Context = tuple[tuple[Any, int], ...]


@dataclass
class _Frame:
    loop: Node
    ports: dict[Node, int] = field(default_factory=dict)  # of the Merge and Switch of each variable


def structure(region: Region) -> None:
    if any(node.op in ("Switch", "RefSwitch", "Merge", "Enter") for node in region.nodes):
        _Structure(region).finish()


def _refusal(node: Node) -> NotImplementedError:
    return NotImplementedError(
        f"convert: the {node.op} node {node.name!r} is not part of a tf.cond or tf.while_loop. "
        "TF1's gradients of those, and Switch and Merge used by hand, are not supported."
    )


class _Structure:
    def __init__(self, region: Region) -> None:
        self.root = region
        self.regions: dict[Context, Region] = {(): region}
        self.contexts: dict[Output | Node, Context] = {}
        self.frames: dict[Context, _Frame] = {}
        self.branchings: dict[tuple[Context, Output], Node] = {}
        self.replaced: dict[Output, Output] = {}
        self.owners: dict[Node, Node] = {}  # what stands for a node that is gone, in a control edge
        nodes, region.nodes = region.nodes, []
        self.copies = {node.name: node[0] for node in nodes if node.name.endswith("/pred_id")}
        for node in nodes:
            self._place(node)

    def finish(self) -> None:
        if stray := [x for x in self.root.results if self.contexts.get(x)]:
            raise ValueError(f"convert: {stray[0].node.name!r} lies inside a branch or a loop")
        substitute(self.root, self.replaced)
        for context in sorted(self.regions, key=len, reverse=True):
            region = self.regions[context]
            own = set(region.nodes)

            def needs(node: Node, own: set[Node] = own) -> list[Node]:
                return [
                    x for x in self._controls(node) + [y.node for y in operands(node)] if x in own
                ]

            region.nodes = in_order(region.nodes, needs)

    def _controls(self, node: Node) -> list[Node]:
        inner = [x for region in node.regions for y in region.nodes for x in self._controls(y)]
        return [x for x in (self.owners.get(y, y) for y in node.controls + inner) if x is not node]

    def _place(self, node: Node) -> None:
        op = node.op.removeprefix("Ref")
        sources: list[Output | Node] = [*node.inputs, *node.controls]
        around = [self.contexts.get(x, ()) for x in sources]
        context = max(around, key=len, default=())
        if op == "Merge":
            return self._merge(node, around)
        if any(other != context[: len(other)] for other in around):
            raise _refusal(node)
        if op == "Enter":
            inside = (*context, (node.attrs["frame_name"], 0))
            self._frame(inside, node).loop.controls += node.controls
            self._forward(node[0], node.inputs[0], inside)
        elif op == "Switch" and node.inputs[1].node.op == "LoopCond":
            frame = self.frames[context]
            if node.inputs[0].node not in frame.ports:
                raise _refusal(node)
            frame.ports[node] = frame.ports[node.inputs[0].node]
            for port in 0, 1:
                self._forward(node[port], node.inputs[0], context)
        elif op == "Switch":
            key = self._key(node)
            self._branching(context, key, node).controls += node.controls
            for port in 0, 1:
                self._forward(node[port], node.inputs[0], (*context, (key, port)))
        elif op == "Exit":
            frame = self.frames[context]
            self._forward(node[0], frame.loop[frame.ports[node.inputs[0].node]], context[:-1])
            self.owners[node] = frame.loop
        elif op in ("LoopCond", "NextIteration"):
            self._forward(node[0], node.inputs[0], context)
            if op == "LoopCond":
                self.regions[context].results[0] = node[0]
        else:
            self.regions[context].nodes.append(node)
            self.contexts |= dict.fromkeys([node, *node.outputs], context)

    def _forward(self, output: Output, source: Output, context: Context) -> None:
        self.replaced[output] = self.replaced.get(source, source)
        self.contexts[output] = self.contexts[output.node] = context

    def _frame(self, context: Context, enter: Node) -> _Frame:
        if context not in self.frames:
            self.regions[context] = body = Region([], [], [enter[0]])
            loop = Node(enter.name.rpartition("/")[0], "_While", regions=[body])
            self.regions[context[:-1]].nodes.append(loop)
            self.frames[context] = _Frame(loop)
        return self.frames[context]

    def _key(self, switch: Node) -> Any:
        """A cond's switches take its own copy of the predicate, but for the one beside it."""
        predicate = switch.inputs[1]
        if predicate.node.name.endswith("/pred_id"):
            return predicate
        return self.copies.get(f"{switch.name.rpartition('/')[0]}/pred_id", predicate)

    def _branching(self, context: Context, predicate: Any, switch: Node) -> Node:
        if (context, predicate) not in self.branchings:
            node = Node(predicate.node.name.rpartition("/")[0], "_If", switch.inputs[1:])
            for value in 0, 1:
                node.regions.append(Region([], [], []))
                self.regions[(*context, (predicate, value))] = node.regions[-1]
            self.regions[context].nodes.append(node)
            self.branchings[context, predicate] = node
        return self.branchings[context, predicate]

    def _merge(self, node: Node, around: list[Context]) -> None:
        if len(node.inputs) != 2 or not around[0]:
            raise _refusal(node)
        context, (key, value) = around[0][:-1], around[0][-1]
        if node.inputs[1].node.op == "NextIteration":
            frame = self.frames[around[0]]
            frame.ports[node] = len(frame.loop.inputs)
            param, body = Node(node.name, "_Param", types=node.types[:1]), frame.loop.regions[0]
            frame.loop.inputs.append(node.inputs[0])
            frame.loop.types.append(node.types[0])
            body.params.append(param)
            body.results.append(node.inputs[1])
            self._forward(node[0], param[0], around[0])
        elif around[1] == (*context, (key, 1 - value)):
            branching = self.owners[node] = self.branchings[context, key]
            branching.regions[value].results.append(node.inputs[0])
            branching.regions[1 - value].results.append(node.inputs[1])
            branching.types.append(node.types[0])
            self._forward(node[0], branching.outputs[-1], context)
        else:
            raise _refusal(node)

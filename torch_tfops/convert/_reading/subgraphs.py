"""The part of a GraphDef that some nodes need, and whether TensorFlow may run it."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import tensorflow as tf

from torch_tfops.convert._graph import split_tensor_name
from torch_tfops.convert._reading import protos
from torch_tfops.convert._table.registry import is_built_in

# Ops that reach outside the process. Some of them claim to have no state.
_OUTSIDE = re.compile("File|PyFunc|ImmutableConst|Save|Restore|Remap|Dataset|Debug|Rpc|Abort")
# Ops whose state stays in memory. Any other op with state is presumed to reach outside.
_IN_MEMORY = re.compile(
    "Var|Assign|Resource|Table|TensorArray|Stack|Random|Multinomial|TruncatedNormal|Rng|Assert"
    "|CheckNumerics|Print|Cudnn|DisableCopyOnRead|^(StatefulPartitionedCall|If|While|Case)$"
)


def node_name(reference: str) -> str:
    """Of `name:1`, or of the control input `^name`."""
    return split_tensor_name(reference.removeprefix("^"))[0]


def with_port(name: str) -> str:
    return "{}:{}".format(*split_tensor_name(name))


class Index:
    """A GraphDef's nodes and functions, by name."""

    def __init__(self, graph_def: Any) -> None:
        self.graph_def = graph_def
        self.nodes = {node.name: node for node in graph_def.node}
        self.functions = {x.signature.name: x for x in graph_def.library.function}
        self.gradients = {x.function_name: x for x in graph_def.library.gradient}

    def upstream(self, targets: Iterable[str], fed: Collection[str] = ()) -> list[Any]:
        """The nodes that `targets` need, where the tensors `fed` are given."""
        given = set(map(with_port, fed))
        found: set[str] = set()
        pending = list(targets)
        while pending:
            name = node_name(reference := pending.pop())
            if with_port(reference) not in given and name in self.nodes and name not in found:
                found.add(name)
                pending += self.nodes[name].input
        return [node for name, node in self.nodes.items() if name in found]

    def called(self, nodes: Iterable[Any]) -> list[Any]:
        """The functions that `nodes` call, directly or not."""
        found: dict[str, Any] = {}
        pending = [name for node in nodes for name in _callees(node)]
        while pending:
            if (name := pending.pop()) in self.functions and name not in found:
                found[name] = self.functions[name]
                pending += [x for node in found[name].node_def for x in _callees(node)]
                if name in self.gradients:
                    pending.append(self.gradients[name].gradient_func)
        return list(found.values())

    def with_bodies(self, nodes: list[Any]) -> list[Any]:
        return nodes + [node for function in self.called(nodes) for node in function.node_def]

    def reaching_outside(self, nodes: list[Any]) -> set[str]:
        """The ops among `nodes` and their functions that use files, Python or the network."""
        ops = {node.op for node in self.with_bodies(nodes)} - self.functions.keys()
        return {op for op in ops if _OUTSIDE.search(op) or not _stays_in_memory(op)}

    def extract(self, nodes: list[Any]) -> Any:
        """A GraphDef of copies of `nodes`, which runs on any device and prints nothing."""
        part = tf.compat.v1.GraphDef(node=nodes, versions=self.graph_def.versions)
        for function in self.called(nodes):
            part.library.function.append(function)
            if function.signature.name in self.gradients:
                part.library.gradient.append(self.gradients[function.signature.name])
        for node in (*part.node, *(x for f in part.library.function for x in f.node_def)):
            node.device = ""
            node.attr.pop("_class", None)  # which may name a node that was left out
            if node.op == "PrintV2":
                node.op = "NoOp"
                node.input[:] = ["^" + x.removeprefix("^").partition(":")[0] for x in node.input]
                node.ClearField("attr")
        return part


def _callees(node: Any) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        yield value.func.name
        yield from (function.name for function in value.list.func)


def _stays_in_memory(op: str) -> bool:
    definition = protos.definition(op)
    is_stateful = definition is not None and definition.is_stateful
    return not is_stateful or is_built_in(op) or bool(_IN_MEMORY.search(op))

"""Reads a GraphDef and the functions that it calls into one region."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch_tfops.convert._graph import (
    Names,
    Node,
    Output,
    Region,
    Type,
    in_order,
    rewrite,
    split_tensor_name,
)
from torch_tfops.convert._passes.checks import NUMERIC_CHECKS
from torch_tfops.convert._passes.dataflow import structure
from torch_tfops.convert._reading import protos

_CALLS = "PartitionedCall", "StatefulPartitionedCall"
_UNNAMED_CALL = re.compile(r"(Stateful)?PartitionedCall(_\d+)?/$")


class Parser:
    def __init__(self, graph_def: Any) -> None:
        self.graph_def = graph_def
        self.functions = {f.signature.name: f for f in graph_def.library.function}
        self.own_gradients = {x.function_name for x in graph_def.library.gradient}
        self.names = Names(node.name for node in graph_def.node)
        self.calling: list[str] = []

    def region(self, results: Sequence[str], targets: Iterable[str] = ()) -> Region:
        """All that the tensors `results` and the ops `targets` need."""
        scope = _Scope(self, self.graph_def.node, {}, None)
        return self._finished(scope.region(results, targets))

    def _finished(self, region: Region) -> Region:
        structure(region)
        rewrite(region, self._expand)
        return region

    def _call(self, name: str, arguments: Sequence[Output], prefix: str) -> Region:
        if name not in self.functions:
            raise ValueError(f"convert: the graph calls a function {name!r} that it does not hold")
        if name in self.calling:
            raise NotImplementedError(f"convert: the function {name!r} calls itself")
        function = self.functions[name]
        given = zip((x.name for x in function.signature.input_arg), arguments, strict=True)
        scope = _Scope(self, function.node_def, dict(given), prefix)
        results = [function.ret[x.name] for x in function.signature.output_arg]
        # Older functions list no control outputs, and run all that has state.
        effects = [x.name for x in function.node_def if scope.node(x.name).is_effect]
        self.calling.append(name)
        region = self._finished(scope.region(results, [*function.control_ret.values(), *effects]))
        self.calling.pop()
        return region

    def _expand(self, node: Node, region: Region) -> list[Output] | None:
        attrs, kind = node.attrs, node.op.removeprefix("Stateless")
        if node.op in _CALLS or node.op in self.functions:
            name = attrs["f"] if node.op in _CALLS else node.op
            body = self._call(name, node.inputs, _UNNAMED_CALL.sub("", f"{node.name}/"))
            region.nodes += body.nodes
            if name not in self.own_gradients:
                return body.results
            node.attrs = {"_gradient_op_type": name, "T": [x.type.dtype for x in body.results]}
            node.op, node.inputs = "IdentityN", body.results + node.inputs
        elif kind in ("If", "Case"):
            names = attrs.get("branches") or [attrs["else_branch"], attrs["then_branch"]]
            node.regions = [self._call(name, node.inputs[1:], "") for name in names]
            node.op, node.inputs, node.attrs = f"_{kind}", node.inputs[:1], {}
        elif kind == "While":
            shapes = attrs["output_shapes"] or [None] * len(node.inputs)
            types = [Type(dtype, shape) for dtype, shape in zip(attrs["T"], shapes, strict=True)]
            params = [Node(node.name, "_Param", types=[type]) for type in types]
            cond, body = (
                self._call(attrs[x], [p[0] for p in params], "") for x in ("cond", "body")
            )
            node.regions = [Region(params, cond.nodes + body.nodes, cond.results + body.results)]
            node.op, node.attrs = "_While", {}
            if any(x.is_effect and x.op not in NUMERIC_CHECKS for x in cond.nodes):
                node.op = "While, with an effect in its condition"
        else:
            return None
        node.is_effect = False
        return None


class _Scope:
    """The nodes of the graph or of one call, made as they are first named."""

    def __init__(
        self, parser: Parser, nodes: Any, arguments: dict[str, Output], prefix: str | None
    ) -> None:
        self.parser, self.arguments, self.prefix = parser, arguments, prefix
        self.protos = {proto.name: proto for proto in nodes}
        self.nodes: dict[str, Node] = {}
        self.unlinked: list[str] = []

    def region(self, results: Sequence[str], targets: Iterable[str]) -> Region:
        outputs = [self._output(name) for name in results]
        for name in targets:
            self.node(split_tensor_name(name)[0])
        while self.unlinked:
            self._link(self.unlinked.pop())
        own = set(self.nodes.values())

        def needs(node: Node) -> list[Node]:
            sources = node.controls + [x.node for x in node.inputs]
            return [x for x in sources if x in own and x.op != "NextIteration"]

        written = (self.nodes[name] for name in self.protos if name in self.nodes)
        return Region([], in_order(written, needs), outputs)

    def node(self, name: str) -> Node:
        if name not in self.nodes:
            if name not in self.protos:
                raise ValueError(f"convert: the graph has no node named {name!r}")
            proto = self.protos[name]
            full = name if self.prefix is None else self.parser.names.fresh(self.prefix + name)
            self.nodes[name] = protos.as_node(proto, full, self._definition(proto.op))
            self.unlinked.append(name)
        return self.nodes[name]

    def _definition(self, op: str) -> Any:
        function = self.parser.functions.get(op)
        return protos.definition(op) if function is None else function.signature

    def _link(self, name: str) -> None:
        node = self.nodes[name]
        for source in self.protos[name].input:
            if not source.startswith("^"):
                node.inputs.append(self._output(source))
            elif source[1:] not in self.arguments:
                node.controls.append(control := self.node(source[1:]))
                control.is_effect |= control.op == "EnsureShape"  # it runs only to raise

    def _output(self, text: str) -> Output:
        """Reads `node:port`, or in a function, `argument` or `node:output:index`."""
        if text in self.arguments:
            return self.arguments[text]
        name, port = split_tensor_name(text)
        name, _, output = name.partition(":")
        node = self.node(name)
        op_def = self._definition(node.op)
        if op_def is None:
            if node.attrs.setdefault("_output", output) != output:
                raise NotImplementedError(
                    f"convert: to tell the outputs of {node.name!r} apart, load the library that "
                    f"defines {node.op} with tf.load_op_library"
                )
            node.types += [Type()] * (port + 1 - len(node.types))
        elif output:
            before = op_def.output_arg[: [x.name for x in op_def.output_arg].index(output)]
            port += sum(len(protos.dtypes_of(x, node.attrs)) for x in before)
        if port >= len(node.types):
            raise ValueError(f"convert: the {node.op} node {name!r} has no output {port}")
        return node[port]

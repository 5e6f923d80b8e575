"""Writes a graph as a function. A variable is reused once its value is dead, which frees that."""

import builtins
import heapq
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from torch_tfops.convert._graph import Names
from torch_tfops.convert._recording import define
from torch_tfops.convert._state import ANCHOR
from torch_tfops.convert._writing.copying import Preamble
from torch_tfops.convert._writing.expressions import Speller

_INDENT = "    "
_DEEPEST_EXPRESSION = 4


def all_nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    for node in graph.nodes:
        if node.target is define:
            yield from all_nodes(node.meta["graph"])
        yield node


def drop_dead_nodes(graph: fx.Graph, is_dead: bool = False) -> None:
    for node in reversed(graph.nodes):
        is_kept = node.op in ("placeholder", "output") or node.meta.get("is_effect") or node.users
        if node.target is define:
            drop_dead_nodes(node.meta["graph"], is_dead or not is_kept)
        if is_dead or not is_kept:
            graph.erase_node(node)


def write_forward(graph: fx.Graph, preamble: Preamble, dtype: torch.dtype) -> list[str]:
    """`dtype` is written as the module's own, which `.to()` changes."""
    for node in all_nodes(graph):
        if (spelling := getattr(node.target, "spelling", "")) is None:
            preamble.copy(node.target)
        else:
            preamble.need(spelling)
    return _Writer(graph, preamble, dtype).forward()


class _Writer:
    def __init__(self, graph: fx.Graph, preamble: Preamble, dtype: torch.dtype) -> None:
        self.graph, self.preamble = graph, preamble
        self.variables: dict[fx.Node, str] = {}
        self.speller = Speller(preamble, self.variables.get, dtype)
        self.inlined: dict[fx.Node, int] = {}  # with the depth of each expression
        for node in all_nodes(graph):
            depth = 1 + max((self.inlined.get(x, 0) for x in node.all_input_nodes), default=0)
            if _is_part_of_its_user(node) and (depth <= _DEEPEST_EXPRESSION or not node.args):
                self.inlined[node] = depth
        self.globals = {*preamble.imports, *preamble.definitions, "self", "max", "min", "abs"}
        self.names = Names([*self.globals, *dir(builtins)])
        self.pool: list[str] = []
        self.free: list[int] = []

    def forward(self) -> list[str]:
        params = [node for node in self.graph.nodes if node.op == "placeholder"]
        for node in params:
            wanted = str(node.target)
            self.variables[node] = wanted + "_" * (wanted in self.globals)
            self.names.counts[self.variables[node]] = 0
        moving = self.speller.moving = {x: self.names.fresh(x) for x in ("dtype", "device")}
        body = self._body(self.graph, [])
        head = [f"{moving[x]} = self.{ANCHOR}.{x}" for x in sorted(self.speller.used)]
        signature = ", ".join(["self", *(self.variables[node] for node in params)])
        return [f"def forward({signature}):", *(_INDENT + line for line in head + body)]

    def _reads(self, node: fx.Node) -> Iterator[fx.Node]:
        """The variables that a statement uses. A call uses whatever its functions close over."""
        for x in node.all_input_nodes:
            if x in self.inlined:
                yield from self._reads(x)
                continue
            yield x
            if x.target is define:
                yield from (y for inner in all_nodes(x.meta["graph"]) for y in self._reads(inner))

    def _body(self, graph: fx.Graph, params: list[fx.Node]) -> list[str]:
        statements = [
            node
            for node in graph.nodes
            if node not in self.inlined and node.op != "placeholder" and not _is_unpacked(node)
        ]
        last_use = {x: node for node in statements for x in self._reads(node) if x.graph is graph}
        dying: dict[fx.Node, list[fx.Node]] = {}
        for x, node in last_use.items():
            dying.setdefault(node, []).append(x)
        lines, origin = [], None
        for node in statements:
            if node.target is define:
                lines += self._define(node)
                continue
            is_output = node.op == "output"
            text = self.speller.value(node.args[0]) if is_output else self.speller.call(node)
            self._release(dying.get(node, []))
            line = f"return {text}" if is_output else self._targets(node) + text
            if not is_output and node.meta["origin"] not in (origin, None):
                origin = node.meta["origin"]
                line += f"  # {ascii(origin)[1:-1]}"
            lines.append(line)
        self._release([x for x in params if x not in last_use])
        return lines

    def _define(self, node: fx.Node) -> list[str]:
        graph = node.meta["graph"]
        self.variables[node] = self.names.fresh(str(node.args[0]))
        params = [x for x in graph.nodes if x.op == "placeholder"]
        signature = ", ".join(map(self._allocate, params))
        body = [_INDENT + line for line in self._body(graph, params)]
        return ["", f"def {self.variables[node]}({signature}):", *body, ""]

    def _targets(self, node: fx.Node) -> str:
        if not node.users:
            return ""
        if "count" not in node.meta:
            return f"{self._allocate(node)} = "
        parts: Any = {user.args[1]: self._allocate(user) for user in node.users}
        names = [parts.get(place, "_") for place in range(node.meta["count"])]
        return f"{', '.join(names)} = " if len(names) > 1 else f"[{names[0]}] = "

    def _allocate(self, node: fx.Node) -> str:
        if not self.free:
            self.free.append(len(self.pool))
            self.pool.append(self.names.fresh(f"x{len(self.pool)}"))
        node.meta["slot"] = heapq.heappop(self.free)
        self.variables[node] = self.pool[node.meta["slot"]]
        return self.variables[node]

    def _release(self, nodes: list[fx.Node]) -> None:
        for node in nodes:
            if "slot" in node.meta:
                heapq.heappush(self.free, node.meta["slot"])


def _is_unpacked(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else None
    return source is not None and "count" in source.meta


def _is_part_of_its_user(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return True
    if not node.op.startswith("call") or node.target is define or len(node.users) != 1:
        return False
    if "count" in node.meta or node.meta.get("is_effect") or _is_unpacked(node):
        return False
    [user] = node.users
    uses: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), uses.append)
    is_beside = user.graph is node.graph and user.meta["origin"] == node.meta["origin"]
    return is_beside and uses.count(node) == 1

"""Writes a call's steps as statements. A variable is reused once its value is dead, to free it."""

import builtins
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from torch_tfops.convert._graph import Names
from torch_tfops.convert._recording import define
from torch_tfops.convert._state import LOSS_METHOD
from torch_tfops.convert._writing.attributes import Attributes
from torch_tfops.convert._writing.expressions import Speller
from torch_tfops.convert._writing.inlining import inlined, is_unpacked
from torch_tfops.convert._writing.layers import Call, Key, all_nodes, key_of
from torch_tfops.convert._writing.wrapping import INDENT

RETURN_LOSS = "return_loss"

Step = fx.Node | Call


class Statement(NamedTuple):
    lines: tuple[str, ...]
    origin: str | None = None  # the TensorFlow node that it came from


def drop_dead_nodes(graph: fx.Graph, is_dead: bool = False) -> None:
    for node in reversed(graph.nodes):
        is_kept = node.op in ("placeholder", "output") or node.meta.get("is_effect") or node.users
        if node.target is define:
            drop_dead_nodes(node.meta["graph"], is_dead or not is_kept)
        if is_dead or not is_kept:
            graph.erase_node(node)


class Function:
    """The parameters and statements of one call.

    The steps in `skipped` are left out, and pass their one argument on.
    """

    def __init__(self, call: Call, attributes: Attributes, skipped: Sequence[Call] = ()) -> None:
        self.call, self.attributes = call, attributes
        self.aliases: dict[Key, Key] = {}
        for step in skipped:
            self.aliases[step.results[0]] = self.aliases.get(step.params[0], step.params[0])
        steps = [step for step in call.steps if step not in skipped]
        self.inlined = inlined(steps)
        self.variables: dict[Key, str] = {}
        self.free: list[str] = []
        self.pool: list[str] = []

        preamble = attributes.preamble
        self.speller = Speller(preamble, self._named, attributes.dtype)
        self.speller.option = attributes.option
        taken = {*preamble.imports, *preamble.definitions, "self", "max", "min", "abs", RETURN_LOSS}
        self.names = Names([*taken, *dir(builtins)])
        self.params = [self._parameter(key, taken) for key in call.params]
        moving = self.speller.moving = {x: self.names.fresh(x) for x in ("dtype", "device")}
        body = self._body(steps, call.params, call.results)
        self.statements = [
            Statement((f"{moving[x]} = {attributes.anchor()}.{x}",))
            for x in sorted(self.speller.used)
        ] + body

    @property
    def text(self) -> list[str]:
        return [line for statement in self.statements for line in statement.lines]

    def _parameter(self, key: Key, taken: set[str]) -> str:
        if isinstance(key, str):
            return self.variables.setdefault(key, self.names.fresh(key.rpartition(".")[2]))
        if self.call.layer.path:
            return self._allocate(key)
        wanted = str(key.target)
        name = self.variables[key] = wanted + "_" * (wanted in taken)
        self.names.counts[name] = 0
        if name == "x":  # which would otherwise be missing among the variables
            self.pool.append(name)
        return name

    def _key(self, x: Key) -> Key:
        key = x if isinstance(x, str) else key_of(x)
        return self.aliases.get(key, key)

    def _named(self, x: Key) -> str | None:
        key = self._key(x)
        if key in self.variables or not isinstance(key, str):
            return self.variables.get(key)
        container, _, name = key.partition(".")
        if container in self.variables and not self.attributes.is_copied(key):
            return f"{self.variables[container]}.{name}"
        return self.attributes.spelled(key)

    def _reads(self, step: Step) -> Iterator[Key]:
        """The variables that a step uses. A call uses whatever its functions close over."""
        for x in step.params if isinstance(step, Call) else step.all_input_nodes:
            if isinstance(x, fx.Node) and x in self.inlined:
                yield from self._reads(x)
                continue
            yield self._key(x)
            if isinstance(x, fx.Node) and x.target is define:
                yield from (y for inner in all_nodes(x.meta["graph"]) for y in self._reads(inner))

    def _body(
        self, steps: Sequence[Step], params: Sequence[Key], results: Sequence[fx.Node] = ()
    ) -> list[Statement]:
        own = {*params, *steps, *(x for y in steps if isinstance(y, Call) for x in y.results)}
        own -= set(map(self._key, results))
        steps = [x for x in steps if isinstance(x, Call) or self._is_statement(x)]
        last_use = {x: step for step in steps for x in self._reads(step) if x in own}
        statements = []
        for step in steps:
            dying = [x for x in dict.fromkeys(self._reads(step)) if last_use.get(x) is step]
            statements.append(self._statement(step, dying))
        self._release([x for x in params if x in own and x not in last_use])
        if results:
            return self._returning(statements, [str(self._named(x)) for x in results])
        return statements

    def _returning(self, statements: list[Statement], names: list[str]) -> list[Statement]:
        """`x = f(x)` and `return x` become one line."""
        returned = ", ".join(names)
        if statements and statements[-1].lines[0].startswith(f"{returned} = "):
            [line], origin = statements.pop()
            return [*statements, Statement((f"return {line.partition(' = ')[2]}",), origin)]
        return [*statements, Statement((f"return {returned}",))]

    def _is_statement(self, node: fx.Node) -> bool:
        is_named = node.op in ("placeholder", "get_attr") or is_unpacked(node)
        return not is_named and node not in self.inlined

    def _statement(self, step: Step, dying: list[Key]) -> Statement:
        if isinstance(step, Call):
            arguments = ", ".join(str(self._named(x)) for x in step.params)
            method = "" if step.method == "forward" else f".{step.method}"
            self._release(dying)
            targets = ", ".join(map(self._allocate, step.results))
            text = f"{self.attributes.spelled(step.layer.path)}{method}({arguments})"
            return Statement((f"{targets} = {text}" if targets else text,))
        if step.target is define:
            return self._define(step)
        if step.op == "output":
            lines = self._output(step)
            self._release(dying)
            return Statement(lines)
        text = self.speller.call(step)
        self._release(dying)
        return Statement((self._targets(step) + text,), step.meta["origin"])

    def _output(self, node: fx.Node) -> tuple[str, ...]:
        if not node.meta.get("has_loss"):
            return (f"return {self.speller.value(node.args[0])}",)
        parts: Any = node.args[0]
        results, *terms = map(self.speller.value, parts)
        loss = " + ".join([f"self.{LOSS_METHOD}()", *terms])
        return f"if {RETURN_LOSS}:", f"{INDENT}return {results}, {loss}", f"return {results}"

    def _define(self, node: fx.Node) -> Statement:
        nodes = list(node.meta["graph"].nodes)
        name = self.variables[node] = self.names.fresh(str(node.args[0]))
        params = [x for x in nodes if x.op == "placeholder"]
        signature = ", ".join(map(self._allocate, params))
        body = [
            INDENT + line for statement in self._body(nodes, params) for line in statement.lines
        ]
        return Statement(("", f"def {name}({signature}):", *body, ""))

    def _targets(self, node: fx.Node) -> str:
        if not node.users:
            return ""
        source: Any = node.args[1] if len(node.args) > 1 and node.meta["origin"] is None else None
        is_input = source in self.call.params and len(source.users) == 1
        if is_input and self.variables[source] not in self.pool:  # it keeps its name
            self.variables[node] = self.variables[source]
            return f"{self.variables[node]} = "
        if "count" not in node.meta:
            return f"{self._allocate(node)} = "
        parts: Any = {user.args[1]: self._allocate(user) for user in node.users}
        names = [parts.get(place, "_") for place in range(node.meta["count"])]
        return f"{', '.join(names)} = " if len(names) > 1 else f"[{names[0]}] = "

    def _allocate(self, key: Key) -> str:
        if not self.free:
            self.pool.append(self.names.fresh(f"x{len(self.pool) or ''}"))
            self.free.append(self.pool[-1])
        self.variables[key] = min(self.free, key=self.pool.index)
        self.free.remove(self.variables[key])
        return self.variables[key]

    def _release(self, keys: list[Key]) -> None:
        self.free += [
            name for key in keys if (name := self.variables.get(key)) in self.pool and name
        ]

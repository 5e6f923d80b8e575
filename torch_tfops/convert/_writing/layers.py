"""Cuts a recorded graph into calls of layers, by the scopes in the names of TensorFlow's nodes.

The module's tree comes from the names of its variables: `block/conv/kernel` lies in the layer
`block.conv`. Consecutive nodes in a scope `conv` that use that kernel are one call of the layer.
A scope beside such calls that uses no variable, such as a pooling, gets a layer too. Any cut is
correct, since a call takes all that its nodes read, and returns all that others need of them.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import fx

from torch_tfops.convert._recording import define
from torch_tfops.convert._state import State, identifier

_MOST_SIMPLE_STEPS = 16

Key = fx.Node | str  # a value: the node that computes it, or the path of an attribute


@dataclass(eq=False)
class Layer:
    path: str
    scope: str  # its name in TensorFlow
    children: dict[str, "Layer"] = field(default_factory=dict)
    calls: dict[bool, list["Call"]] = field(default_factory=dict)  # by the value of `training`

    @property
    def is_simple(self) -> bool:
        """Whether it is a layer of a few ops, as most of Keras's are."""
        sizes = [len(call.steps) for calls in self.calls.values() for call in calls]
        return not self.children and 0 < max(sizes, default=0) <= _MOST_SIMPLE_STEPS


@dataclass(eq=False)
class Call:
    layer: Layer
    params: list[Key]
    steps: list["fx.Node | Call"]
    results: list[fx.Node]
    method: str = "forward"


def key_of(node: fx.Node) -> Key:
    return str(node.target) if node.op == "get_attr" else node


def all_nodes(nodes: list[fx.Node] | fx.Graph) -> Iterator[fx.Node]:
    """With those of inner functions."""
    for node in nodes.nodes if isinstance(nodes, fx.Graph) else nodes:
        if node.target is define:
            yield from all_nodes(node.meta["graph"])
        yield node


def is_within(path: str, parent: str) -> bool:
    return not parent or path.startswith(f"{parent}.")


class Tree:
    """`known` has the names of Keras's layers, where the source gives them."""

    def __init__(self, state: State, known: dict[str, str]) -> None:
        self.state, self.known = state, known
        self.scopes = {path: scope[-1] for scope, path in state.modules.items() if scope}
        self.layers = {"": Layer("", "")}
        self.weightless: dict[tuple[str, ...], Layer] = {}  # by their owner's path and their scope
        self.mode = False
        self.places: dict[Key, int] = {}

    def cut(self, graph: fx.Graph, mode: bool, is_flat: bool = False) -> Call:
        """The call of the whole model. Its last step is the graph's output."""
        self.mode, root = mode, self.layers[""]
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        nodes = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
        params: list[Key] = [node for node in graph.nodes if node.op == "placeholder"]
        steps = self._plain(nodes) if is_flat else self._steps(nodes, 0, (), root)
        return Call(root, params, steps, [])

    def layer(self, path: str) -> Layer:
        if path not in self.layers:
            parent, _, name = path.rpartition(".")
            self.layers[path] = Layer(path, self.scopes.get(path, name))
            self.layer(parent).children[name] = self.layers[path]
        return self.layers[path]

    def kind(self, scope: str) -> str | None:
        """Keras's class for a layer. TensorFlow numbers a scope that is opened again."""
        return self.known.get(scope) or self.known.get(re.sub(r"_\d+$", "", scope))

    def _steps(
        self, nodes: list[fx.Node], depth: int, scope: tuple[str, ...], owner: Layer
    ) -> list[fx.Node | Call]:
        """The nodes' names agree in `depth` parts, of which `scope` lies inside the owner's."""
        runs = [
            (name, list(run))
            for name, run in itertools.groupby(nodes, lambda node: _name_at(node, depth))
        ]
        paths = [name and self._path_called(name, run, owner) for name, run in runs]
        if any(_loops(run) for (_, run), path in zip(runs, paths, strict=True) if not path):
            # Outside its loop, an RNN's cell only prepares its weights, or takes a trial step.
            paths = [None if path and "cell" in self.scopes[path] else path for path in paths]
        is_beside_layers = any(paths) or (bool(self.known) and self._is_model(owner))
        steps: list[fx.Node | Call] = []
        for (name, run), path in zip(runs, paths, strict=True):
            inner = (*scope, name)
            if not name:
                steps += self._plain(run)
            elif path:
                steps.append(self._call(run, depth + 1, self.layer(path)))
            elif is_beside_layers and self._is_weightless_layer(name, run, depth):
                key = owner.path, *inner
                if key not in self.weightless:
                    self.weightless[key] = self.layer(self.state.child(owner.path, name))
                    self.weightless[key].scope = name
                steps.append(self._call(run, depth + 1, self.weightless[key]))
            else:
                steps += self._steps(run, depth + 1, inner, owner)
        return steps

    def _plain(self, nodes: list[fx.Node]) -> list[fx.Node | Call]:
        """Layers are made in the order of their first use, which is that of `parameters()`."""
        for path in self._attributes(nodes):
            self.layer(path.rpartition(".")[0])
        return list(nodes)

    def _attributes(self, nodes: list[fx.Node]) -> list[str]:
        """Those that have one owner. Each layer has its own copy of a small constant."""
        keys = (key_of(x) for node in all_nodes(nodes) for x in node.all_input_nodes)
        paths = [key for key in dict.fromkeys(keys) if isinstance(key, str)]
        return [x for x in paths if x not in self.state.items or not self.state.items[x].label]

    def _variables(self, nodes: list[fx.Node]) -> list[str]:
        return [path for path in self._attributes(nodes) if path == self._holder(path)]

    def _holder(self, path: str) -> str:
        """What a layer is given in order to read an attribute: for constants, their container."""
        container = path.partition(".")[0]
        is_constant = container in (self.state.modules.get((x,)) for x in ("constants", "seeds"))
        return container if is_constant else path

    def _path_called(self, name: str, run: list[fx.Node], owner: Layer) -> str | None:
        """The layer below `owner` that has this name, and whose variables the nodes use."""
        variables = [path for path in self._variables(run) if is_within(path, owner.path)]
        parents = {x for path in variables for x in _parents(path) if is_within(x, owner.path)}
        ordered = sorted(parents, key=lambda path: (len(path), path))
        if exact := [path for path in ordered if self.scopes[path] == name]:
            return exact[0]
        for path in ordered:
            is_alike = _without_numbers(self.scopes[path]) == _without_numbers(name)
            if is_alike and all(is_within(variable, path) for variable in variables):
                return path
        return None

    def _is_model(self, layer: Layer) -> bool:
        return not layer.path or self.kind(layer.scope) in ("Sequential", "Functional", "Model")

    def _is_weightless_layer(self, name: str, run: list[fx.Node], depth: int) -> bool:
        if self._variables(run):
            return False
        if self.known:
            is_scope = any(_name_at(node, depth + 1) for node in run)
            return depth > 0 and is_scope and self.kind(name) is not None  # 0 is the model's own
        is_dropout_or_pool = re.search("dropout|pool", name, re.IGNORECASE) is not None
        return is_dropout_or_pool or len({node.meta["origin"] for node in run}) > 1

    def _call(self, run: list[fx.Node], depth: int, layer: Layer) -> Call:
        own = set(all_nodes(run))
        read = {x for node in own for x in node.all_input_nodes if x.op != "get_attr"} - own
        foreign = [x for x in self._attributes(run) if not is_within(x, layer.path)]
        held = dict.fromkeys(map(self._holder, foreign))
        params: list[Key] = [*sorted(read, key=lambda x: self.places[x]), *held]
        results = [node for node in run if not own.issuperset(node.users)]
        call = Call(layer, params, self._steps(run, depth, (), layer), results)
        layer.calls.setdefault(self.mode, []).append(call)
        return call


def _name_at(node: fx.Node, depth: int) -> str:
    parts = (node.meta["origin"] or "").split("/")
    return parts[depth] if depth < len(parts) else ""


def _loops(run: list[fx.Node]) -> bool:
    return any(node.target is define for node in run)


def _parents(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]


def _without_numbers(name: str) -> str:
    return re.sub(r"(_\d+)+$", "", identifier(name))

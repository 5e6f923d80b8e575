"""A loop's body as a graph of ATen ops, free of mutation, and questions about such graphs."""

import operator
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_tfops._torch import lazy
from torch_tfops._torch.rewriting import are_equal, args_of, is_call, value
from torch_tfops._torch.tracing import is_known, pytree
from torch_tfops.loops._compiler.call import Loop

aten = torch.ops.aten
_Made = TypeVar("_Made")

IS_FUNCTIONAL = "tfops_is_functional"  # in the `meta` of a body
_COPIES = aten.clone.default, aten.detach.default, aten.alias.default
_KEPT_FOR_A_BODY = 32
_TRACING = threading.RLock()  # torch's tracer keeps its state in globals
_MADE: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def cached(loop: Loop, purpose: Hashable, make: Callable[[], _Made]) -> _Made:
    """Caches `make()` for this body. `purpose` is the key, and must cover all else it reads."""
    made = _MADE.setdefault(loop.body, {})
    if (found := made.get(purpose)) is None:
        with _TRACING:
            if len(made) >= _KEPT_FOR_A_BODY:
                made.clear()
            found = made[purpose] = make()
    return found


def signature(loop: Loop) -> Hashable:
    """All that a trace of the body on these real operands depends on."""
    kinds = [
        (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if isinstance(x, Tensor) else x
        for x in loop.operands
    ]
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    return *kinds, *casts


def trace(function: Callable[..., Any], examples: Sequence[Any]) -> GraphModule:
    """Traces `function` into ATen ops without mutation. Call it inside `isolated_fake_mode`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    functional = lazy.functionalize(refusing_changes(function), lazy.FunctionalTensorMode())
    return with_values(make_fx(functional, _decompositions())(*examples), examples)


def with_values(module: GraphModule, examples: Sequence[Any]) -> GraphModule:
    """Fills in `meta["val"]`, which the tracer leaves out for an input that is a Python number."""
    for node, example in zip(inputs_of(module.graph), examples, strict=True):
        node.meta.setdefault("val", example)
    return module


def take_constants(module: GraphModule) -> list[Tensor]:
    """Turns constant tensors into inputs, and returns them. A saved subgraph can hold none."""
    graph, constants = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(constant := getattr(module, str(node.target)), Tensor):
            constants.append((str(node.target), constant))
            with graph.inserting_after(inputs_of(graph)[-1]):
                argument = graph.placeholder(f"constant_{len(constants)}")
            for user in node.users:
                if user.target is aten.lift_fresh_copy.default:
                    user.target, argument.meta["val"] = aten.clone.default, value(user)
            node.replace_all_uses_with(argument)
            graph.erase_node(node)
    for name in dict(constants):
        delattr(module, name)
    module.recompile()
    return [constant for _, constant in constants]


def refusing_changes(body: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a body raise if it changes an argument, a write that functionalising it would lose."""

    def call(*args: Any) -> Any:
        results = body(*args)
        if any(map(lazy.has_data_mutation, args)):
            raise NotImplementedError("a compiled loop's body must not change an outer tensor")
        return tuple(results)

    return call


def _decompositions() -> dict[Any, Any]:
    """Spell each gradient of a few rows as `index_put` into zeros, which `sparse.py` looks for.

    They also replace `zeros_like(x)` and its kin, so that `x` is not saved only for its shape.
    """

    def filled(number: int) -> Callable[..., Tensor]:
        def fill(like: Tensor, shape: Any = None, dtype: Any = None, **options: Any) -> Any:
            if shape is None and not like.is_contiguous():
                return NotImplemented
            shape, device = like.shape if shape is None else shape, options.get("device")
            return aten.full(shape, number, dtype=dtype or like.dtype, device=device or like.device)

        return fill

    def index_add(base: Tensor, dim: int, index: Tensor, rows: Tensor, alpha: Any = 1) -> Any:
        if alpha != 1 or index.ndim != 1 or base.ndim == 0:
            return NotImplemented
        return aten.index_put(base, [*[None] * (dim % base.ndim), index], rows, True)

    def embedding(grad: Tensor, ids: Tensor, count: int, padding: int, scales: bool) -> Any:
        if scales or grad.element_size() < 4:  # torch adds halves in float32
            return NotImplemented
        rows = grad if padding < 0 else grad.masked_fill((ids == padding).unsqueeze(-1), 0)
        return aten.index_put(filled(0)(grad, (count, grad.shape[-1])), [ids], rows, True)

    def window(grad: Tensor, shape: Any, dim: int, start: Any, _: Any, step: int) -> Any:
        if not isinstance(start, torch.SymInt) or start.node.has_hint():
            return NotImplemented
        places = torch.arange(grad.shape[dim], device=grad.device) * step
        places = places + aten.new_full(places, (), start).clamp(min=-shape[dim])
        return index_add(filled(0)(grad, shape), dim, places, grad)

    def row(grad: Tensor, shape: Any, dim: int, index: Any) -> Any:
        return window(grad.unsqueeze(dim), shape, dim, index, None, 1)

    return {
        aten.slice_backward.default: window,
        aten.select_backward.default: row,
        aten.new_zeros.default: filled(0),
        aten.zeros_like.default: filled(0),
        aten.ones_like.default: filled(1),
        aten.index_add.default: index_add,
        aten.embedding_dense_backward.default: embedding,
    }


def drop_copies(graph: Graph) -> None:
    """Removes clones and detaches after autograd, unless they or their sources change in place."""
    touched = {base_of(x) for node in graph.nodes for x in changed_by(node)}
    for node in list(graph.nodes):
        if not is_call(node, *_COPIES) or not touched.isdisjoint((node, base_of(node.args[0]))):
            continue
        [source] = node.all_input_nodes
        are_known = "val" in node.meta and "val" in source.meta
        if are_known and are_equal(value(node).stride(), value(source).stride()):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def changed_by(node: Node) -> list[Node]:
    """The nodes whose tensors `node` may change in place."""
    if node.target is aten.index_put_.default:
        return node.all_input_nodes[:1]
    is_mutable = hasattr(node.target, "_schema") and node.target._schema.is_mutable
    return node.all_input_nodes if is_mutable else []


def base_of(node: Node) -> Node:
    while is_view(node) or node.target is aten.index_put_.default:
        node = node.all_input_nodes[0]
    return node


def copy_of(module: GraphModule) -> tuple[Graph, dict[Node, Node]]:
    graph = Graph(owning_module=module)
    copies: dict[Node, Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    return graph, copies


def add_call(graph: Graph, fake: Any, op: Any, *args: Any) -> Node:
    node = graph.call_function(op, args)
    node.meta["val"] = fake
    return node


def inputs_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs_of(graph: Graph) -> list[Any]:
    return list(args_of(graph.output_node())[0])


def ancestors(nodes: Iterable[Node], stops: Callable[[Node], bool]) -> set[Node]:
    """`nodes` and what they are computed from, as far back as the first that `stops` names."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if stops(node) else node.all_input_nodes
    return found


def descendants(graph: Graph, sources: Iterable[Node]) -> set[Node]:
    """`sources` and what depends on their values. A size is not a value."""
    found = set(sources)
    for node in graph.nodes:
        if not is_fixed_size(node) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def extract(
    graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node], also: Collection[Node] = ()
) -> GraphModule:
    """The subgraph from `inputs` to `outputs`. If an input is listed twice, the first is used."""
    part = Graph()
    copies: dict[Node, Node] = {}
    for place, node in enumerate(inputs):
        argument = part.placeholder(f"argument_{place}")
        argument.meta["val"] = value(node)
        copies.setdefault(node, argument)
    needed = ancestors([*outputs, *also], copies.__contains__)
    for node in graph.nodes:
        if node in needed and node not in copies:
            assert node.op != "placeholder", node
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(tuple(copies[node] for node in outputs))
    module = GraphModule(graph.owning_module or {}, part)
    module.meta[IS_FUNCTIONAL] = True
    return module


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(args_of(node)[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def is_dense(node: Node) -> bool:
    fake, step = value(node), 1
    for size, stride in zip(fake.shape[::-1], fake.stride()[::-1], strict=True):
        if not (is_known(size == 1) or is_known(stride == step)):
            return False
        step = step * size
    return True


def is_fixed_size(node: Node) -> bool:
    """Whether the node is a symbolic size that is the same in every step."""
    number = node.meta.get("val")
    return isinstance(number, torch.SymInt) and not symbols_of_one_step(node.graph, number)


def symbols_of_one_step(graph: Graph, sized: Any) -> set[Any]:
    """The symbolic sizes in `sized` that depend on a step's data, and so vary between steps."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    def symbols(values: Any) -> set[Any]:
        leaves = pytree.tree_leaves(values)
        kinds = Tensor, torch.SymInt, torch.SymBool, torch.SymFloat
        return set(free_unbacked_symbols([x for x in leaves if isinstance(x, kinds)]))

    found = symbols(sized)
    return found and found - symbols([node.meta.get("val") for node in inputs_of(graph)])


def draws_random_numbers(node: Node) -> bool:
    if node.op == "get_attr":
        inner = getattr(node.graph.owning_module, str(node.target), None)
        return isinstance(inner, GraphModule) and is_random(inner)
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    # Dropout, attention, RNNs and RReLU have the tag even when these switch their randomness off.
    arguments = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((a.name for a in arguments), node.args, strict=False)) | node.kwargs
    return all(
        given.get(argument.name, argument.default_value)
        for argument in arguments
        if argument.name in ("p", "dropout_p", "dropout", "train", "training")
    )


def is_random(module: GraphModule) -> bool:
    return any(map(draws_random_numbers, module.graph.nodes))

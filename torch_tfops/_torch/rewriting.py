"""Lets the families rewrite Inductor's graphs, and keeps its cache from outliving our rules.

Rewrites act on the joint graph of forward and backward. It is free of mutation, its derivatives
are already traced, and nothing has yet been saved for backward. So each rewrite is an identity
between values that holds by itself, and what it leaves unused is never computed.
"""

import functools
import hashlib
import logging
import os
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from torch_tfops._torch import changed_inputs, lazy, patches
from torch_tfops._torch.tracing import is_known, pytree


class Replacement(NamedTuple):
    """`function(*args)`, given the values of the nodes among `args`, computes a node anew."""

    function: Callable[..., Any]
    args: Sequence[Any]
    summary: str = "fused"  # for the log
    unsaved: Sequence[Any] = ()  # nodes that backward never needs, so the graph may change them


# It may say, for the log, why it leaves a node as it is.
Rewrite = Callable[[Node], Replacement | str | None]
_Rewrite = TypeVar("_Rewrite", bound=Rewrite)
Rules = Sequence[tuple[Any, Rewrite]]
Finisher = Callable[[Graph, list[Node]], None]

_aten = torch.ops.aten
# What Inductor makes of an embedding's gradient, while torch has it.
MASKED_PUTS = [
    x.default for x in [getattr(_aten, "_unsafe_masked_index_put_accumulate", None)] if x
]
_PACKAGE = Path(__file__).parents[1]
_LOG = logging.getLogger("torch_tfops")
_REWRITES: list[tuple[Any, Rewrite]] = []
_FINISHERS: list[Finisher] = []
# Our convolutions leave only torch's ops, so the shape environments of their graphs are noted.
WITH_CONVOLUTIONS: weakref.WeakSet[Any] = weakref.WeakSet()
# Those of every graph that has called an op of ours, even one that is swapped for torch's.
_WITH_OUR_CALLS: weakref.WeakSet[Any] = weakref.WeakSet()


def rewrites(*ops: Any) -> Callable[[_Rewrite], _Rewrite]:
    """Offers each call of these ops to a function, in graphs that hold one of ours."""

    def register(rewrite: _Rewrite) -> _Rewrite:
        _REWRITES.extend((op, rewrite) for op in ops)
        return rewrite

    return register


def finishes(finisher: Finisher) -> Finisher:
    """Hands a function each rewritten graph, and the nodes that were added to it, in order."""
    _FINISHERS.append(finisher)
    return finisher


def is_call(node: Any, *ops: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in ops


def args_of(node: Node) -> tuple[Any, ...]:
    """The op's schema fixes their types, which torch declares as a union of every kind."""
    return node.args


def value(node: Any) -> Any:
    """A fake of what the node computes."""
    return node.meta["val"] if isinstance(node, Node) else node


def written_as(node: Node) -> str:
    """The op that Inductor decomposed into this node, by name, since torch keeps only a copy."""
    return str(node.meta.get("original_aten") or node.target)


def are_equal(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether they are for every input that the graph takes. This adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(tuple(sizes), tuple(others)))


def is_likely_larger(size: Any, other: Any) -> bool:
    """Whether it is in the call being compiled. This adds no guard, so it may only decide speed."""
    return is_known(_example(size) > _example(other))


def explains() -> bool:
    return os.environ.get("TFOPS_EXPLAIN", "0") not in ("", "0")


def _explain(node: Node, outcome: str) -> None:
    """Names the outermost and innermost lines of the user's code that made the node."""
    if not (outcome and explains()):
        return
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [":".join(x) for x in frames if not Path(x[0]).is_relative_to(_PACKAGE)]
    side = "backward" if node.meta.get("partitioner_tag") == "is_backward" else "forward"
    place = ", ".join(dict.fromkeys([side, *lines[:1], *lines[-1:]]))
    _LOG.warning("%s (%s): %s", written_as(node), place, outcome)


def _never_save_if_mask(node: Node) -> None:
    """Has backward compute a mask itself, since Inductor's CPU code stores bools very slowly."""
    from torch.utils.checkpoint import CheckpointPolicy

    mask = node.meta.get("val")
    is_mask = isinstance(mask, Tensor) and mask.is_cpu and mask.dtype == torch.bool
    if is_mask and "recompute" not in node.meta:
        node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=-1)


def _is_mask_of_relu(node: Node) -> bool:
    """Or of relu6, which is a clamp, and whose mask joins two comparisons of its input."""
    if is_call(node, _aten.bitwise_and.Tensor, _aten.bitwise_or.Tensor):
        return all(map(_is_mask_of_relu, node.all_input_nodes))
    if not is_call(node, _aten.le.Scalar, _aten.lt.Scalar, _aten.ge.Scalar, _aten.gt.Scalar):
        return False
    point = args_of(node)[0]
    is_clamped = any(is_call(user, _aten.clamp_min.default) for user in point.users)
    return is_clamped or is_call(point, _aten.relu.default)


def noticing_compilers(fake: Callable[..., Any]) -> Callable[..., Any]:
    """A compiler calls an op's fake kernel before it looks in its cache, and again as it traces."""

    def kernel(*args: Any) -> Any:
        if not getattr(args[0], "is_meta", False):  # eager meta tensors come here too
            notice_compilers()
        return fake(*args)

    return kernel


def notice_compilers() -> None:
    """Marks the graph that is being traced as one with our ops, and installs what those need."""
    if "torch._dynamo" in sys.modules:  # inside a kernel, torch 2.11 does not say that it compiles
        if _key_the_cache() and rules_key() not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += rules_key()
        _save_old_inputs()
        if (shape_env := _current_shape_env()) is not None:
            _WITH_OUR_CALLS.add(shape_env)
        if "torch._inductor.compile_fx" in sys.modules:
            _add_pass()


def notice_convolution(shape_env: Any) -> None:
    WITH_CONVOLUTIONS.add(shape_env)
    notice_compilers()
    _add_pass()


def _current_shape_env() -> Any:
    fake_mode = getattr(lazy.TracingContext.try_get(), "fake_mode", None)
    return None if fake_mode is None else fake_mode.shape_env


def _holds_our_ops(graph: Graph, prefix: str = "tfops.") -> bool:
    if _current_shape_env() in WITH_CONVOLUTIONS:
        return True
    return any(str(node.target).startswith(prefix) for node in graph.nodes)


def _has_called_us(graph: Graph) -> bool:
    """Also true of a graph that holds only our loop, or ops of ours that became torch's."""
    return _current_shape_env() in _WITH_OUR_CALLS or _holds_our_ops(graph, "tfops")


@patches.wraps("cache key")
def _key_the_cache(describe: Any, details: Any, root: Any, *args: Any, **kwargs: Any) -> None:
    """The keys of AOTAutograd and Inductor, which share this class, name our ops but no rules.

    Torch's own hook, `cache_key_tag`, changes the key of every graph, so it is only the fallback.
    """
    describe(details, root, *args, **kwargs)
    graphs = [x.graph for x in root.modules() if isinstance(x, GraphModule)] if root else []
    if any(map(_has_called_us, graphs)):
        details.torch_tfops = rules_key()


def rules_key() -> str:
    return f" torch_tfops {sys.modules['torch_tfops'].__version__} {digest_of_rules()}"


@functools.cache
def digest_of_rules() -> str:
    """For a checkout, whose version does not change with each edit."""
    files = sorted(_PACKAGE.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@patches.wraps("changed inputs")
def _save_old_inputs(split: Any, joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Every partitioner, under any backend, ends in `split`."""
    forward, backward = split(joint, *args, **kwargs)
    if _has_called_us(joint.graph):
        changed_inputs.save_copies(forward, kwargs["num_fwd_outputs"])
    return forward, backward


@patches.extends("fusions")
def _add_pass(passes: list[Any]) -> list[Any]:
    """Torch's own hook, `joint_custom_post_pass`, holds one pass, which belongs to the user."""
    passes.append(SimpleNamespace(apply=_rewrite))
    return passes


def _rewrite(graph: Graph) -> int:
    return apply(graph, _REWRITES)


def apply(graph: Graph, rules: Rules, asked: bool = False) -> int:
    """Unless it has `asked`, a graph without our ops is left alone. Returns how much changed."""
    if _has_called_us(graph):
        changed_inputs.prepare(graph, why_unsafe=_save_old_inputs())
    if not (asked or _holds_our_ops(graph)):
        return 0
    count, old = 0, set(graph.nodes)
    for op, rewrite in rules:
        nodes = graph.find_nodes(op="call_function", target=op)
        if replaced := sum(_replace(node, rewrite(node)) for node in nodes):
            graph.eliminate_dead_code()
            count += replaced
    for finish in _FINISHERS if count else ():
        finish(graph, [node for node in graph.nodes if node not in old])
    for node in graph.nodes if count or not asked else ():
        if node not in old or _is_mask_of_relu(node):
            _never_save_if_mask(node)
    return count


def _replace(node: Node, replacement: Replacement | str | None) -> bool:
    if not isinstance(replacement, Replacement):
        _explain(node, f"left to Inductor, since {replacement}" if replacement else "")
        return False
    function, args, summary, unsaved = replacement
    # With the graph's symbols at hand, the tracer can compute any size that `function` closes over.
    inputs = node.graph.find_nodes(op="placeholder")
    symbols = [x for x in inputs if isinstance(x.meta.get("val"), torch.SymInt)]
    operands = list(dict.fromkeys(x for x in pytree.tree_leaves(args) if isinstance(x, Node)))
    if any(changed_inputs.is_changed_input(x) for x in operands if x not in unsaved):
        return _replace(node, "backward would need a copy of an input that the graph changes")

    def traced(*values: Any) -> Any:
        given = dict(zip(operands, values, strict=False))
        return function(*map_arg(tuple(args), given.__getitem__))

    with lazy.V.fake_mode:
        if not _is_alike(traced(*map(value, operands)), value(node)):
            return _replace(node, "its result has other strides than ours")
    _explain(node, summary)
    match = lazy.CallFunctionVarArgs(node.target).match(node)
    match.replace_by_example(traced, operands + symbols)
    return True


def _is_alike(new: Any, old: Any) -> bool:
    """Later nodes, and the caller, were promised these strides."""
    if not isinstance(old, Tensor):
        return all(map(_is_alike, new, old))
    strides = zip(old.shape, map(_example, new.stride()), map(_example, old.stride()), strict=True)
    return all(are_equal([size], [1]) or are_equal([a], [b]) for size, a, b in strides)


def _example(size: Any) -> Any:
    """Its value in the call being compiled, since one stride can be written in many ways."""
    return size.node.hint if isinstance(size, torch.SymInt) and size.node.has_hint() else size

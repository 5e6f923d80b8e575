"""Nested loop state, by TensorFlow's rules: a list matches a tuple, and dicts match by key.

Unlike in a pytree, a TensorArray is one leaf and None is no leaf.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torch_tfops._core.arguments import as_size, as_tensor
from torch_tfops._torch.tracing import pytree, traced_whole_or_not_at_all
from torch_tfops.loops._compiler.rebinding import as_base, kind_of
from torch_tfops.tensor_array import TensorArray
from torch_tfops.tensor_array._internal import make_array

Leaf = Tensor | TensorArray
State = list[Leaf]

_LEAF_TYPES = (Tensor, TensorArray)
_NUMBERS = (bool, int, float, complex)


def leaves(nest: Any) -> list[Any]:
    children = _children(nest)
    return [nest] if children is None else [leaf for child in children for leaf in leaves(child)]


def is_leaf(nest: Any) -> bool:
    return _children(nest) is None


def rebuild(template: Any, new_leaves: Sequence[Any]) -> Any:
    if isinstance(template, _LEAF_TYPES):
        return new_leaves[0]
    return _rebuild(template, iter(new_leaves))


def is_like(template: Any, nest: Any) -> bool:
    return _match(template, nest, [])


def match(op: str, what: str, template: Any, nest: Any) -> list[Any]:
    """The leaves of `nest`, in the order of those of `template`."""
    found: list[Any] = []
    if not _match(template, nest, found):
        raise ValueError(
            f"{op}: {what} must have the structure {_outline(template)}, got {_outline(nest)}"
        )
    return found


def as_leaves(op: str, name: str, values: list[Any], beside: Sequence[Any] = ()) -> list[Leaf]:
    """Makes tensors of numbers and NumPy arrays, on the device of the first tensor here."""
    devices = [value.device for value in (*values, *beside) if isinstance(value, Tensor)]
    device = devices[0] if devices else None
    return [_as_leaf(op, name, value, device) for value in values]


def tensors(op: str, name: str, values: list[Any]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise TypeError(f"{op}: {name} must hold only tensors, got a TensorArray")
    return values


def next_state(op: str, what: str, template: Any, old: list[Leaf], result: Any) -> list[Leaf]:
    """The leaves of a step's `result`. A number takes the dtype of the value that it follows."""
    if isinstance(template, Tensor) and isinstance(result, Tensor):
        return [result]
    new = match(op, what, template, result)
    for position, (before, after) in enumerate(zip(old, new, strict=True)):
        if isinstance(before, TensorArray) != isinstance(after, TensorArray):
            raise TypeError(
                f"{op}: leaf {position} of {what} must be a {type(before).__name__}, "
                f"got {type(after).__name__}"
            )
        if not isinstance(after, _LEAF_TYPES):
            new[position] = number_like(op, what, after, before)
    return new


def number_like(op: str, name: str, value: Any, like: Any) -> Leaf:
    """A tensor beside `like`. A Python number of the same kind takes its dtype too."""
    leaf = _as_leaf(op, name, value, like.device)
    if isinstance(value, _NUMBERS) and kind_of(leaf.dtype) == kind_of(like.dtype):
        return torch.full((), value, dtype=like.dtype, device=like.device)
    return leaf


def check_options(op: str, parallel_iterations: Any, **functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{op}: {name} must be callable, got {type(function).__name__}")
    if as_size(op, "parallel_iterations", parallel_iterations) < 1:
        raise ValueError(f"{op}: parallel_iterations must be positive, got {parallel_iterations}")


@traced_whole_or_not_at_all
def run_loop(run: Callable[[], Any], back_prop: bool) -> Any:
    if back_prop:
        result = run()
    else:
        with torch.no_grad():
            result = run()
        # Forward derivatives pass through no_grad, and so does a value that no step replaced.
        result = rebuild(result, [_detached(leaf) for leaf in leaves(result)])
    for leaf in leaves(result):
        if isinstance(leaf, TensorArray):  # which the caller may rightly ignore
            leaf._mark_used()
        else:
            as_base(leaf)
    return result


def _detached(leaf: Leaf) -> Leaf:
    if isinstance(leaf, Tensor):
        return leaf.detach()
    return make_array(leaf._spec, leaf._open("back_prop=False").detached())


def _as_leaf(op: str, name: str, value: Any, device: torch.device | None) -> Leaf:
    if isinstance(value, _LEAF_TYPES):
        return value
    if isinstance(value, (*_NUMBERS, torch.SymInt)):
        return torch.full((), cast(Any, value), device=device)
    return as_tensor(op, name, value, device)


def _children(node: Any) -> Sequence[Any] | None:
    if isinstance(node, _LEAF_TYPES):
        return None
    if node is None:
        return ()
    if isinstance(node, (tuple, list)):
        return node
    if isinstance(node, dict):
        return list(node.values())
    rule = pytree.SUPPORTED_NODES.get(type(node))
    return None if rule is None else rule.flatten_fn(node)[0]


def _rebuild(template: Any, new_leaves: Iterator[Any]) -> Any:
    children = _children(template)
    if children is None:
        return next(new_leaves)
    if template is None:
        return None
    rebuilt = [_rebuild(child, new_leaves) for child in children]
    kind = type(template)
    if kind in (tuple, list):
        return kind(rebuilt)
    if (rule := pytree.SUPPORTED_NODES.get(kind)) is not None:
        return rule.unflatten_fn(rebuilt, rule.flatten_fn(template)[1])
    if isinstance(template, dict):
        return kind(zip(template, rebuilt, strict=True))
    return kind(*rebuilt) if hasattr(template, "_fields") else tuple(rebuilt)


def _match(template: Any, nest: Any, found: list[Any]) -> bool:
    wanted, given = _children(template), _children(nest)
    if wanted is None or given is None:
        found.append(nest)
        return wanted is None and given is None
    if isinstance(template, dict):
        if not isinstance(nest, dict) or set(template) != set(nest):
            return False
        given = [nest[key] for key in template]
    elif not isinstance(
        nest, (tuple, list) if isinstance(template, (tuple, list)) else type(template)
    ):
        return False
    return len(wanted) == len(given) and all(
        _match(one, other, found) for one, other in zip(wanted, given, strict=True)
    )


def _outline(nest: Any) -> str:
    children = _children(nest)
    if nest is None or children is None:
        return "None" if nest is None else "*"
    parts = [_outline(child) for child in children]
    if isinstance(nest, dict):
        return "{" + ", ".join(f"{k!r}: {part}" for k, part in zip(nest, parts, strict=True)) + "}"
    return f"{'' if type(nest) in (tuple, list) else type(nest).__name__}({', '.join(parts)})"

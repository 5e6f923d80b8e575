"""Hands a primitive's arguments to its rules by the names in its schema.

A *group* is a NamedTuple whose fields are arguments, or further groups. It lets a rule take many
arguments that belong together as one. A field that the schema lacks is None.
"""

import collections
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any


class _Everything:
    def __getattr__(self, name: str) -> bool:
        return True


NEEDS_ALL: Any = _Everything()  # the `needs` for a rule that calls another's `vjp`


def leaves(name: str, kind: Any) -> list[str]:
    """The names in a group, or else `name` itself."""
    if not hasattr(kind, "_fields"):
        return [name]
    return [leaf for field in kind.__annotations__.items() for leaf in leaves(*field)]


def group_properties(fields: Mapping[str, Any], names: Sequence[str]) -> dict[str, property]:
    """For each group in `fields`, a property that builds it from an object's other attributes."""

    def reader(name: str, kind: Any) -> Callable[[Any], Any]:
        if not hasattr(kind, "_fields"):
            return operator.attrgetter(name) if name in names else lambda _: None
        parts = [reader(*field) for field in kind.__annotations__.items()]
        return lambda source: kind(*[part(source) for part in parts])

    return {x: property(reader(x, kind)) for x, kind in fields.items() if hasattr(kind, "_fields")}


def arguments_type(names: Sequence[str], groups: dict[str, property]) -> Any:
    return type("Arguments", (collections.namedtuple("Arguments", names),), groups)


def bind(rule: Callable[..., Any], arguments: Any, skipped: int = 0) -> Callable[..., Any]:
    """`rule` as a function of all the arguments, which follow `skipped` others.

    Its positional parameters take the first arguments, and its keyword-only ones take theirs by
    name. It does not get the rest. It is an error to take one argument under the name of another.
    """
    spec = inspect.getfullargspec(rule)
    positional, fields = spec.args[inspect.ismethod(rule) :], arguments._fields
    for place, name in enumerate(positional[skipped:]):
        if name in fields and fields.index(name) != place:
            raise TypeError(f"{rule} takes {name} at the wrong position; the schema has {fields}")
    for name in spec.kwonlyargs:
        if not hasattr(arguments, name) and name not in (spec.kwonlydefaults or ()):
            raise TypeError(f"{rule} asks for {name}, but the schema has {fields}")
    names = [name for name in spec.kwonlyargs if hasattr(arguments, name)]
    count = None if spec.varargs else len(positional)
    if not names and (count is None or count >= skipped + len(fields)):
        return rule

    def call(*args: Any) -> Any:
        named = arguments._make(args[skipped:])
        return rule(*args[:count], **{name: getattr(named, name) for name in names})

    return call

"""Primitives that differ from another only by taking a grouping, which spares them a sort."""

from collections.abc import Collection
from typing import Any, ClassVar

from torch_tfops._core.primitive import Primitive


def with_grouping(schema: str, name: str, prefix: str = "") -> str:
    """`schema` under another name, with `order` and `ends` as two more arguments."""
    arguments, results = schema.partition("(")[2].split(") -> ")
    return f"{name}({arguments}, Tensor? {prefix}order, Tensor? {prefix}ends) -> {results}"


class Hinted(Primitive, is_base=True):
    """Put this before `plain` among the bases. These rules drop the last two arguments."""

    plain: ClassVar[Any]

    @classmethod
    def fake(cls, *args: Any) -> Any:
        return cls.plain.fake(*args[:-2])

    @classmethod
    def portable(cls, *args: Any) -> Any:
        return (cls.plain.portable if cls.has_native_kernels else cls.plain.op)(*args[:-2])

    @classmethod
    def lower(cls, *args: Any) -> Any:
        return cls.plain.lower(*args[:-2])

    @classmethod
    def unused(cls, *args: Any) -> Collection[str]:
        return cls.plain.unused(*args[:-2])

    @classmethod
    def vmap(cls, info: Any, in_dims: Any, *args: Any) -> Any:
        return cls.plain.vmap(info, in_dims[:-2], *args[:-2])

    @classmethod
    def sharding(cls, *args: Any) -> Any:
        return cls.plain.sharding(*args[:-2])

    @classmethod
    def combine(cls, shards: Any, *args: Any) -> Any:
        return cls.plain.combine(shards, *args[:-2])

"""Seeded cases that use every op of the table. Each is a function and its inputs."""

from tests.helpers.convert.cases import (  # noqa: F401
    arithmetic,
    images,
    networks,
    sequences,
    shapes,
    sparse,
    superseded,
)
from tests.helpers.convert.cases.tools import CASES

__all__ = ["CASES"]

"""Seeded cases that use every op of the table. Each is a function and its inputs."""

from convert_cases import arithmetic, images, networks, sequences, shapes, sparse, superseded  # noqa: F401
from convert_cases.tools import CASES

__all__ = ["CASES"]

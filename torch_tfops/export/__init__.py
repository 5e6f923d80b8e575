"""Turns an exported program into one that runs without this package."""

from torch_tfops.export._checks import checked, is_dynamic
from torch_tfops.export._lower import lower

__all__ = ["checked", "is_dynamic", "lower"]

"""Resizing, patches and other ops on images, whose obvious torch spellings give other numbers."""

from torch_tfops.image._functions import (
    depth_to_space,
    extract_patches,
    local_response_normalization,
    space_to_depth,
)
from torch_tfops.image._resize import ResizeMethod, resize

__all__ = [
    "ResizeMethod",
    "depth_to_space",
    "extract_patches",
    "local_response_normalization",
    "resize",
    "space_to_depth",
]

"""An array's options, and what it has learnt about its elements from the values written."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tfops._core.arguments import as_size
from torch_tfops._torch.tracing import holds

# None stands for an extent that is not known.
Shape = tuple[Any, ...]


class Spec(NamedTuple):
    dtype: torch.dtype
    device: torch.device | None
    shape: Shape | None
    dynamic_size: bool
    clear_after_read: bool
    infer_shape: bool
    accumulate: bool = False

    @property
    def has_full_shape(self) -> bool:
        return self.shape is not None and all(extent is not None for extent in self.shape)

    def changed(self, **fields: Any) -> "Spec":
        """As `_replace`, whose result torch 2.11 cannot return from a compiled function."""
        values: list[Any] = [fields.get(name, self[i]) for i, name in enumerate(Spec._fields)]
        return Spec(*values)

    def describes(self, value: Tensor) -> bool:
        """A quick test for the usual write, which `admit` would accept and learn nothing from."""
        return (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device)

    def admit(self, op: str, value: Tensor, shape: Sequence[Any]) -> "Spec":
        """Checks that `value` may supply elements of `shape`, and returns what is then known."""
        if value.dtype != self.dtype:
            raise ValueError(f"{op}: value must have dtype {self.dtype}, got {value.dtype}")
        if self.device is not None and value.device != self.device:
            raise ValueError(
                f"{op}: value must be on {self.device}, got {value.device}. "
                "To keep the elements there, pass it to TensorArray as device."
            )
        if self.shape is not None and not is_compatible(self.shape, shape):
            raise ValueError(
                f"{op}: elements must have shape {list(self.shape)}, got {list(shape)}. To let "
                "shapes differ, pass infer_shape=False, and None for that part of element_shape."
            )
        known = tuple(shape) if self.infer_shape else self.shape
        return self.changed(device=value.device, shape=known)


def is_compatible(known: Sequence[Any], shape: Sequence[Any]) -> bool:
    return len(known) == len(shape) and all(
        wanted is None or found is None or holds(wanted == found)
        for wanted, found in zip(known, shape, strict=True)
    )


def as_shape(element_shape: Any) -> Shape | None:
    if element_shape is None:
        return None
    if isinstance(element_shape, (int, str)) or not hasattr(element_shape, "__len__"):
        raise TypeError(f"TensorArray: element_shape must be a sequence, got {element_shape!r}")
    shape = [
        None if extent is None else as_size("TensorArray", "element_shape", extent)
        for extent in element_shape
    ]
    if not all(extent is None or holds(extent >= -1) for extent in shape):
        raise ValueError(f"TensorArray: element_shape must not be negative, got {shape}")
    return tuple(extent if extent is not None and holds(extent >= 0) else None for extent in shape)


def unknown_shape(op: str, what: str) -> ValueError:
    return ValueError(f"{op}: the shape of {what} is not known. Pass element_shape to TensorArray.")

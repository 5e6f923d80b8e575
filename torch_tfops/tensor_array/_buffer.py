"""Elements kept in one tensor, as a traced graph needs them. A write copies all of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch.tracing import holds, is_compiling, is_static, larger, values_of
from torch_tfops.tensor_array import _ops
from torch_tfops.tensor_array._primitives import out_of_range
from torch_tfops.tensor_array._spec import Spec, is_compatible


class Buffer:
    """The arguments of the functional ops. Methods return a new buffer.

    `size` is None unless the array can grow, and `lengths` unless elements may differ in their
    rows. A buffer `is_carried` inside a compiled loop, where its tensors must keep their shapes.
    """

    def __init__(
        self,
        values: Tensor,
        size: Tensor | None = None,
        lengths: Tensor | None = None,
        is_carried: bool = False,
    ) -> None:
        self.values, self.size, self.lengths, self.is_carried = values, size, lengths, is_carried

    @staticmethod
    def zeros(spec: Spec, size: int, shape: Sequence[int]) -> "Buffer":
        values = _ops.create(size, shape, spec.dtype, spec.device)
        return Buffer(values, _ops.size(values).long() if spec.dynamic_size else None)

    def count(self, spec: Spec) -> Tensor:
        return _ops.size(self.values, self.size)

    def describe_size(self) -> str:
        known = None if self.size is None else values_of(self.size)
        if known is not None and not known[1]:
            return str(known[0][0])
        return f"{'' if self.size is None else 'up to '}{self.values.shape[0]}"

    def has_known_layout(self) -> bool:
        """Whether Python can tell the size and the lengths, as it must to take elements apart."""
        if is_compiling():
            return False
        found = [values_of(tensor) for tensor in (self.size, self.lengths) if tensor is not None]
        return all(known is not None and not known[1] for known in found)

    def with_room(self, extra: int) -> "Buffer":
        capacity = self.values.shape[0] + extra
        lengths = None if self.lengths is None else _ops.pad(self.lengths, 0, capacity)
        # This changes no size, but shows its bound to `loops/_compiler/growth.py`.
        size = None if self.size is None else self.size.clamp_max(self.values.shape[0])
        return Buffer(_ops.pad(self.values, 0, capacity), size, lengths)

    def detached(self) -> "Buffer":
        return self._with_values(self.values.detach())

    def gradient(self) -> "Buffer":
        if self.size is None:
            return Buffer(_ops.grad(self.values), None, self.lengths)
        lengths = None if self.lengths is None else _ops.stack(self.lengths, self.size)
        return Buffer(_ops.grad(_ops.stack(self.values, self.size)), None, lengths)

    def read(self, op: str, spec: Spec, index: int | Tensor) -> Tensor:
        return _ops.read(self.values, self._as_tensor(op, index), self.size, self.lengths)

    def gather(self, op: str, spec: Spec, indices: list[int] | Tensor) -> Tensor:
        return _ops.gather(self.values, self._as_tensor(op, indices), self.size, self.lengths)

    def stack(self, op: str, spec: Spec) -> Tensor:
        return _ops.stack(self.values, self.size, self.lengths)

    def concat(self, op: str, spec: Spec) -> Tensor:
        return _ops.concat(self.values, self.size, self.lengths)[0]

    def write(self, op: str, spec: Spec, index: int | Tensor, value: Tensor) -> "Buffer":
        return self._put(op, spec, _ops.write, self._as_tensor(op, index), value, None)

    def scatter(self, op: str, spec: Spec, indices: list[int] | Tensor, value: Tensor) -> "Buffer":
        return self._put(op, spec, _ops.scatter, self._as_tensor(op, indices), value, None)

    def unstack(self, op: str, spec: Spec, value: Tensor, lengths: Tensor | None) -> "Buffer":
        """Writes the rows of `value`, which are padded if they have `lengths`."""
        if spec.dynamic_size and not self.is_carried:
            return Buffer(_ops.stack(value), _ops.size(value).long(), lengths)
        if self.size is None and self._takes_as_is(spec, value.shape[1:], lengths):
            return self._with_values(_ops.unstack(self.values, value, False, spec.accumulate))
        start = self
        if self.size is not None:
            start = Buffer(_ops.grad(self.values), self.size * 0, self.lengths, True)
        indices = torch.arange(value.shape[0], device=value.device)
        return start._put(op, spec, _ops.scatter, indices, value, lengths)

    def _put(
        self, op: str, spec: Spec, put: Any, indices: Tensor, value: Tensor, rows: Tensor | None
    ) -> "Buffer":
        values, size, lengths = self.values, self.size, self.lengths
        grow = size is not None and not self.is_carried
        if size is not None:
            if self.is_carried:
                indices = _ops.check_room(indices, values.shape[0], op)
            size = torch.cat([size.unsqueeze(0), indices.flatten() + 1]).max()
        dim = indices.ndim
        if not self._takes_as_is(spec, value.shape[dim:], rows):
            if lengths is None:
                lengths = indices.new_full(values.shape[:1], values.shape[1], dtype=torch.int64)
            if rows is None:
                rows = lengths.new_full(indices.shape, value.shape[dim])
            width = larger(values.shape[1], value.shape[dim])
            values, value = _ops.pad(values, 1, width), _ops.pad(value, dim, width)
            lengths = put(lengths, indices, rows, grow)
        values = put(values, indices, value, grow, spec.accumulate)
        return Buffer(values, size, lengths, self.is_carried)

    def _takes_as_is(self, spec: Spec, shape: Sequence[int], lengths: Tensor | None) -> bool:
        """False if elements of `shape` need padding. The ops refuse any other difference."""
        if self.lengths is not None or lengths is not None:
            return False
        if spec.has_full_shape or len(shape) == 0 or self.values.ndim == 1:
            return True
        rows, width = shape[0], self.values.shape[1]
        # A loop cannot start to pad, and export gives its body other symbols for the same sizes.
        return (self.is_carried or is_static(rows - width)) and is_compatible((rows,), (width,))

    def _with_values(self, values: Tensor) -> "Buffer":
        return Buffer(values, self.size, self.lengths, self.is_carried)

    def _as_tensor(self, op: str, indices: int | list[int] | Tensor) -> Tensor:
        device, capacity = self.values.device, self.values.shape[0]
        if isinstance(indices, Tensor):
            return indices.to(device)
        if isinstance(indices, list):
            return torch.tensor(indices, dtype=torch.int64, device=device)
        # Checked here too, since a graph drops a read that nothing uses, and its check with it.
        if self.size is None and not (holds(indices >= 0) and holds(indices < capacity)):
            raise out_of_range(op, indices, capacity)
        return torch.full((), indices, dtype=torch.int64, device=device)

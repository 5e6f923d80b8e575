"""Elements kept as separate tensors, so that a write or read costs the same at any size.

Every tensor is copied on its way in and out, so nothing outside can change one in place.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_tfops._core.dtypes import join
from torch_tfops._torch.autograd import copy_of
from torch_tfops._torch.tracing import holds, is_compiling, is_static, larger, values_of
from torch_tfops.tensor_array import _ops, _trie
from torch_tfops.tensor_array._buffer import Buffer
from torch_tfops.tensor_array._primitives import CheckedIndices, different_sizes, out_of_range
from torch_tfops.tensor_array._spec import Shape, Spec, is_compatible, unknown_shape
from torch_tfops.tensor_array._tally import Tally, common_shapes, tally

CLEARED = "cleared"


class Slots:
    """Methods return new slots. A slot holds a tensor, `CLEARED`, or None if it is unwritten.

    Indices are ints, or tensors that vmap has batched. When vmap members have grown to different
    sizes, `sizes` has them, and `size` is at least the largest.
    """

    # Once something has asked for the elements' shapes, writes keep this up to date.
    _tally: Tally | None = None

    def __init__(self, trie: _trie.Trie, size: int, sizes: Tensor | None = None) -> None:
        self.trie, self.size, self.sizes = trie, size, sizes

    @staticmethod
    def from_buffer(buffer: Buffer) -> "Slots":
        elements = _ops.stack(buffer.values, buffer.size).unbind()
        if buffer.lengths is not None:
            pairs = zip(elements, buffer.lengths.tolist(), strict=False)
            elements = tuple(element[:length] for element, length in pairs)
        return Slots(_trie.from_list(elements), len(elements))

    def to_buffer(self, op: str, spec: Spec, new_shape: Shape | None = None) -> Buffer:
        """`new_shape` is that of an element about to be written, for an array that has none."""
        written = [(index, self._element(op, spec, index)) for index, _ in _trie.items(self.trie)]
        if not written and not spec.has_full_shape and new_shape is not None:
            return Buffer.zeros(spec, self.size, new_shape)
        buffer = Buffer.zeros(spec, self.size, self._blank_shape(op, spec, "its elements"))
        if written and spec.has_full_shape:
            values = join(torch.stack, [element for _, element in written])
            indices = torch.tensor([index for index, _ in written], device=values.device)
            return Buffer(_ops.scatter(buffer.values, indices, values), buffer.size)
        for index, element in written:
            buffer = buffer.write(op, spec, index, element)
        return buffer

    def count(self, spec: Spec) -> Tensor:
        if self.sizes is not None:
            if self.size >= 2**31:
                raise ValueError(f"TensorArray.size: a size of {self.size} does not fit in int32")
            return self.sizes.to(torch.int32, copy=True)
        return torch.full((), self.size, dtype=torch.int32, device=spec.device)

    def describe_size(self) -> str:
        return f"{'' if self.sizes is None else 'up to '}{self.size}"

    def written(self) -> list[tuple[int, Tensor]]:
        return [(index, item) for index, item in _trie.items(self.trie) if isinstance(item, Tensor)]

    def is_full(self) -> bool:
        return is_static(self.size) and len(self.written()) == self.size

    def detached(self) -> "Slots":
        trie = self.trie
        for index, element in self.written():
            trie = _trie.put(trie, index, element.detach())
        return Slots(trie, self.size, self.sizes)

    def gradient(self) -> "Slots":
        trie = _trie.EMPTY
        for index, element in self.written():  # each keeps its own shape
            trie = _trie.put(trie, index, element.new_zeros(()).expand(element.shape))
        return Slots(trie, self.size, self.sizes)

    def cleared(self, index: int) -> "Slots":
        return self._with([(index, CLEARED)], self.size, self.sizes)

    def filled(self, start: int, element: Tensor) -> "Slots":
        """With `element` in each unwritten slot from `start` on."""
        unwritten = [i for i in range(start, self.size) if _trie.get(self.trie, i) is None]
        return self._with([(index, element) for index in unwritten], self.size, self.sizes)

    def read(self, op: str, spec: Spec, index: int | Tensor) -> Tensor:
        if isinstance(index, Tensor):
            return self.gather(op, spec, index.unsqueeze(0)).squeeze(0)
        self._check(op, index)
        return copy_of(self._element(op, spec, index))

    def gather(self, op: str, spec: Spec, indices: list[int] | Tensor) -> Tensor:
        if isinstance(indices, list) and len(set(indices)) == len(indices):
            for index in indices:
                self._check(op, index)
            return self._stack(op, spec, indices)
        used, places = self._compact(op, indices, False)
        return _ops.gather(self._stack(op, spec, used), places)

    def stack(self, op: str, spec: Spec) -> Tensor:
        return self._stack(op, spec, list(range(self._common_size(op))))

    def concat(self, op: str, spec: Spec) -> Tensor:
        elements = self._elements(op, spec, list(range(self._common_size(op))))
        if not elements:
            return self._zeros(spec, (0, *self._blank_shape(op, spec, "an empty result")[1:]))
        first = elements[0].shape
        for index, element in enumerate(elements):
            if element.ndim == 0:
                raise ValueError(f"{op}: element {index} is a scalar; use stack")
            if not spec.has_full_shape and not is_compatible(first[1:], element.shape[1:]):
                raise _mismatch(op, 0, elements[0], index, element)
        return join(torch.cat, elements)

    def write(self, op: str, spec: Spec, index: int | Tensor, value: Tensor) -> "Slots":
        is_usual = self.sizes is None and self._tally is None and not spec.accumulate
        if is_usual and type(index) is int and not is_compiling() and 0 <= index < self.size:
            return Slots(_trie.put(self.trie, index, copy_of(value)), self.size)
        if isinstance(index, Tensor):
            return self.scatter(op, spec, index.unsqueeze(0), value.unsqueeze(0))
        return self._keep(op, spec, index, copy_of(value))

    def scatter(self, op: str, spec: Spec, indices: list[int] | Tensor, value: Tensor) -> "Slots":
        slots = self
        if isinstance(indices, list):
            for index, element in zip(indices, value.clone().unbind(), strict=True):
                slots = slots._keep(op, spec, index, element)
            return slots
        used, places = self._compact(op, indices, spec.dynamic_size)
        if not used:
            return self
        zeros = value.new_zeros(value.shape[1:])
        found = [_trie.get(self.trie, index) for index in used]
        for index, item in zip(used, found, strict=True):
            if isinstance(item, Tensor) and item.shape != zeros.shape:
                raise _mismatch(op, index, item, index, zeros)
        old = join(torch.stack, [t if isinstance(t, Tensor) else zeros for t in found])
        sizes = self.sizes
        new = _ops.scatter(old, places, value, False, spec.accumulate)
        elements = [element.clone() for element in new.unbind()]  # a view would keep `new` alive
        if spec.dynamic_size:
            sizes = torch.maximum(self.count(spec), indices.max() + 1)
        items = list(zip(used, elements, strict=True))
        return self._with(items, max(self.size, used[-1] + 1), sizes)

    def assign(self, op: str, spec: Spec, elements: tuple[Tensor, ...]) -> "Slots":
        """Keeps `elements` from index 0 on. An array that can grow takes their number as size."""
        count = len(elements)
        if spec.dynamic_size:
            return Slots(_trie.from_list(elements), count)
        if not holds(count <= self.size):
            raise IndexError(f"{op}: {count} elements do not fit in an array of size {self.size}")
        if self.trie[0] is None:
            return Slots(_trie.from_list(elements), self.size, self.sizes)
        slots = self
        for index, element in enumerate(elements):
            slots = slots._keep(op, spec, index, element)
        return slots

    def where(self, op: str, spec: Spec, mask: Tensor, other: "Slots") -> "Slots":
        """These slots for the vmap members in `mask`, and `other` for the rest."""
        items = []
        for index, ours, theirs in _trie.differences(self.trie, other.trie):
            ours = torch.zeros_like(theirs) if ours is None else ours
            theirs = torch.zeros_like(ours) if theirs is None else theirs
            if ours.shape != theirs.shape:
                raise _mismatch(op, index, ours, index, theirs)
            items.append((index, torch.where(mask, ours, theirs)))
        if self.size == other.size and self.sizes is other.sizes:
            return self._with(items, self.size, self.sizes)
        sizes = torch.where(mask, self.count(spec), other.count(spec))
        return self._with(items, max(self.size, other.size), sizes)

    def _keep(self, op: str, spec: Spec, index: int, element: Tensor) -> "Slots":
        size, sizes = self.size, self.sizes
        if spec.dynamic_size and index >= 0:
            size = larger(size, index + 1)
            sizes = None if sizes is None else sizes.clamp(min=index + 1)
        else:
            self._check(op, index)
        if spec.accumulate and isinstance(old := _trie.get(self.trie, index), Tensor):
            if not is_compatible(old.shape, element.shape):
                raise ValueError(
                    f"{op}: cannot add shape {list(element.shape)} to element {index}, "
                    f"of shape {list(old.shape)}"
                )
            element = old + element
        return self._with([(index, element)], size, sizes)

    def _with(self, items: Sequence[tuple[int, Any]], size: int, sizes: Tensor | None) -> "Slots":
        """With each item at its index. No index may repeat."""
        slots = Slots(self.trie, size, sizes)
        for index, item in items:
            slots.trie = _trie.put(slots.trie, index, item)
        if not is_dynamo_compiling() and self._tally is not None:
            gone = _shapes_of([_trie.get(self.trie, index) for index, _ in items])
            if _are_static(new := _shapes_of([item for _, item in items])):
                slots._tally = self._tally + tally(new) - tally(gone)
        return slots

    def _shapes(self) -> Collection[Shape]:
        """Those of the elements. Listing them at every read would make a loop quadratic."""
        if is_dynamo_compiling() or self._tally is None:
            shapes = _shapes_of([element for _, element in self.written()])
            if is_dynamo_compiling() or not _are_static(shapes):
                return shapes
            self._tally = tally(shapes)
        return common_shapes(self._tally)

    def _check(self, op: str, index: int) -> None:
        size = self.size if self.sizes is None else min(self._member_sizes())
        if index < 0 or not holds(index < size):
            raise out_of_range(op, index, size)

    def _member_sizes(self) -> list[int]:
        known = None if self.sizes is None else values_of(self.sizes)
        return [self.size] if known is None else known[0] or [self.size]

    def _common_size(self, op: str) -> int:
        sizes = self._member_sizes()
        if min(sizes) != max(sizes):
            raise different_sizes(op, sizes)
        return sizes[0]

    def _compact(
        self, op: str, indices: list[int] | Tensor, may_grow: bool
    ) -> tuple[list[int], Tensor]:
        """The distinct indices that any vmap member uses, and where each index is among them."""
        if isinstance(indices, list):
            for index in indices:
                self._check(op, index)
            used = sorted(set(indices))
            place = {index: position for position, index in enumerate(used)}
            return used, torch.tensor([place[index] for index in indices], dtype=torch.int64)
        known = values_of(indices)
        assert known is not None
        used = sorted(set(known[0]))
        for index in used[:1] + used[-1:]:
            if index < 0 or not (may_grow or index < self.size):
                raise out_of_range(op, index, self.size)
        if self.sizes is not None and not may_grow:
            CheckedIndices.op(indices, self.sizes.expand(indices.shape), self.size, op, False)
        table = torch.tensor(used, dtype=torch.int64, device=indices.device)
        return used, torch.bucketize(indices.contiguous(), table)

    def _stack(self, op: str, spec: Spec, indices: list[int]) -> Tensor:
        elements = self._elements(op, spec, indices)
        if not elements:
            is_unknown = spec.shape is None and self.trie[0] is None
            shape = () if is_unknown else self._blank_shape(op, spec, "an empty result")
            return self._zeros(spec, (0, *shape))
        if not spec.has_full_shape:
            for index, element in zip(indices, elements, strict=True):
                if not is_compatible(elements[0].shape, element.shape):
                    raise _mismatch(op, indices[0], elements[0], index, element)
        return join(torch.stack, elements)

    def _elements(self, op: str, spec: Spec, indices: list[int]) -> list[Tensor]:
        elements, blank = [], None
        for index in indices:
            element = _trie.get(self.trie, index)
            if element is None:
                element = blank = self._element(op, spec, index) if blank is None else blank
            elif type(element) is str:
                self._element(op, spec, index)
            elements.append(element)
        return elements

    def _element(self, op: str, spec: Spec, index: int) -> Tensor:
        element = _trie.get(self.trie, index)
        if element is None:
            return self._zeros(spec, self._blank_shape(op, spec, f"unwritten element {index}"))
        if type(element) is str:
            raise ValueError(
                f"{op}: element {index} was cleared by an earlier read. "
                "Pass clear_after_read=False to read it again."
            )
        return element

    def _blank_shape(self, op: str, spec: Spec, what: str) -> Shape:
        """The shape that the elements share. If their rows differ, an unwritten one has none."""
        if spec.shape is not None and spec.has_full_shape:
            return spec.shape
        shapes = list(self._shapes())
        if not shapes:
            if spec.shape and all(extent is not None for extent in spec.shape[1:]):
                return (0, *spec.shape[1:])
            raise unknown_shape(op, what)
        first = tuple(shapes[0])
        if not all(len(s) == len(first) and is_compatible(first[1:], s[1:]) for s in shapes):
            raise unknown_shape(op, what)
        if not first or all(is_static(s[0] - first[0]) and s[0] == first[0] for s in shapes):
            return first
        return (0, *first[1:])

    @staticmethod
    def _zeros(spec: Spec, shape: Shape) -> Tensor:
        return torch.zeros(shape, dtype=spec.dtype, device=spec.device)


def _shapes_of(items: list[Any]) -> list[Shape]:
    return [tuple(item.shape) for item in items if isinstance(item, Tensor)]


def _are_static(shapes: list[Shape]) -> bool:
    return all(is_static(extent) for shape in shapes for extent in shape)


def _mismatch(op: str, first: int, one: Tensor, second: int, other: Tensor) -> ValueError:
    return ValueError(
        f"{op}: cannot combine element {first}, of shape {list(one.shape)}, "
        f"with element {second}, of shape {list(other.shape)}"
    )

"""The TensorArray class: options, argument checks, and the choice between two kinds of storage."""

import dis
import sys
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_tfops._core.arguments import Size, TensorLike, as_indices, as_size
from torch_tfops._torch import tracing
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.torchscript import refuse_tracing
from torch_tfops._torch.tracing import holds, is_compiling
from torch_tfops.tensor_array import _ops, _trie
from torch_tfops.tensor_array._arguments import as_index, as_integers, as_value, is_traced
from torch_tfops.tensor_array._buffer import Buffer
from torch_tfops.tensor_array._primitives import check_lengths
from torch_tfops.tensor_array._slots import Slots
from torch_tfops.tensor_array._spec import Shape, Spec, as_shape

_DROPPED = (
    "The result of a TensorArray write was never used. A write leaves the old array unchanged, "
    "so keep the new one: `array = array.write(index, value)`."
)
_PACKAGE = __name__.rpartition(".")[0]
_FLAGS = ("dynamic_size", "clear_after_read")
_POP_TOP = dis.opmap["POP_TOP"]


class TensorArray:
    """A list of tensors that passes through autograd, vmap and compiled loops.

    A write returns a new array and leaves the old one unchanged; dropping the result warns.
    Values are copied in and out. Unwritten elements read as zeros. Indices are ints or integer
    tensors, and are never negative.

    Args:
        dtype: The dtype of every element.
        size: The number of elements. It may be left out if `dynamic_size` is true.
        dynamic_size: Whether a write past the end grows the array.
        clear_after_read: Whether `read` frees its element, so that using it again raises. This is
            off by default, and has no effect under vmap or in compiled code.
        infer_shape: Whether the first write fixes the shape of all elements.
        element_shape: The shape of every element, with None or -1 for an extent that is open.
        device: Where the elements are; by default, where the first one written is.

    Example:
        >>> empty = tfops.TensorArray(torch.float32, size=3)
        >>> array = empty.write(0, torch.tensor([1.0, 2.0])).write(2, [5.0, 6.0])
        >>> array.stack()
        tensor([[1., 2.],
                [0., 0.],
                [5., 6.]])
        >>> array
        TensorArray(torch.float32, size=3, element_shape=(2,), written=2)
    """

    _spec: Spec
    _store: Slots | Buffer
    _is_closed = False
    # The array that a write made this one from, until this one is used.
    _unused_since: "weakref.ref[TensorArray] | None" = None

    def __init__(
        self,
        dtype: torch.dtype,
        size: Size | None = None,
        dynamic_size: bool | None = None,
        clear_after_read: bool | None = None,
        infer_shape: bool = True,
        element_shape: Sequence[int | None] | None = None,
        *,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not torch.compiler.is_dynamo_compiling():
            refuse_tracing("TensorArray")
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"TensorArray: dtype must be a torch.dtype, got {dtype!r}")
        if size is None and not dynamic_size:
            raise ValueError("TensorArray: pass a size, or dynamic_size=True")
        count: Any = 0 if size is None else as_size("TensorArray", "size", size)
        if not holds(count >= 0):
            raise ValueError(f"TensorArray: size must not be negative, got {count}")
        # A tensor's device has an index, which "cuda" lacks.
        place = None if device is None else torch.empty(0, device=device).device
        options = bool(dynamic_size), bool(clear_after_read), bool(infer_shape)
        self._spec = Spec(dtype, place, as_shape(element_shape), *options)
        self._store = Slots(_trie.EMPTY, count)

    @property
    def dtype(self) -> torch.dtype:
        return self._spec.dtype

    @property
    def device(self) -> torch.device | None:
        """None until it is given, or set by a write."""
        return self._spec.device

    @property
    def dynamic_size(self) -> bool:
        return self._spec.dynamic_size

    @property
    def element_shape(self) -> tuple[int | None, ...] | None:
        """As far as it is known."""
        return self._spec.shape

    def size(self) -> Tensor:
        """The number of elements, written or not, as an int32 scalar."""
        self._mark_used()
        return self._store.count(self._spec)

    def read(self, index: Size) -> Tensor:
        """A copy of one element. The gradients of repeated reads add."""
        op = "TensorArray.read"
        store = self._open(op)
        position = as_index(op, index)
        if isinstance(position, Tensor):
            store = self._storage_for(op, self._spec, is_traced(position))
        value = store.read(op, self._spec, position)
        clears = self._spec.clear_after_read and not (is_compiling() or tracing.is_inside_vmap())
        if clears and isinstance(position, int):
            self._store = as_slots(store).cleared(position)
        return value

    def gather(self, indices: TensorLike) -> Tensor:
        """Stacks the elements at `indices`. The gradients of a repeated index add."""
        op = "TensorArray.gather"
        self._open(op)
        positions = as_integers(op, "indices", indices)
        store = self._storage_for(op, self._spec, is_traced(positions))
        return store.gather(op, self._spec, positions)

    def stack(self) -> Tensor:
        """Joins the elements, which must have one shape, along a new first dimension."""
        op = "TensorArray.stack"
        return self._whole(op).stack(op, self._spec)

    def concat(self) -> Tensor:
        """Joins the elements along their first dimension, in which they may differ."""
        op = "TensorArray.concat"
        return self._whole(op).concat(op, self._spec)

    def write(self, index: Size, value: TensorLike) -> "TensorArray":
        """Returns an array that has `value` at `index`."""
        op = "TensorArray.write"
        store, spec = self._open(op), self._spec
        position = as_index(op, index)
        if not (isinstance(value, Tensor) and is_ordinary(value) and spec.describes(value)):
            value = as_value(op, spec, value)
            spec = spec.admit(op, value, value.shape)
        if type(position) is not int or type(store) is not Slots:
            store = self._storage_to_write(op, spec, is_traced(position), value.shape)
        return self._written(spec, store.write(op, spec, position, value))

    def scatter(self, indices: TensorLike, value: TensorLike) -> "TensorArray":
        """Returns an array that has `value[k]` at `indices[k]`. The last of equal indices wins."""
        op = "TensorArray.scatter"
        value = self._rows(op, value)
        positions = as_integers(op, "indices", indices)
        count = positions.shape[0] if isinstance(positions, Tensor) else len(positions)
        if not holds(count == value.shape[0]):
            raise ValueError(f"{op}: got {count} indices for value of shape {list(value.shape)}")
        spec = self._spec.admit(op, value, value.shape[1:])
        store = self._storage_to_write(op, spec, is_traced(positions), value.shape[1:])
        return self._written(spec, store.scatter(op, spec, positions, value))

    def unstack(self, value: TensorLike) -> "TensorArray":
        """Returns an array that has `value[k]` at `k`. With `dynamic_size`, it has no more."""
        op = "TensorArray.unstack"
        value = self._rows(op, value)
        spec = self._spec.admit(op, value, value.shape[1:])
        store = self._storage_to_write(op, spec, is_compiling(), value.shape[1:])
        if isinstance(store, Buffer):
            return self._written(spec, store.unstack(op, spec, value, None))
        return self._written(spec, store.assign(op, spec, value.clone().unbind()))

    def split(self, value: TensorLike, lengths: TensorLike) -> "TensorArray":
        """As `unstack`, but element `k` is the next `lengths[k]` rows of `value`.

        If elements may differ in their rows, the unwritten ones after these have none.
        """
        op = "TensorArray.split"
        value = self._rows(op, value)
        counts, spec = as_integers(op, "lengths", lengths), self._spec
        rows = None
        if isinstance(counts, list):
            check_lengths(op, counts, None, None)
            if not holds(sum(counts) == value.shape[0]):
                check_lengths(op, counts, value.shape[0], None)
            for count in sorted(set(counts)):
                spec.admit(op, value, (count, *value.shape[1:]))
            rows = counts[0] if len(set(counts)) == 1 else None
        shape = (rows, *value.shape[1:])
        spec = spec.admit(op, value, shape)
        if rows is None:
            spec = spec.changed(shape=shape, infer_shape=False)
        store = self._storage_to_write(op, spec, isinstance(counts, Tensor), (0, *shape[1:]))
        if isinstance(store, Slots):
            pieces = value.clone().split(counts) if counts else ()
            store = store.assign(op, spec, pieces)
            if not (spec.has_full_shape or spec.accumulate):
                store = store.filled(len(pieces), value.new_zeros((0, *value.shape[1:])))
            return self._written(spec, store)
        sizes = as_indices(op, "lengths", counts).to(value.device, torch.int64, copy=True)
        if rows is not None:
            pieces = value.unflatten(0, (len(counts), rows))
            return self._written(spec, store.unstack(op, spec, pieces, None))
        return self._written(spec, store.unstack(op, spec, _ops.split(value, sizes), sizes))

    def identity(self) -> "TensorArray":
        """An equal array, which closing or clearing this one does not affect."""
        return make_array(self._spec, self._open("TensorArray.identity"))

    def grad(self, source: str) -> "TensorArray":
        """A new array of zeros with these shapes and this size, in which writes add.

        TensorFlow shares one such array for each `source`. Here every call makes a fresh one.
        """
        store, spec = self._open("TensorArray.grad"), self._spec
        return make_array(spec.changed(dynamic_size=False, accumulate=True), store.gradient())

    def close(self) -> None:
        """Lets go of the elements. After this, every method but `size` raises."""
        self._mark_used()
        self._store, self._is_closed = Slots(_trie.EMPTY, 0, self.size()), True

    def pack(self) -> Tensor:
        """Deprecated: use `stack`."""
        tracing.warn_deprecated("TensorArray.pack is deprecated; use TensorArray.stack")
        return self.stack()

    def unpack(self, value: TensorLike) -> "TensorArray":
        """Deprecated: use `unstack`."""
        tracing.warn_deprecated("TensorArray.unpack is deprecated; use TensorArray.unstack")
        return self.unstack(value)

    def __repr__(self) -> str:
        spec, store = self._spec, self._store
        if self._is_closed:
            return f"TensorArray({spec.dtype}, closed)"
        parts = [str(spec.dtype), f"size={store.describe_size()}"]
        parts += [f"{name}=True" for name in _FLAGS if getattr(spec, name)]
        parts += ["infer_shape=False"] * (not spec.infer_shape)
        parts += [f"element_shape={spec.shape}"] * (spec.shape is not None)
        parts += [f"device='{spec.device}'"] * (spec.device not in (None, torch.device("cpu")))
        if isinstance(store, Slots):
            parts.append(f"written={len(store.written())}")
        return f"TensorArray({', '.join(parts + ['writes add'] * spec.accumulate)})"

    def __getstate__(self) -> dict[str, Any]:
        self._mark_used()
        return self.__dict__

    def __del__(self) -> None:
        if self._unused_since is None or sys.is_finalizing():
            return
        # Compiled loops use arrays without marking them, so warn only on other evidence too: the
        # old array lives on and may be read in place of this one, or the write is a statement.
        caller = sys._getframe().f_back
        if self._unused_since() is not None or (
            caller is not None and caller.f_code.co_code[caller.f_lasti] == _POP_TOP
        ):
            warnings.warn(_DROPPED, stacklevel=2)

    def _mark_used(self) -> None:
        if self._unused_since is not None and not (
            is_dynamo_compiling() and tracing.is_tracing_a_subgraph()
        ):
            self._unused_since = None

    def _open(self, op: str) -> Slots | Buffer:
        self._mark_used()
        if self._is_closed:
            raise ValueError(f"{op}: the array is closed")
        return self._store

    def _rows(self, op: str, value: TensorLike) -> Tensor:
        self._open(op)
        value = as_value(op, self._spec, value)
        if value.ndim == 0:
            raise ValueError(f"{op}: value must have 1 or more dimensions, got a scalar")
        return value

    def _storage_for(
        self, op: str, spec: Spec, needs_buffer: bool, new_shape: Shape | None = None
    ) -> Slots | Buffer:
        store = self._store
        if needs_buffer and isinstance(store, Slots):
            return store.to_buffer(op, spec, new_shape)
        return store

    def _storage_to_write(
        self, op: str, spec: Spec, needs_buffer: bool, new_shape: Shape
    ) -> Slots | Buffer:
        store = self._storage_for(op, spec, needs_buffer, tuple(new_shape))
        # An array that has left compiled code gets cheap writes back.
        if isinstance(store, Buffer) and not needs_buffer and store.has_known_layout():
            return Slots.from_buffer(store)
        return store

    def _whole(self, op: str) -> Slots | Buffer:
        """The storage to join. Listing unwritten slots would make a graph grow with the size."""
        store = self._open(op)
        is_sparse = is_compiling() and isinstance(store, Slots) and not store.is_full()
        return self._storage_for(op, self._spec, is_sparse)

    def _written(self, spec: Spec, store: Slots | Buffer) -> "TensorArray":
        array = make_array(spec, store)
        if is_dynamo_compiling():
            tracing.warn_if_traced_result_is_dropped(_DROPPED, _PACKAGE)
        else:
            array._unused_since = weakref.ref(self)
        return array


def make_array(spec: Spec, store: Slots | Buffer) -> TensorArray:
    array = object.__new__(TensorArray)
    array._spec, array._store = spec, store
    return array


def as_slots(store: Slots | Buffer) -> Slots:
    return store if isinstance(store, Slots) else Slots.from_buffer(store)

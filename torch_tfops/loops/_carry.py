"""The carry: loop state as the flat list of fixed-shape tensors that the loop operator takes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_tfops.loops._nest import Leaf, State
from torch_tfops.tensor_array import TensorArray
from torch_tfops.tensor_array._internal import Buffer, Shape, Slots, Spec, is_compatible, make_array


class Carry:
    """Converts loop state to and from tensors whose shapes stay the same.

    Args:
        steps: The most steps that can run, if known. An array that grows gets room for as many.
        step: Traced once more, with its result unused, if an array's element shape is not known.
    """

    def __init__(
        self, op: str, state: State, steps: int | None, step: Callable[[State], State]
    ) -> None:
        self.op = op
        if any(_lacks_shape(leaf) for leaf in state):
            later = step([_for_a_trial(op, leaf, steps) for leaf in state])
            state = [_shaped_as(op, *pair) for pair in zip(state, later, strict=True)]
        devices = [leaf.device for leaf in state if leaf.device is not None]
        self.first = [_with_room(op, _placed(op, leaf, devices), steps) for leaf in state]

    def pack(self, state: State) -> list[Tensor]:
        tensors = []
        for position, (first, leaf) in enumerate(zip(self.first, state, strict=True)):
            wanted, parts = _parts(self.op, first), _parts(self.op, leaf)
            if len(wanted) != len(parts) or not all(
                (one.dtype, one.device) == (other.dtype, other.device)
                and is_compatible(one.shape, other.shape)
                for one, other in zip(wanted, parts, strict=True)
            ):
                raise ValueError(
                    f"{self.op}: compiled loop state must keep its dtype, shape and device, but "
                    f"leaf {position} goes from {_describe(wanted)} to {_describe(parts)}"
                )
            tensors += parts
        return tensors

    def unpack(self, tensors: Sequence[Tensor], is_inside: bool) -> State:
        state: State = []
        start = 0
        for first in self.first:
            parts = tensors[start : start + len(_parts(self.op, first))]
            start += len(parts)
            if isinstance(first, Tensor):
                state.append(parts[0])
                continue
            old = _buffer(self.op, first)
            size = None if old.size is None else parts[1]
            lengths = None if old.lengths is None else parts[-1]
            buffer = Buffer(parts[0], size, lengths, is_inside or old.is_carried)
            state.append(make_array(first._spec, buffer))
        return state


class _SlotsWithRoom(Slots):
    """For the trial step. They become a buffer with spare room, so no shape depends on data."""

    room: int

    def to_buffer(self, op: str, spec: Spec, new_shape: Shape | None = None) -> Buffer:
        buffer = Slots.to_buffer(self, op, spec, new_shape).with_room(self.room)
        return Buffer(buffer.values, buffer.size, buffer.lengths, True)


def _for_a_trial(op: str, leaf: Leaf, steps: int | None) -> Leaf:
    if isinstance(leaf, Tensor) or not (leaf.dynamic_size and isinstance(leaf._store, Slots)):
        return leaf
    slots = _SlotsWithRoom(leaf._store.trie, leaf._store.size)
    slots.room = _room(op, steps) + 1  # the trial runs even if no step does
    return make_array(leaf._spec, slots)


def _room(op: str, steps: int | None) -> int:
    if steps is None:
        raise ValueError(
            f"{op}: a compiled loop cannot grow a TensorArray without bound. Pass "
            "maximum_iterations as an int, or give the array a fixed size."
        )
    return steps


def _lacks_shape(leaf: Leaf) -> bool:
    if isinstance(leaf, Tensor) or not isinstance(leaf._store, Slots):
        return False
    return not leaf._spec.has_full_shape and not leaf._store.written()


def _shaped_as(op: str, leaf: Leaf, later: Leaf) -> Leaf:
    if isinstance(leaf, Tensor) or isinstance(later, Tensor) or not _lacks_shape(leaf):
        return leaf
    shape = tuple(_buffer(op, later).values.shape[1:])
    store = leaf._store
    assert isinstance(store, Slots)
    return make_array(later._spec, Buffer.zeros(later._spec, store.size, shape))


def _placed(op: str, leaf: Leaf, devices: list[torch.device]) -> Leaf:
    """An array that has no device yet goes beside the rest of the state."""
    if isinstance(leaf, Tensor) or leaf.device is not None or not devices:
        return leaf
    return make_array(leaf._spec.changed(device=devices[0]), leaf._open(op))


def _with_room(op: str, leaf: Leaf, steps: int | None) -> Leaf:
    if isinstance(leaf, Tensor):
        return leaf
    buffer = _buffer(op, leaf)
    if leaf.dynamic_size and not buffer.is_carried:
        buffer = buffer.with_room(_room(op, steps))
    return make_array(leaf._spec.changed(device=buffer.values.device), buffer)


def _buffer(op: str, array: TensorArray) -> Buffer:
    store = array._open(op)
    return store if isinstance(store, Buffer) else store.to_buffer(op, array._spec)


def _parts(op: str, leaf: Leaf) -> list[Tensor]:
    if isinstance(leaf, Tensor):
        return [leaf]
    buffer = _buffer(op, leaf)
    return [part for part in (buffer.values, buffer.size, buffer.lengths) if part is not None]


def _describe(parts: list[Tensor]) -> str:
    """Dynamo cannot `join` text that holds a symbol."""
    first = f"{parts[0].dtype} {list(parts[0].shape)} on {parts[0].device}"
    return f"{first} and {_describe(parts[1:])}" if parts[1:] else first

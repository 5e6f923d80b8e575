"""Ops for a tape whose length is not known until its loop ends.

A compiled loop cannot change a shape. So it fills blocks of a fixed size, hands each full one to a
*shelf*, which is a Python list, and joins them at the end. The graph knows the shelf by a tensor
that holds its number. Adding a block returns a *ticket*, its position on the shelf. The next call
takes that ticket, so the compiler can neither drop the calls nor reorder them.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops.loops._compiler.call import empty, new_length

_LIBRARY = torch.library.Library("tfops", "FRAGMENT")
_NUMBERS = itertools.count()


class _Shelf(bytearray):
    """Also the storage of the tensor that holds its number, so it is freed with that tensor."""

    # A linked list by ticket, since a compiler may merge the shelves of two loops.
    entries: list[tuple[int, list[Tensor]]]


_SHELVES: weakref.WeakValueDictionary[int, _Shelf] = weakref.WeakValueDictionary()


def _op(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # The replay of a CUDA graph would not run the Python that finds the blocks.
    name = _LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    op = getattr(torch.ops.tfops, name).default
    _LIBRARY.impl(op, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def _open(_: Tensor) -> Tensor:
    number, shelf = next(_NUMBERS), _Shelf(8)
    shelf.entries, _SHELVES[number] = [], shelf
    return torch.frombuffer(shelf, dtype=torch.int64).fill_(number)


def _add(shelf: Tensor, ticket: Tensor, blocks: list[Tensor]) -> Tensor:
    entries = _SHELVES[int(shelf)].entries
    entries.append((int(ticket), [block.clone() for block in blocks]))
    return torch.full_like(ticket, len(entries))


def _join(shelf: Tensor, ticket: Tensor, rest: Tensor, place: int, length: int) -> Tensor:
    entries, last, blocks = _SHELVES[int(shelf)].entries, int(ticket), []
    while last:
        last, found = entries[last - 1]
        blocks.append(found[place])
    blocks = [*blocks[::-1], rest[: length - sum(map(len, blocks))]]
    return torch.cat(blocks, out=empty(rest, (length, *rest.shape[1:])))


# The first ticket is 0. `rest` is the block that was not full.
OPEN = _op("_tape_open(Tensor anchor) -> Tensor", _open, lambda _: torch.empty(1, dtype=torch.long))
ADD = _op(
    "_tape_add(Tensor shelf, Tensor ticket, Tensor[] blocks) -> Tensor",
    _add,
    lambda shelf, ticket, blocks: torch.empty_like(ticket),
)
JOIN = _op(
    "_tape_join(Tensor shelf, Tensor ticket, Tensor rest, int place, SymInt length) -> Tensor",
    _join,
    lambda shelf, ticket, rest, place, length: empty(rest, (length, *rest.shape[1:])),
)
# One step's part of a tape whose steps differ in length.
PIECE = _op(
    "_tape_piece(Tensor tape, Tensor bounds) -> Tensor",
    lambda tape, bounds: tape[slice(*bounds.tolist())].clone(),
    lambda tape, bounds: empty(tape, (new_length(), *tape.shape[1:])),
)


def length_of(rows: Tensor) -> Tensor:
    return torch.full((), rows.shape[0], dtype=torch.int64, device="cpu")


def bounds_of(lengths: Tensor, reverse: bool) -> Tensor:
    """Where each step's piece lies."""
    ends = lengths.flip(0).cumsum(0).flip(0) if reverse else lengths.cumsum(0)
    return torch.stack([ends - lengths, ends], 1)


def restride(row: Tensor, order: Sequence[int]) -> Tensor:
    """Gives a tape's contiguous row the memory order that backward's views were traced with."""
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return row.permute(list(order)).contiguous().permute(inverse)

"""How a loop under Inductor collects the rows that its steps return."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch import lazy
from torch_tfops._torch.tracing import pytree
from torch_tfops.loops._compiler import tape
from torch_tfops.loops._compiler.call import Loop, empty, size_hint

_BLOCK_BYTES = 1 << 20  # so that a tape's block stays in cache
_BLOCK_ROWS = 256


def call_only_if(is_needed: Tensor, usual: Tensor, op: Any, *args: Any) -> Tensor:
    """`op(*args) if is_needed else usual`, for an op whose call costs more than a small step."""
    leaves, structure = pytree.tree_flatten(args)
    places = [p for p, x in enumerate(leaves) if isinstance(x, (Tensor, torch.SymInt))]

    def call(_: Tensor, *operands: Any) -> tuple[Tensor]:
        given = dict(zip(places, operands, strict=True))
        return (op(*structure.unflatten([given.get(p, x) for p, x in enumerate(leaves)])),)

    operands = usual, *(leaves[place] for place in places)
    return torch.ops.higher_order.cond(is_needed, call, lambda x, *_: (x.clone(),), operands)[0]


class Stacks:
    """Collects the rows that the steps return, at the `kept` places.

    Rows are written into a block. With a known number of steps, that is the whole result.
    Otherwise each full block goes on the shelf of `tape.py`, as does each row of a joined result.
    """

    def __init__(self, loop: Loop, samples: Sequence[Tensor], kept: list[int]) -> None:
        self.samples, self.steps, self.stacked = samples, loop.steps, len(samples) - loop.joined
        stacked = {place: samples[place] for place in kept if place < self.stacked}
        self.grows = loop.steps is None and bool(stacked)
        self.rows = _rows_in_a_block(stacked.values()) if self.grows else loop.steps
        zero = functools.partial(torch.zeros, (), dtype=torch.int64, device="cpu")
        self.start: dict[str, Any] = {
            "blocks": {place: empty(x, (self.rows, *x.shape)) for place, x in stacked.items()},
            "ticket": [zero()] if self.grows else [],
            "pieces": {place: [zero(), zero()] for place in kept if place >= self.stacked},
        }
        self.shelf = tape.OPEN(zero()) if self.grows or self.start["pieces"] else None

    def write(self, old: Any, index: Tensor, shelf: Tensor, rows: Sequence[Tensor]) -> Any:
        slot = index % self.rows if self.grows else index
        blocks = {
            place: _put_row(block, slot, rows[place]) for place, block in old["blocks"].items()
        }
        ticket = [
            call_only_if(slot[0] == self.rows - 1, x, tape.ADD, shelf, x, list(blocks.values()))
            for x in old["ticket"]
        ]
        pieces = {
            place: [tape.ADD(shelf, x, [rows[place]]), length + rows[place].shape[0]]
            for place, (x, length) in old["pieces"].items()
        }
        return {"blocks": blocks, "ticket": ticket, "pieces": pieces}

    def finish(self, end: Any) -> list[Tensor]:
        steps = _as_size(*end["step"]) if self.steps is None and self.stacked else self.steps
        found = dict(end["blocks"])
        for ticket in end["ticket"]:
            for column, (place, block) in enumerate(end["blocks"].items()):
                found[place] = tape.JOIN(self.shelf, ticket, block, column, steps)
        for place, sample in enumerate(self.samples):
            if place in end["pieces"]:
                ticket, length = end["pieces"][place]
                rest = empty(sample, (0, *sample.shape[1:]))
                found[place] = tape.JOIN(self.shelf, ticket, rest, 0, _as_size(length))
            elif place not in found:  # nothing uses it
                is_stacked = place < self.stacked
                shape = (steps, *sample.shape) if is_stacked else (0, *sample.shape[1:])
                found[place] = empty(sample, shape)
        return [found[place] for place in range(len(self.samples))]


def _put_row(block: Tensor, slot: Tensor, row: Tensor) -> Tensor:
    """Inductor generates no code for complex numbers, and only the checked op has a fallback."""
    put = torch.ops.aten.index_put_.default if block.is_complex() else lazy.put_unchecked
    return put(block, [slot.to(block.device)], row.unsqueeze(0))


def _as_size(count: Tensor) -> Any:
    size = count.item()
    lazy.constrain_size(size)
    return size


def _rows_in_a_block(rows: Collection[Tensor]) -> int:
    total = sum(math.prod(map(size_hint, row.shape)) * row.element_size() for row in rows)
    return max(2, min(_BLOCK_ROWS, _BLOCK_BYTES // max(total, 1)))

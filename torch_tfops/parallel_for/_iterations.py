"""Runs independent iterations: under vmap, a chunk at a time, or in a loop if vmap refuses."""

import dis
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_tfops._core.arguments import Size, as_size, as_tensor
from torch_tfops._torch.torchscript import refuse_tracing
from torch_tfops._torch.tracing import is_compiling, pytree, traced_whole_or_not_at_all
from torch_tfops.parallel_for._heap import trimming

Body = Callable[..., Any]


class NeedsAllIterations(ValueError):
    """The body reduces across iterations, but runs on only some of them."""


@dataclass(frozen=True)
class Iterations:
    """Calls of `body`, one for each row of `stacks`. Results are nests of tensors and None."""

    op: str
    body: Body
    stacks: Sequence[Tensor]
    # Whether backward runs each chunk again, so that no chunk keeps its intermediate results.
    recomputes: bool = False

    @traced_whole_or_not_at_all
    def run(self, chunk_size: int | None, may_loop: bool, warn: bool, stacklevel: int = 3) -> Any:
        if is_compiling():
            return self.vectorized(chunk_size)
        is_empty = len(self.stacks[0]) == 0
        try:
            return self.vectorized(chunk_size)
        except Exception as error:
            # vmap's arithmetic on an empty batch of scalars raises IndexError.
            if not (_may_come_from_vmap(error) or (is_empty and isinstance(error, IndexError))):
                raise
            refusal = str(error)
        if is_empty:
            return self._without_rows(may_loop)
        # Only running the body without vmap tells whether the error is its own.
        try:
            result = self.looped() if may_loop else self._call(*(stack[0] for stack in self.stacks))
        except NeedsAllIterations:
            raise ValueError(
                f"{self.op}: this function fails under vmap, and a loop cannot run its reductions: "
                f"{refusal}"
            ) from None
        if not may_loop:
            raise ValueError(
                f"{self.op}: vmap cannot take this function, and fallback_to_while_loop is False: "
                f"{refusal}"
            )
        if warn:
            message = f"{self.op} used a loop, because vmap cannot take this function: {refusal}"
            warnings.warn(message, stacklevel=stacklevel)
        return result

    def looped(self) -> Any:
        rows = zip(*(stack.unbind() for stack in self.stacks), strict=True)
        body = trimming(self._call)
        parts = [self._flattened(body(*row)) for row in rows]

        def outline(leaves: list[Any], structure: Any) -> Any:
            return pytree.tree_unflatten([getattr(x, "shape", None) for x in leaves], structure)

        first, structure = outline(*parts[0]), parts[0][1]
        for part in parts[1:]:
            if (other := outline(*part)) != first:
                raise ValueError(
                    f"{self.op}: every iteration must return the same structure and shapes, "
                    f"got {first} and {other}"
                )
        in_order = [structure.flatten_up_to(pytree.tree_unflatten(*part)) for part in parts]
        return _joined(in_order, structure, torch.stack)

    def vectorized(self, chunk_size: int | None) -> Any:
        if chunk_size is None or chunk_size >= len(self.stacks[0]):
            leaves, structure = self._all_at_once(*self.stacks)
            return pytree.tree_unflatten(leaves, structure)
        chunks = zip(*(stack.split(chunk_size) for stack in self.stacks), strict=True)
        run = trimming(self._all_at_once)
        parts = [
            checkpoint(run, *chunk, use_reentrant=False) if self.recomputes else run(*chunk)
            for chunk in chunks
        ]
        return _joined([leaves for leaves, _ in parts], parts[0][1], torch.cat)

    def _call(self, *row: Tensor) -> Any:
        """On copies, so that `row += 1` changes neither the caller's data nor a second run's."""
        return self.body(*(x.clone() for x in row))

    def _without_rows(self, may_loop: bool) -> Any:
        stand_in = replace(self, stacks=[x.new_zeros(1, *x.shape[1:]) for x in self.stacks])
        try:
            result = stand_in.run(None, may_loop, False)
        except Exception as error:
            raise ValueError(
                f"{self.op}: with no iterations, the result's shapes come from a call on zeros, "
                f"which failed: {error}"
            ) from error
        return pytree.tree_map_only(Tensor, lambda x: x[:0], result)

    def _all_at_once(self, *stacks: Tensor) -> tuple[list[Tensor | None], Any]:
        seen = []

        # vmap returns only tensors, and at least one.
        def tensors_of(*row: Tensor) -> list[Tensor]:
            leaves, structure = self._flattened(self._call(*row))
            seen.append(([leaf is None for leaf in leaves], structure))
            return [row[0] if leaf is None else leaf for leaf in leaves] or [row[0]]

        stacked = torch.vmap(tensors_of, randomness="different")(*stacks)
        # What no iteration changes comes back expanded, so writing one row would write them all.
        stacked = [x.clone() if 0 in x.stride() else x for x in stacked]
        absent, structure = seen[0]
        return [None if no else leaf for no, leaf in zip(absent, stacked, strict=False)], structure

    def _flattened(self, result: Any) -> tuple[list[Tensor | None], Any]:
        leaves, structure = pytree.tree_flatten(result)
        device = self.stacks[0].device
        return [
            None if leaf is None else as_tensor(self.op, "each result", leaf, device)
            for leaf in leaves
        ], structure


def as_chunk_size(op: str, parallel_iterations: Size | None) -> Any:
    refuse_tracing(op, "the iterations")
    if parallel_iterations is None:
        return None
    size = as_size(op, "parallel_iterations", parallel_iterations)
    if size < 1:
        raise ValueError(f"{op}: parallel_iterations must be positive or None, got {size}")
    return size


def _joined(parts: list[list[Any]], structure: Any, join: Callable[..., Tensor]) -> Any:
    leaves = [None if column[0] is None else join(column) for column in zip(*parts, strict=True)]
    return pytree.tree_unflatten(leaves, structure)


def _may_come_from_vmap(error: Exception) -> bool:
    """Vmap's refusals have no type or wording of their own, so this only rules errors out."""
    if isinstance(error, torch.OutOfMemoryError):
        return False
    is_torchs = isinstance(error, RuntimeError) or isinstance(error.__cause__, RuntimeError)
    if not is_torchs and "vmap" not in str(error):
        return False
    last: Any = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    is_raise_statement = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    package = last.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("torch", "torch_tfops") or not is_raise_statement

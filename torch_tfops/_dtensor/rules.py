"""What a sharding rule is. Nothing here imports DTensor.

A primitive's `sharding` names the dimensions of its tensors, as einsum does. Dimensions of one name
are cut alike, and one with no name is whole on every rank. Each rank then runs the primitive on its
parts, unless a name is cut whose parts must meet: there its `combine` runs, and communicates.

Results are never Partial, so whatever follows a global reduction applies once, and halves are
rounded once. Rules run below autograd: derivatives are primitives too, and have their own.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torch_tfops._torch import collectives
from torch_tfops._torch.autograd import Op

Name = str | int
# Trailing dimensions with no name may be left out, and so may trailing tensors.
Names = Sequence[Name | None]


class Layout(NamedTuple):
    arguments: Sequence[Names] = ()
    results: Sequence[Names] = ()
    meeting: Collection[Name] = ()
    # Where arguments are cut in different ways, this one has its way, and then the earliest.
    leader: int = 0
    # Whether results of the first argument's rank have its memory format. Others are contiguous.
    keeps_format: bool = False


class Rule(NamedTuple):
    call: Callable[..., Any]
    sharding: Callable[..., Layout]  # of the primitive's arguments
    combine: Callable[..., Any] | None  # of the `Shards`, and those arguments' local parts


RULES: dict[Op, Rule] = {}
COMPOSITES: dict[Op, Callable[..., Any]] = {}


def replicated(*args: Any) -> Layout:
    """The `sharding` of a primitive that runs whole on every rank."""
    return Layout()


class Shards:
    """How one call's names are cut, and how their parts can meet."""

    def __init__(self, layout: Layout, mesh: DeviceMesh) -> None:
        self.layout, self.mesh = layout, mesh
        # The name that each mesh dimension cuts, and the whole size of each such name.
        self.cuts: list[Name | None] = [None] * mesh.ndim
        self.sizes: dict[Name, int] = {}

    def mesh_dims(self, names: Collection[Name] | None = None) -> list[int]:
        """Those that cut any of `names`, which by default are the ones that must meet."""
        names = self.layout.meeting if names is None else names
        return [mesh_dim for mesh_dim, name in enumerate(self.cuts) if name in names]

    def lengths(self, name: Name) -> tuple[list[int], int]:
        """The length of each part of a name that is cut, and which part is this rank's."""
        lengths, own = [self.sizes[name]], 0
        for mesh_dim in self.mesh_dims([name]):
            ranks = self.mesh.size(mesh_dim)
            lengths = [part for length in lengths for part in _chunks(length, ranks)]
            own = own * ranks + self.mesh.get_local_rank(mesh_dim)
        return lengths, own

    def start(self, name: Name) -> int:
        lengths, own = self.lengths(name)
        return sum(lengths[:own])

    def all_reduce(self, tensor: Tensor, how: str, names: Collection[Name] | None = None) -> Tensor:
        if tensor.is_complex():
            parts = torch.view_as_real(tensor.resolve_conj())
            return torch.view_as_complex(self.all_reduce(parts, how, names))
        for mesh_dim in self.mesh_dims(names):
            tensor = collectives.all_reduce(tensor, how, self.mesh, mesh_dim)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """The tensors of all the ranks that must meet, in the order of their parts."""
        stacked = tensor.unsqueeze(0)
        for mesh_dim in reversed(self.mesh_dims()):
            stacked = collectives.all_gather(stacked, self.mesh, mesh_dim)
        return stacked


def _chunks(length: int, parts: int) -> list[int]:
    full = (length + parts - 1) // parts
    ends = [torch.sym_min(full * part, length) for part in range(parts + 1)]
    return [end - start for start, end in pairwise(ends)]

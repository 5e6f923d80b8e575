"""What a sharding rule is, and how one call's tensors lie on the mesh.

A rule names the dimensions of a primitive's tensors, as einsum does. Dimensions of one name are cut
alike, and one with no name is whole on every rank. Each rank then runs the primitive on its parts,
unless a name is cut whose parts must meet: there the rule's `combine` runs, and communicates.

Results are never Partial, so whatever follows a global reduction applies once, and halves are
rounded once. Rules run below autograd: derivatives are primitives too, and have their own.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from torch_tfops._core import dtensor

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
    layout: Callable[..., Layout] = lambda *_: Layout()  # of the primitive's arguments
    combine: Callable[..., Any] | None = None  # of the `Shards`, and those arguments' local parts


def mesh_of(values: Sequence[Any]) -> DeviceMesh:
    mesh, *others = (value.device_mesh for value in values if isinstance(value, DTensor))
    for other in others:
        if other != mesh:
            raise ValueError(f"torch_tfops: DTensors must share one mesh, got {mesh} and {other}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"torch_tfops: only the ranks of a DTensor's mesh may pass it, got {mesh}")
    return mesh


class Shards:
    def __init__(self, layout: Layout, args: Sequence[Any]) -> None:
        self.layout, self.mesh = layout, mesh_of(args)
        self.names = [*layout.arguments, *[()] * (len(args) - len(layout.arguments))]
        # The name that each mesh dimension cuts, and the whole size of each such name.
        self.cuts: list[Name | None] = [None] * self.mesh.ndim
        self.sizes: dict[Name, int] = {}
        for position in layout.leader, *range(len(args)):
            if isinstance(args[position], DTensor):
                self._follow(args[position], self.names[position])

    def _follow(self, tensor: DTensor, names: Names) -> None:
        for mesh_dim, placement in enumerate(tensor.placements):
            if type(placement) is Shard and self.cuts[mesh_dim] is None:
                name = names[placement.dim] if placement.dim < len(names) else None
                if name is not None:
                    self.cuts[mesh_dim], self.sizes[name] = name, tensor.shape[placement.dim]

    def placements(self, names: Names) -> dtensor.Placements:
        return tuple(
            Shard(names.index(name)) if name is not None and name in names else Replicate()
            for name in self.cuts
        )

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
            tensor = dtensor.all_reduce(tensor, how, self.mesh, mesh_dim)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """The tensors of all the ranks that must meet, in the order of their parts."""
        stacked = tensor.unsqueeze(0)
        for mesh_dim in reversed(self.mesh_dims()):
            stacked = dtensor.all_gather(stacked, self.mesh, mesh_dim)
        return stacked

    def part(self, tensor: DTensor, names: Names) -> Tensor:
        local = dtensor.local_part(tensor, self.placements(names))
        for dim, name in enumerate(names):
            if name in self.sizes and type(local.shape[dim]) is int:
                lengths, own = self.lengths(name)
                if local.shape[dim] != lengths[own]:
                    raise ValueError(
                        f"torch_tfops: a DTensor of shape {list(tensor.shape)} must be cut into "
                        f"{lengths} along dimension {dim}, as torch.chunk cuts, but part {own} "
                        f"has shape {list(local.shape)}"
                    )
        return local

    def whole(self, local: Tensor, names: Names, first: Tensor) -> DTensor:
        shape = list(local.shape)
        for dim, name in enumerate(names):
            if name in self.sizes:
                shape[dim] = self.sizes[name]
        is_like_first = self.layout.keeps_format and local.ndim == first.ndim
        strides, step = [0] * local.ndim, 1
        for dim in reversed(first.dim_order() if is_like_first else range(local.ndim)):
            strides[dim], step = step, step * shape[dim]
        return dtensor.from_part(local, self.mesh, self.placements(names), shape, strides)


def _chunks(length: int, parts: int) -> list[int]:
    full = (length + parts - 1) // parts
    ends = [torch.sym_min(full * part, length) for part in range(parts + 1)]
    return [end - start for start, end in pairwise(ends)]

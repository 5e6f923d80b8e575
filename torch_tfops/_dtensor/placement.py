"""How one call's DTensors lie on the mesh: the way to their local parts, and back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from torch_tfops._dtensor.rules import Layout, Names, Shards
from torch_tfops._torch import dtensor


def mesh_of(values: Sequence[Any]) -> DeviceMesh:
    mesh, *others = (value.device_mesh for value in values if isinstance(value, DTensor))
    for other in others:
        if other != mesh:
            raise ValueError(f"torch_tfops: DTensors must share one mesh, got {mesh} and {other}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"torch_tfops: only the ranks of a DTensor's mesh may pass it, got {mesh}")
    return mesh


class Placed(Shards):
    def __init__(self, layout: Layout, args: Sequence[Any]) -> None:
        super().__init__(layout, mesh_of(args))
        self.names = [*layout.arguments, *[()] * (len(args) - len(layout.arguments))]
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

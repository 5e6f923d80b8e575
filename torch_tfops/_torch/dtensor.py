"""Into and out of a DTensor, below autograd.

The public `to_local`, `from_local` and `redistribute` are autograd functions, which refuse forward
mode and `torch.func`, and can lose a second derivative silently.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor

Placements = tuple[Placement, ...]


def is_placed(tensor: Tensor, placements: Placements) -> bool:
    """Equal placements are not enough, since two mesh dimensions can cut in either order."""
    return (
        isinstance(tensor, DTensor)
        and tensor.placements == placements
        and DTensorSpec.is_default_device_order(tensor._spec.shard_order)
    )


def local_part(tensor: DTensor, placements: Placements) -> Tensor:
    """What this rank holds of `tensor` when it has these placements."""
    local, spec = tensor._local_tensor.detach(), tensor._spec
    if is_placed(tensor, placements):
        return local
    wanted = DTensorSpec(spec.mesh, placements, spec.tensor_meta)
    return redistribute_local_tensor(local, spec, wanted)


def from_part(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Placements,
    shape: Sequence[int],
    strides: Sequence[int],
) -> DTensor:
    meta = TensorMeta(torch.Size(shape), tuple(strides), local.dtype)
    return DTensor(local, DTensorSpec(mesh, placements, meta), requires_grad=False)

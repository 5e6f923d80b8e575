"""Collectives that a compiled graph can hold."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

_COLLECTIVES = torch.ops._c10d_functional


def all_reduce(tensor: Tensor, how: str, mesh: DeviceMesh, dim: int) -> Tensor:
    name = mesh.get_group(dim).group_name
    return _COLLECTIVES.wait_tensor(_COLLECTIVES.all_reduce(tensor.contiguous(), how, name))


def all_gather(tensor: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    """Joins the ranks' tensors along their first dimension."""
    group = mesh.size(dim), mesh.get_group(dim).group_name
    gathered = _COLLECTIVES.all_gather_into_tensor(tensor.contiguous(), *group)
    return _COLLECTIVES.wait_tensor(gathered)

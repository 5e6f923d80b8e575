"""Gathers and scatters. An index out of range is an error, as on TensorFlow's CPU."""

import math
from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import helper, tfops, torch
from torch_tfops.convert._table.checks import in_range
from torch_tfops.convert._table.registry import op


@op("Gather", "GatherV2")
def gather_along(params: Tensor, indices: Tensor, axis: int = 0, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        return batch_gather(params, indices, axis, batch_dims)
    return gather(params, indices, axis)


@helper
def gather(params: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis %= params.ndim
    rows = params.index_select(axis, in_range(indices.flatten().long(), params.shape[axis]))
    return rows.reshape((*params.shape[:axis], *indices.shape, *params.shape[axis + 1 :]))


@helper
def batch_gather(params: Tensor, indices: Tensor, axis: int, batch_dims: int) -> Tensor:
    axis %= params.ndim
    batch_dims += indices.ndim if batch_dims < 0 else 0
    head, middle, tail = params.shape[:axis], indices.shape[batch_dims:], params.shape[axis + 1 :]
    shape = (*head[:batch_dims], *[1] * (axis - batch_dims), math.prod(middle), *[1] * len(tail))
    index = in_range(indices.long(), params.shape[axis]).reshape(shape).expand(*head, -1, *tail)
    return params.gather(axis, index).reshape((*head, *middle, *tail))


def flat_rows(x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with the dimensions that `indices` address joined, and the row that each index means."""
    depth = indices.shape[-1]
    rows = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    is_valid = rows == 0
    for size, index in zip(x.shape, indices.unbind(-1), strict=False):
        rows, is_valid = rows * size + index, is_valid & (index >= 0) & (index < size)
    count = math.prod(x.shape[:depth])
    rows = in_range(torch.where(is_valid, rows, count).flatten(), count)
    return x.reshape(count, *x.shape[depth:]), rows


@op("GatherNd")
@helper
def gather_nd(params: Tensor, indices: Tensor) -> Tensor:
    table, rows = flat_rows(params, indices)
    return table.index_select(0, rows).reshape((*indices.shape[:-1], *table.shape[1:]))


@helper
def scatter_nd(tensor: Tensor, indices: Tensor, updates: Tensor, how: str) -> Tensor:
    table, rows = flat_rows(tensor, indices)
    updates = updates.expand((*indices.shape[:-1], *table.shape[1:]))
    updates = updates.reshape(rows.shape[0], *table.shape[1:])
    # ONNX Runtime's threads would race in an `index_put` that adds, and lose updates.
    if how == "set" or (how == "add" and not torch.compiler.is_exporting()):
        return table.index_put((rows,), updates, accumulate=how == "add").view(tensor.shape)
    index = rows[(..., *[None] * (table.ndim - 1))].expand_as(updates)
    if how == "add":
        return table.scatter_add(0, index, updates).view(tensor.shape)
    if not table.is_floating_point():
        return table.scatter_reduce(0, index, updates, how).view(tensor.shape)
    # TensorFlow keeps a NaN that is there, and skips one among the updates.
    updates = torch.where(updates.isnan(), -torch.inf if how == "amax" else torch.inf, updates)
    out = table.scatter_reduce(0, index, updates, how)
    return torch.where(table.isnan(), table, out).view(tensor.shape)


@op("ScatterNd")
def scatter_into_zeros(indices: Tensor, updates: Tensor, shape: list[int]) -> Tensor:
    return scatter_nd(updates.new_zeros(shape), indices, updates, "add")


@op("TensorScatterUpdate")
def scatter_update(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_nd(tensor, indices, updates, "set")


@op("TensorScatterAdd")
def scatter_add(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_nd(tensor, indices, updates, "add")


@op("TensorScatterSub")
def scatter_sub(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_nd(tensor, indices, -updates, "add")


@op("TensorScatterMax")
def scatter_max(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_nd(tensor, indices, updates, "amax")


@op("TensorScatterMin")
def scatter_min(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_nd(tensor, indices, updates, "amin")


@op("OneHot")
def one_hot(indices: Tensor, depth: int, on: Tensor, off: Tensor, *, axis: int) -> Tensor:
    is_hot = indices.unsqueeze(-1) == torch.arange(depth, device=indices.device)
    return torch.where(is_hot if axis == -1 else is_hot.movedim(-1, axis), on, off)


@op("DynamicPartition")
def dynamic_partition(data: Tensor, partitions: Tensor, *, num_partitions: int) -> Any:
    is_valid = (partitions >= 0) & (partitions < num_partitions)
    partitions = tfops.export.checked(partitions, is_valid, "a partition is out of range")
    return tuple(data[partitions == number] for number in range(num_partitions))


@op("DynamicStitch", "ParallelDynamicStitch")
@helper
def dynamic_stitch(indices: list[Tensor], data: list[Tensor]) -> Tensor:
    """Of equal indices, the last wins."""
    tail = data[0].shape[indices[0].ndim :]
    places = torch.cat([x.flatten() for x in indices]).long()
    rows = [x.reshape(at.numel(), *tail) for at, x in zip(indices, data, strict=True)]
    count: Any = torch.cat([places + 1, places.new_zeros(1)]).max().item()
    numbers = torch.arange(1, places.shape[0] + 1, device=places.device)
    sources = places.new_zeros(count).scatter_reduce(0, places, numbers, "amax")
    return torch.cat([data[0].new_zeros(1, *tail), *rows]).index_select(0, sources)

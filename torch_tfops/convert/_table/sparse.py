"""Sparse and ragged tensors, which a graph holds as their dense parts."""

import math
from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import helper, tfops, torch
from torch_tfops.convert._table.arithmetic import divide
from torch_tfops.convert._table.checks import in_range
from torch_tfops.convert._table.indexing import gather, scatter_nd
from torch_tfops.convert._table.registry import Numbers, op


@op("SparseToDense")
@helper
def sparse_to_dense(indices: Tensor, shape: list[int], values: Tensor, default: Tensor) -> Tensor:
    indices = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    return scatter_nd(default.expand(shape), indices, values, "set")


@op("SparseTensorDenseAdd")
def sparse_dense_add(indices: Tensor, values: Tensor, shape: Any, dense: Tensor) -> Tensor:
    return scatter_nd(dense, indices, values, "add")


@op("SparseDenseCwiseMul")
def sparse_times_dense(indices: Tensor, values: Tensor, shape: list[int], dense: Tensor) -> Tensor:
    return values * elements_at(dense.expand(shape), indices)


@op("SparseDenseCwiseDiv")
def sparse_over_dense(indices: Tensor, values: Tensor, shape: list[int], dense: Tensor) -> Tensor:
    return divide(values, elements_at(dense.expand(shape), indices))


@helper
def elements_at(x: Tensor, indices: Tensor) -> Tensor:
    return x[tfops.export.checked(indices, indices >= 0, "index out of range").unbind(1)]


@op("SparseTensorDenseMatMul")
def sparse_dense_matmul(
    indices: Tensor,
    values: Tensor,
    shape: list[int],
    b: Tensor,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> Tensor:
    rows, columns = (1, 0) if adjoint_a else (0, 1)
    weights = (values.conj() if adjoint_a else values).unsqueeze(1)
    products = gather(b.mH if adjoint_b else b, indices[:, columns], 0) * weights
    return tfops.unsorted_segment_sum(products, indices[:, rows], shape[rows])


def strides_of(shape: Tensor) -> Tensor:
    return torch.cat([shape[1:], shape.new_ones(1)]).flip(0).cumprod(0).flip(0)


@op("SparseReshape")
@helper
def sparse_reshape(indices: Tensor, shape: Tensor, new_shape: Tensor) -> tuple[Tensor, Tensor]:
    new_shape = torch.where(
        new_shape < 0, shape.prod() // new_shape.prod().abs().clamp(min=1), new_shape
    )
    places = (indices * strides_of(shape)).sum(1, keepdim=True)
    return places // strides_of(new_shape) % new_shape, new_shape


@op("SparseReorder")
@helper
def sparse_reorder(indices: Tensor, values: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
    order = (indices * strides_of(shape)).sum(1).argsort(stable=True)
    return indices[order], values[order]


@op("SparseReduceSum")
@helper
def sparse_reduce_sum(
    indices: Tensor, values: Tensor, shape: list[int], axes: list[int], *, keep_dims: bool
) -> Tensor:
    summed = [axis % len(shape) for axis in axes]
    sizes = [1 if dim in summed else size for dim, size in enumerate(shape)]
    places = torch.stack([x * (dim not in summed) for dim, x in enumerate(indices.unbind(1))], 1)
    sums = scatter_nd(values.new_zeros(sizes), places, values, "add")
    return sums if keep_dims else sums.squeeze(summed)


@op("SparseSlice")
@helper
def sparse_slice(
    indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor
) -> Any:
    size = size.minimum(shape - start).clamp(min=0)
    is_inside = ((indices >= start) & (indices < start + size)).all(1)
    return indices[is_inside] - start, values[is_inside], size


@op("SparseConcat")
@helper
def sparse_concat(
    indices: list[Tensor], values: list[Tensor], shapes: list[Tensor], *, concat_dim: int
) -> Any:
    rank = shapes[0].shape[0]
    along = torch.arange(rank, device=shapes[0].device) == concat_dim % rank
    lengths = torch.stack(shapes) * along
    moved = [x + start for x, start in zip(indices, lengths.cumsum(0) - lengths, strict=True)]
    shape = torch.where(along, lengths.sum(0), shapes[0])
    return *sparse_reorder(torch.cat(moved), torch.cat(values), shape), shape


@op("SparseFillEmptyRows")
@helper
def fill_empty_rows(indices: Tensor, values: Tensor, shape: list[int], default: Tensor) -> Any:
    """Also returns which rows were empty, and where each old entry went."""
    rows = indices[:, 0]
    is_empty = tfops.unsorted_segment_sum(torch.ones_like(rows), rows, shape[0]) == 0
    empty = is_empty.nonzero()
    added = torch.cat([empty, empty.new_zeros(empty.shape[0], indices.shape[1] - 1)], 1)
    order = torch.cat([rows, empty[:, 0]]).argsort(stable=True)
    values = torch.cat([values, default.expand(empty.shape[0])])
    places = order.argsort().narrow(0, 0, rows.shape[0])
    return torch.cat([indices, added])[order], values[order], is_empty, places


@op("RaggedRange")
@helper
def ragged_range(starts: Tensor, limits: Tensor, deltas: Tensor, *, Tsplits: torch.dtype) -> Any:
    starts, limits, deltas = torch.broadcast_tensors(starts.reshape(-1), limits, deltas)
    counts = ((limits - starts) / deltas.double()).ceil().clamp(min=0).long()
    splits = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    rows = torch.repeat_interleave(counts)
    steps = torch.arange(rows.shape[0], device=rows.device) - splits[rows]
    return splits.to(Tsplits), (starts[rows] + steps * deltas[rows]).to(starts.dtype)


@op("RaggedGather")
@helper
def ragged_gather(
    splits: list[Tensor], values: Tensor, indices: Tensor, *, OUTPUT_RAGGED_RANK: int
) -> Any:
    """Each level's rows choose a range of the next."""
    rows, kind = indices.flatten(), splits[0].dtype
    counts = [math.prod(indices.shape[:dim]) for dim in range(1, indices.ndim)]
    levels = [
        torch.arange(count + 1, dtype=kind, device=rows.device) * size
        for count, size in zip(counts, indices.shape[1:], strict=True)
    ]
    rows = in_range(rows, splits[0].shape[0] - 1)
    for level in splits:
        starts, ends = (x.index_select(0, rows) for x in (level[:-1], level[1:]))
        chosen, rows = ragged_range(starts, ends, level.new_ones(()), Tsplits=kind)
        levels.append(chosen)
    return *levels, values.index_select(0, rows)


@op("RaggedTensorToTensor")
def ragged_to_dense(
    shape: Numbers,
    values: Tensor,
    default: Tensor,
    partitions: list[Tensor],
    *,
    row_partition_types: list[str],
) -> Tensor:
    if row_partition_types == ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]:
        count, rows = partitions
        partitions = [torch.searchsorted(rows, torch.arange(count.item() + 1, device=rows.device))]
    elif row_partition_types != ["ROW_SPLITS"]:
        raise NotImplementedError(f"the attribute row_partition_types={row_partition_types}")
    return pad_rows(values, partitions[0], default, shape if isinstance(shape, list) else [])


@helper
def pad_rows(values: Tensor, splits: Tensor, default: Tensor, shape: list[int]) -> Tensor:
    """The rows between `splits`, cut or padded to `shape`. A size of -1 takes what is needed."""
    count, width, *tail = [*shape, -1, -1][: max(len(shape), 2)]
    if any(size not in (-1, own) for size, own in zip(tail, values.shape[1:], strict=False)):
        raise NotImplementedError(f"cannot pad values of shape {list(values.shape)} to {shape}")
    if count >= 0:
        splits = splits[torch.arange(count + 1, device=splits.device).clamp(max=len(splits) - 1)]
    if width < 0:
        width = int(torch.cat([splits.diff(), splits.new_zeros(1)]).max())
    places = splits[:-1, None] + torch.arange(width, device=splits.device)
    padded = torch.cat([values, default.expand(1, *values.shape[1:])])
    return padded[torch.where(places < splits[1:, None], places, values.shape[0])]

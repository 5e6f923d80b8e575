"""Every op of the table, whichever way its arguments lie on the mesh, against one process."""

import itertools

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from tests.helpers.distributed.checks import check
from tests.helpers.distributed.ranks import on_ranks
from tests.helpers.op_table import OPS

BY_LABEL = {info.label: info for info in OPS}
NOT_IN_GLOO = torch.int16, torch.uint16, torch.uint32, torch.uint64
each_label = pytest.mark.parametrize("label", BY_LABEL)


def tensor_positions(args):
    return [position for position, arg in enumerate(args) if isinstance(arg, torch.Tensor)]


def wide_dtype(info):
    return torch.float64 if torch.float64 in info.dtypes else info.dtypes[0]


@each_label
@on_ranks(2)
def test_the_first_tensor_cut_at_either_end(mesh, label):
    info = BY_LABEL[label]
    args = info.sample(wide_dtype(info))
    first = tensor_positions(args)[0]
    for dim in {0, args[first].ndim - 1}:
        check(mesh, info.function, args, [*[None] * first, Shard(dim)])


@pytest.mark.exhaustive
@each_label
@on_ranks(2)
def test_each_tensor_with_each_placement_to_second_order(mesh, label):
    info = BY_LABEL[label]
    for args in info.samples(wide_dtype(info), "cpu"):
        for position in tensor_positions(args):
            # Torch refuses to reshape a tensor whose sharded dimension has one element.
            dims = [dim for dim, size in enumerate(args[position].shape) if size != 1]
            for placement in *map(Shard, dims), Partial():
                check(mesh, info.function, args, [*[None] * position, placement], order=2)


@pytest.mark.exhaustive
@each_label
@on_ranks(2)
def test_each_dtype_through_the_torch_op(mesh, label):
    info = BY_LABEL[label]
    for dtype in filter(lambda dtype: dtype not in NOT_IN_GLOO, info.dtypes):
        args = info.sample(dtype)
        placements = [Shard(0) if isinstance(arg, torch.Tensor) else None for arg in args]
        check(mesh, info.function, args, placements, sharded=info.op)


@pytest.mark.exhaustive
@each_label
@on_ranks(2, 2)
def test_a_mesh_of_two_dimensions(mesh, label):
    info = BY_LABEL[label]
    args = info.sample(wide_dtype(info))
    first = tensor_positions(args)[0]
    choices = Shard(0), Shard(args[first].ndim - 1), Replicate()
    for placements in itertools.product(choices, choices[:2]):
        check(mesh, info.function, args, [*[None] * first, list(placements)])

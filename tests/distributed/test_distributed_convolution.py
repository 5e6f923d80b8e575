"""Convolutions on DTensors, against one process."""

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.distributed.checks import check, place, whole
from tests.helpers.distributed.ranks import on_ranks


def sample(batch=3):
    return torch.randn(batch, 6, 6, 4).double(), torch.randn(3, 3, 4, 2).double(), 2, "SAME"


@on_ranks(2)
def test_by_batch_only_the_filters_gradient_is_sent(mesh):
    for function, batch in (tfops.conv2d, 3), (tfops.depthwise_conv2d, 1):
        args = sample(batch)
        assert check(mesh, function, args, [Shard(0)]) == [args[1].numel()]


@on_ranks(2)
def test_a_bias(mesh):
    def convolve(x, filters, bias):
        return tfops.conv2d(x, filters, 2, "SAME", bias=bias)

    for placements in [Shard(0)], [None, None, Shard(0)]:
        check(mesh, convolve, (*sample()[:2], torch.randn(2).double()), placements)


@on_ranks(2)
def test_any_placement_to_second_order(mesh):
    order = 2
    if torch.__version__ < "2.13":
        order = 1
        with pytest.raises(NotImplementedError, match="conv2d: create_graph=True"):
            check(mesh, tfops.conv2d, sample(), [Shard(0)], order=2)
    for placement in Shard(0), Shard(1), Shard(3), Partial():
        check(mesh, tfops.conv2d, sample(), [placement], order, upstream=Replicate())
    check(mesh, tfops.conv2d, sample(), [Shard(0), Shard(3)], order, upstream=Partial())
    check(mesh, tfops.conv2d, sample(), [None, Shard(3)], order)


@on_ranks(2)
def test_func_transforms_are_refused(mesh):
    x, *rest = sample()
    with pytest.raises(NotImplementedError, match="conv2d: DTensors are not supported under"):
        torch.func.grad(lambda x: tfops.conv2d(x, *rest).sum())(place(x, mesh, Shard(1)))


@pytest.mark.exhaustive
@on_ranks(2)
def test_compile(mesh):
    x, filters, *rest = sample()
    found = []
    compiled = torch.compile(tfops.conv2d, fullgraph=True, backend="aot_eager")
    for function, placement in (compiled, Shard(0)), (tfops.conv2d, None):
        out = whole(function(place(x, mesh, placement), filters.requires_grad_(), *rest))
        found.append([out, torch.autograd.grad(out.sin().sum(), filters)])
    assert_close(*found)

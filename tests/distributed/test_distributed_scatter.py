"""torch_scatter's functions on DTensors: any dimension but the reduced one stays cut."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

from tests.helpers.distributed.checks import check
from tests.helpers.distributed.ranks import on_ranks
from torch_tfops import scatter


@pytest.mark.exhaustive
@on_ranks(2)
def test_each_placement(mesh):
    src = torch.randn(3, 5, 2).double()
    for index in torch.randint(4, (5,)), torch.randint(4, (1, 5)), torch.randint(4, (3, 5, 2)):
        for reduce in "mean", "max":

            def function(src, index, reduce=reduce):
                return scatter.scatter(src, index, 1, None, 4, reduce)

            for placements in [Shard(0), None], [Shard(1), Replicate()], [Shard(2), Shard(0)]:
                check(mesh, function, (src, index), placements)

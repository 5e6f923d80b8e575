"""Under Inductor, a bias and a relu before a max pool get their gradients at the pooled size."""

import pytest
import torch

import torch_tfops as tfops
from tests.helpers.inductor_graphs import check

SHAPE = 2, 7, 7, 3


def sample(device):
    """With ties, zeros, infinities, and windows that hold only NaN."""
    x = torch.randint(-3, 3, SHAPE).float()
    x[0, :3, :3, 0], x[1, 2, 2], x[1, 5, 5, 1], x[0, 4:, 4:] = torch.nan, torch.nan, torch.inf, -9
    return x.to(device), torch.tensor([1.0, 0.0, -1.0], device=device)


def pool(x, layout="NHWC", **options):
    return tfops.max_pool2d(x, 3, 2, "SAME", layout, **options)


BLOCKS = {
    "channels last": lambda x, b: pool((x + b).relu()),
    "NaNs propagate": lambda x, b: pool((x + b).relu(), propagate_nans=True),
    "no relu": lambda x, b: pool(x + b),
    "a channels-last view": lambda x, b: pool((x + b).permute(0, 3, 1, 2).relu(), "NCHW"),
    "channels first": lambda x, b: pool((x + b[:2, None, None, None]).relu(), "NCHW"),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_backward_only_writes_the_input_size(name, device):
    compiled = check(BLOCKS[name], *sample(device), dynamic=name == "channels last")
    (scatter,) = (node for node in compiled.graphs[1].nodes if "_pool_scatter" in str(node.target))
    readers = [user for node in (scatter, *scatter.users) for user in node.users]
    assert all(node.op == "output" or "permute" in str(node.target) for node in readers)
    assert not any(x.dtype == torch.bool for x in compiled.tensors_of(compiled.graphs[0]))


def used_again(x, b):
    y = (x + b).relu()
    return pool(y) + y[:, :4, :4]


LOOKALIKES = {
    "used again": used_again,
    "transposed": lambda x, b: pool((x + b).relu().transpose(1, 2)),
    "a bias for each row": lambda x, b: pool((x + x[0, :, 6:, :1] * b).relu()),
    "another mask": lambda x, b: pool(torch.where(x + b <= 0, 0, x)),
    "another threshold": lambda x, b: pool(torch.threshold(x + b, 1.0, -5.0)),
    "another value": lambda x, b: pool(torch.threshold(x + b, 0.0, 5.0)),
    "a mask of its own": lambda x, b: pool(torch.where((y := x + b) <= 0, 0, y)),
    "average": lambda x, b: tfops.avg_pool2d((x + b).relu(), 3, 2, "SAME"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_keep_their_values(name):
    check(LOOKALIKES[name], *sample("cpu"))


def test_a_tie_that_the_bias_makes_goes_to_the_first():
    x = torch.tensor([1.0, 1.0 + 2**-20]).view(1, 1, 2, 1)
    check(BLOCKS["channels last"], x, torch.tensor([1024.0]), rtol=0, atol=0)

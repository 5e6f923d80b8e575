"""Under Inductor, a network neither transposes its images nor stores masks of bools."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.inductor_graphs import value_and_gradients

BATCH, SIDE, CHANNELS = 2, 6, 80  # with fewer channels, Inductor runs no layout pass


def plain(x, filters, bias):
    for _ in range(2):
        x = tfops.relu(tfops.conv2d(x, filters / 27, 1, "SAME") + bias)
    return x * 2


def depthwise(x, filters, bias):
    x = tfops.depthwise_conv2d(x, filters[..., :1], 1, "SAME")
    return tfops.relu6(tfops.fused_batch_norm(x, bias + 4, bias)[0]) * 2


def by_torch(x, filters, bias):
    for _ in range(2):
        x = torch.conv2d(x.movedim(3, 1), filters.permute(3, 2, 0, 1), padding=1).movedim(1, 3)
        x = (x + bias).relu()
    return x * 2


def residual(x, filters, bias):
    for vectors in filters[0, :, :4].abs():
        y = tfops.conv2d(x, filters / 27, 1, "SAME", bias=bias)
        x = tfops.relu(x + tfops.batch_normalization(y, *vectors, 0.1))
    return x * 2


def images_made_by(network, run=value_and_gradients):
    """The dtype of each, and whether its channels are dense."""
    shapes = (BATCH, SIDE, SIDE, CHANNELS), (3, 3, CHANNELS, CHANNELS), (CHANNELS,)
    args = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        found, code = run_and_get_code(run, torch.compile(network), *args)
    assert_close(found, run(network, *args))
    pattern = rf"empty_strided_cpu\(\(({BATCH}(?:, \d+){{3}})\), \((.*?)\), torch\.(\w+)"
    return {
        (dtype, strides.split(", ")[shape.split(", ").index(str(CHANNELS))] == "1")
        for shape, strides, dtype in re.findall(pattern, "\n".join(code))
    }


@pytest.mark.parametrize("network", [plain, depthwise])
def test_images_stay_channels_last_and_no_mask_is_saved(network):
    assert images_made_by(network) == {("float64", True)}


def test_images_stay_channels_last_in_inference():
    assert ("float64", False) not in images_made_by(residual, lambda f, *args: f(*args))


@pytest.mark.exhaustive
def test_inductor_still_does_both_around_torchs_own_convolutions():
    dtypes, are_dense = zip(*images_made_by(by_torch), strict=True)
    assert "bool" in dtypes and not all(are_dense)

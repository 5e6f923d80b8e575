"""The CUDA kernel against two matrix products: on a GPU, or run by test_cuda_emulator.py."""

import pytest
import torch

from tests.helpers.cuda.harness import assert_same, clean_state, run_cuda  # noqa: F401
from tests.helpers.image.resampling import RESAMPLE, SIZES, arguments, by_products

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize("channels", [0, 1, 3, 35])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_both_orders_of_the_passes(sizes, channels, dtype):
    images, *taps = arguments(sizes, channels, dtype)
    for view in images, images.mT.contiguous().mT:
        assert_same(run_cuda(RESAMPLE, view, *taps), by_products(images, *taps).contiguous())

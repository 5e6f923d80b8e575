"""The resampling kernel beside two matrix products."""

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.image.resampling import CHANNELS, RESAMPLE, SIZES, arguments, by_products
from tests.helpers.instruction_sets import using_isa
from tests.helpers.kernel_errors import KernelValueError
from tests.helpers.op_info import FLOATS, INTEGERS
from torch_tfops._core import native
from torch_tfops.image import _taps
from torch_tfops.image._primitives import Resample

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
@pytest.mark.parametrize("channels", CHANNELS)
def test_every_instruction_set_and_the_portable_form(channels, dtype):
    for sizes in SIZES:
        args = arguments(sizes, channels, dtype)
        expected = by_products(*args)
        assert torch.equal(Resample.portable(*args), expected)
        for isa in native.ISAS:
            with using_isa(isa):
                assert torch.equal(RESAMPLE(*args), expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_results_larger_than_the_cache(threads, set_threads):
    set_threads(threads)
    for sizes in (30, 50, 701, 667), (300, 500, 71, 67):
        args = arguments(sizes, 3, batch=3)
        assert torch.equal(RESAMPLE(*args), by_products(*args))


VIEWS = {
    "crop": lambda x: x[:, 3:90, 5:-7],
    "every other line": lambda x: x[::2, ::2],
    "colours of RGBA": lambda x: x[..., 1:],
    "alpha": lambda x: x[..., 3:],
    "channels first": lambda x: x.movedim(3, 1).contiguous().movedim(1, 3)[:, 2:],
    "repeated": lambda x: x[:1, :, :1].expand(3, -1, 99, -1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.float16], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_read_in_place(view, dtype):
    images = VIEWS[view](torch.randint(256, (3, 200, 200, 4)).to(dtype))
    for size in [9, 8], [9, 40], [40, 2]:
        expected = tfops.image.resize(images.float().contiguous(), size)
        with torch.profiler.profile(profile_memory=True) as profile:
            out = tfops.image.resize(images, size)
        assert_close(out, expected)
        assert out.is_contiguous()
        assert sum(max(x.self_cpu_memory_usage, 0) for x in profile.events()) < 3 * out.nbytes


def test_large_taps_are_not_kept():
    before = _taps._remembered.cache_info().misses
    tfops.image.resize(torch.ones(5000, 5000, 1, dtype=torch.uint8), [2, 2])
    assert _taps._remembered.cache_info().misses == before


def test_it_is_its_own_transpose():
    images, *taps = arguments(SIZES[0], 3)
    upstream = torch.randint_like(RESAMPLE(images, *taps), 4)
    outs = [function(images.requires_grad_(), *taps) for function in (RESAMPLE, by_products)]
    assert_close(*(torch.autograd.grad(out, images, upstream) for out in outs), rtol=0, atol=0)
    torch.library.opcheck(RESAMPLE, (images, *taps))


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.ones(1, 2, 2, 1).cfloat(), "images must be real"),
        (0, torch.ones(1, 0, 2, 1), "cannot resample 0 pixels"),
        (1, torch.tensor([0, 2]), "tap 1 from 2 to 1"),
        (5, torch.tensor([-1, 0]), "tap 0 from -1"),
        (2, torch.tensor([1, 0]), "out of order"),
        (6, torch.tensor([0, 2]), "tap 1 from 1 to 2"),
        (3, torch.ones(3), r"weights must be float32 of shape \[2\]"),
    ],
)
def test_wrong_arguments_are_refused(place, value, message):
    args = [torch.ones(1, 2, 2, 1), *[torch.arange(2), torch.arange(2), torch.ones(2), 2] * 2]
    args[place] = value
    with pytest.raises(KernelValueError, match=message):
        RESAMPLE(*args)


def test_taps_that_inference_mode_remembered_serve_a_gradient():
    images = torch.ones(1, 3, 17, 1)
    with torch.inference_mode():
        tfops.image.resize(images, [6, 34], "nearest")
    tfops.image.resize(images.requires_grad_(), [6, 34], "nearest").sum().backward()
    assert images.grad.eq(4).all()

"""The CUDA kernels against the CPU kernels: on a GPU, or run by test_cuda_emulator.py."""

import math

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.cuda.harness import (
    EMULATOR,
    assert_same,
    clean_state,  # noqa: F401
    control,
    emulator_only,
    run_cuda,
)
from torch_tfops._core import native
from torch_tfops.pooling._axes import has_taps
from torch_tfops.pooling._windows import Options, place_windows

pytestmark = pytest.mark.kernel

MAX, MAX_WITH_TAPS, FIND, LOCATE, GATHER, SCATTER, AVERAGE, SPREAD = (
    getattr(torch.ops.tfops, f"_pool_{name}").default
    for name in ("max", "max_with_taps", "find", "locate", "gather", "scatter", "average", "spread")
)
DTYPES = [getattr(torch, name) for name in native.DTYPES if "complex" not in name]


def layout(shape, ksize, strides, padding="SAME", data_format=None, pads=(), dilations=(1,)):
    options = Options(ksize, strides, padding, data_format, pads, dilations)
    windows = place_windows("test", shape, options, None, across_channels=True)
    return shape, windows.output_shape, windows.axes, windows.inner_dims


LAYOUTS = {
    "channels first": layout((2, 3, 7, 9), [3], [2], data_format="NCHW"),
    "stride 1": layout((2, 5, 6, 4), [3], [1]),
    "wide window": layout((1, 4, 13, 3), [2, 7], [1, 3]),
    "gaps between windows": layout((2, 17, 4), [2], [5], "VALID"),
    "explicit": layout((1, 3, 4, 4), [3, 4], [2, 1], "EXPLICIT", pads=[0, 0, 2, 2, 0, 3, 0, 0]),
    "dilated": layout((2, 7, 11, 4), [2, 4], [1], "VALID", dilations=[4, 3]),
    "3-D": layout((2, 4, 5, 3, 4), [3, 2, 2], [2, 1, 2]),
    "across channels": layout((2, 3, 2, 12), [1, 1, 1, 3], [1, 1, 1, 3]),
    "no taps": layout((1, 18, 17, 2), [16], [7, 9]),
    "huge window": layout((2, 3, 4, 4), [2**62, 2**33], [2, 2**40]),
    "empty": layout((0, 5, 5, 4), [3], [2]),
}


def make_data(shape, dtype, special=False):
    """Few values, which tie often and add without rounding."""
    if not dtype.is_floating_point:
        return torch.randint(-(2**63), 2**63 - 1, (7,))[torch.randint(7, shape)].to(dtype)
    values = [-2, 0, 1, 3]
    if special:
        values += [math.nan] * 9 + [-math.inf] * 5
    return torch.tensor(values, dtype=dtype)[torch.randint(len(values), shape)]


def calls(layout, dtype):
    shape, output_shape, *windows = layout
    input = make_data(shape, dtype, special=True)
    values, grad = make_data(shape, dtype), make_data(output_shape, dtype)
    for nans in (False, True) if dtype.is_floating_point else (False,):
        yield MAX, (input, *windows, nans)
        search = input, MAX(input, *windows, nans), *windows, nans, nans
        yield FIND, search
        yield FIND, (input, grad, *windows, nans, not nans)
        if not dtype.is_floating_point:
            return
        choices = [FIND(*search)]
        if has_taps(windows[0]):
            yield MAX_WITH_TAPS, (input, *windows, nans)
            choices.append(MAX_WITH_TAPS(input, *windows, nans)[1])
            yield LOCATE, (choices[1], *windows)
        for chosen in choices:
            yield GATHER, (values, chosen, *windows)
            yield SCATTER, (grad, chosen, *windows)
    yield AVERAGE, (values, *windows)
    yield SPREAD, (grad, *windows)


def check(layout, dtype=torch.float32):
    for op, args in calls(layout, dtype):
        # The devices round the terms of a spread in different ways.
        (assert_close if op is SPREAD else assert_same)(run_cuda(op, *args), op(*args))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_kind_of_window(layout):
    check(layout)


@pytest.mark.parametrize("channels", [3, 4, 8])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_pack(dtype, channels):
    check(layout((2, 5, 4, channels), [3], [2]), dtype)


def test_misaligned_and_strided_tensors():
    for op, args in calls(LAYOUTS["stride 1"], torch.float32):
        expected = run_cuda(op, *args)
        for index, arg in enumerate(args):
            if isinstance(arg, torch.Tensor):
                shifted = arg.new_empty(arg.numel() + 1)[1:].view(arg.shape).copy_(arg)
                for other in shifted, arg.mT.contiguous().mT:
                    assert_same(run_cuda(op, *args[:index], other, *args[index + 1 :]), expected)


def test_overlapping_sums_repeat_in_any_order_of_threads():
    for op, (first, *rest) in calls(LAYOUTS["stride 1"], torch.float32):
        args = (first if op is LOCATE else torch.randn_like(first)), *rest
        expected = run_cuda(op, *args)
        if EMULATOR:
            control("runs_backwards").value ^= 1
        assert_same(run_cuda(op, *args), expected)


def test_long_sums_do_not_stall():
    shape, _, *windows = layout((1, 2**15, 1), [2**15], [1], "VALID")
    input = torch.ones(shape)
    input[0, 0] = 2**24 + 2**15 + 2
    assert run_cuda(AVERAGE, input, *windows).item() == pytest.approx(2**9 + 2)


def test_wild_choices_touch_nothing_outside():
    shape, output_shape, *windows = LAYOUTS["explicit"]
    taps = torch.randint(256, output_shape, dtype=torch.uint8) // torch.randint(1, 30, output_shape)
    for choices in taps.byte(), torch.randint(-(2**63), 2**63 - 1, output_shape) >> taps % 64:
        assert run_cuda(GATHER, torch.ones(shape), choices, *windows).le(1).all()
        total = run_cuda(SCATTER, torch.ones(output_shape), choices, *windows).sum()
        assert total <= choices.numel()


@emulator_only
@pytest.mark.parametrize("limit", [0, 4 * 7 * 9], ids=["64 bits", "several launches"])
def test_sizes_beyond_32_bits(limit):
    control("largest_32_bit_index").value = limit
    check(layout((3, 5, 7, 9), [3], [2], data_format="NCHW"))
    check(LAYOUTS["dilated"])


@emulator_only
def test_every_launch_is_checked():
    for op, args in calls(LAYOUTS["stride 1"], torch.float32):
        control("calls_until_error").value = 0
        with pytest.raises(RuntimeError, match=r"_pool\w*: CUDA error"):
            run_cuda(op, *args)


@pytest.mark.parametrize("op", [MAX, MAX_WITH_TAPS], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_max_of_zero_is_never_negative(op, dtype):
    shape, _, *windows = LAYOUTS["stride 1"]
    input = torch.where(torch.rand(shape) < 0.1, 0.0, -0.0).to(dtype)
    out = run_cuda(op, input, *windows, False)
    assert not (out if op is MAX else out[0]).signbit().any()

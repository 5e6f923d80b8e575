"""The native kernels on every way to walk a layout, against arithmetic in float64."""

import math

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.batch_norm.reference import huge_values
from tests.helpers.instruction_sets import using_isa
from tests.helpers.kernel_errors import KernelValueError
from tests.helpers.op_info import FLOATS
from torch_tfops._core import native
from torch_tfops.batch_norm import _portable

pytestmark = pytest.mark.kernel

OPS = torch.ops.tfops
AXES, SUMMED = [0, 2], [1, 3]

# Groups, outer, channels and inner.
LAYOUTS = {
    "one element": (1, 1, 1, 1),
    "one row": (1, 1, 37, 1),
    "joined rows and a rest": (1, 1543, 3, 1),
    "rows too odd to join": (1, 131, 127, 1),
    "several tiles down": (1, 1100, 64, 1),
    "several tiles across": (1, 130, 1030, 1),
    "small groups": (9, 5, 6, 1),
    "short runs as columns": (2, 67, 5, 7),
    "short runs in several strips": (1, 9, 45, 49),
    "short runs of few rows": (1, 3, 1030, 5),
    "runs": (2, 3, 5, 196),
    "runs of several blocks": (1, 6, 7, 2500),
    "a run with a short last tile": (1, 1, 2, 2**16 + 3),
}
# Large enough for streaming stores, which need whole vectors, and for several threads.
LARGE = [
    (1, 33_001, 64, 1),
    (1, 43, 64, 784),
    (1, 704_000, 3, 1),
    (1, 17, 2560, 49),
    (1, 43, 63, 785),
]


def spread(vector):
    return vector.double()[:, None, :, None]


def run_all(x, grad, center, scale, offset, weight):
    return [
        *OPS._channel_sums(x, grad, center, AXES),
        *OPS._channel_scale_and_sums(x, grad, center, scale, AXES),
        OPS._channel_affine(x, center, scale, offset, grad, weight, AXES),
        OPS._channel_normalize(x, center, 4**weight, scale, offset, 0.0, AXES),
        *OPS._channel_moments(x, AXES),
    ]


def operands(layout, dtype, make):
    wide = torch.promote_types(dtype, torch.float32)
    return *make((2, *layout)).to(dtype), *make((4, layout[0], layout[2])).to(wide)


def check_exactly(layout, dtype, device):
    """Small integers, whose sums do not round: one element lost or repeated would show."""
    inputs = operands(layout, dtype, lambda shape: torch.randint(-3, 4, shape, device=device))
    x, grad = inputs[0].double(), inputs[1].double()
    center, scale, offset, weight = map(spread, inputs[2:])
    sums = grad.sum(SUMMED), (grad * (x - center)).sum(SUMMED)
    line = (x - center) * scale
    expected = [
        *sums,
        *sums,
        grad * scale,
        line + offset + grad * weight,
        line / 2**weight + offset,
    ]
    *found, mean, variance = run_all(*inputs)
    for ours, exact in zip(found, expected, strict=True):
        assert torch.equal(ours, exact.to(ours.dtype))
    assert_close(mean, x.mean(SUMMED).to(mean.dtype))
    assert_close(variance, x.var(SUMMED, correction=0).to(mean.dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, dtype, kernel_device):
    check_exactly(LAYOUTS[layout], dtype, kernel_device)


@pytest.mark.parametrize("layout", LARGE, ids=str)
def test_large_layouts(layout, device):
    check_exactly(layout, torch.float32, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_streaming_stores_of_other_sizes(dtype):
    check_exactly((1, 48_000 * 2 // dtype.itemsize, 64, 1), dtype, "cpu")


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), *LARGE[:2]], ids=str)
def test_bits_depend_on_neither_threads_nor_instruction_set(layout, set_threads):
    inputs = operands(layout, torch.float32, torch.randn)
    set_threads(1)
    expected = run_all(*inputs)
    set_threads(3)
    for isa in native.ISAS:
        with using_isa(isa):
            assert all(map(torch.equal, run_all(*inputs), expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("first", [10_000, 10_010, 0], ids=["typical", "far", "outlier"])
@pytest.mark.parametrize("layout", [(1, 20_000, 3, 1), (1, 40, 9, 49), (1, 7, 2, 3136)], ids=str)
def test_a_mean_of_ten_thousand_deviations(layout, first, dtype, kernel_device):
    x = torch.randn(layout, dtype=dtype) + 10_000
    x[:, 0, :, 0] = first  # the element that sums are measured from
    mean, variance = tfops.moments(x.to(kernel_device), SUMMED)
    centered = x.double() - 10_000
    assert_close(mean.cpu(), (centered.mean(SUMMED) + 10_000).to(dtype))
    # Measuring from an outlier costs as many digits as there are in the number of terms.
    tolerance = {torch.float32: 1e-5 if first else 1e-4, torch.float64: 1e-10}[dtype]
    assert_close(
        variance.cpu().double(), centered.var(SUMMED, correction=0), rtol=tolerance, atol=0
    )


@pytest.mark.parametrize("layout", ["several tiles down", "runs", "short runs of few rows"])
def test_constants_and_values_that_are_not_finite(layout, kernel_device):
    x = torch.full(LAYOUTS[layout], 0.1, device=kernel_device)
    x[0, 0, 0, 0], x[0, -1, 1, -1], x[0, 1, 2, 0] = math.inf, -math.inf, math.nan
    mean, variance = (moment[0, :4].cpu() for moment in tfops.moments(x, SUMMED))
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    assert_close(mean, torch.tensor([math.inf, -math.inf, math.nan, 0.1]), **exactly)
    assert_close(variance, torch.tensor([math.nan, math.nan, math.nan, 0]), **exactly)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [(1, 2, 5, 1), (1, 1100, 64, 1), (2, 2, 5, 2500)], ids=str)
def test_moments_of_values_near_the_limit(layout, dtype, kernel_device):
    x, expected = huge_values(layout, dtype)

    def masked(x, axes):
        padded = torch.cat([x, torch.full_like(x, math.nan)], 1)
        return OPS._channel_normalize_masked(padded, None, None, ~padded.isnan(), 0.1, axes)[1:]

    for moments in OPS._channel_moments, _portable.moments, masked:
        assert_close(
            moments(x.to(kernel_device), AXES), expected, check_device=False, atol=0, rtol=1e-6
        )


def test_long_sums_do_not_stall(kernel_device):
    x = torch.tensor([1, 0], dtype=torch.bfloat16, device=kernel_device).repeat(2**24 + 2**20)
    assert [moment.item() for moment in tfops.moments(x, 0)] == [0.5, 0.25]


CALLS = {
    "_channel_moments": "A",
    "_channel_sums": "AAV",
    "_channel_scale_and_sums": "AAVV",
    "_channel_affine": "AVVVAV",
    "_channel_normalize": "AVVVVe",
    "_channel_normalize_batch": "AVVe",
    "_channel_normalize_batch_grad": "AAVVVe",
    "_channel_normalize_masked": "AVVMe",
}


@pytest.mark.parametrize("name", CALLS)
def test_internal_ops_check_each_argument(name):
    array, vector, mask = torch.ones(5, 3), torch.ones(3), torch.ones(5, 1, dtype=torch.bool)
    good = {"A": array, "V": vector, "M": mask, "e": 0.1, "x": [1]}
    bad = {
        "A": [array.long(), array.cfloat(), array[0, 0], array.to_sparse()],
        "V": [vector[:2], vector[None], vector.double(), vector.to("meta")],
        "M": [mask[:1], mask[:, 0], mask.repeat(1, 2), mask.float()],
        "e": [],
        "x": [[2], [-1], [1, 1], [1, 0]],
    }
    op, kinds = getattr(OPS, name), CALLS[name] + "x"
    args = [good[kind] for kind in kinds]
    op(*args)
    refusals = KernelValueError, ValueError  # Python makes some of the checks
    for position, kind in enumerate(kinds):
        unlike_x = [array[:4], array.half()] if kind == "A" and position else []
        for value in bad[kind] + unlike_x:
            is_sparse = isinstance(value, torch.Tensor) and value.is_sparse
            error, text = (RuntimeError, "[Ss]parse") if is_sparse else (refusals, " must ")
            with pytest.raises(error, match=text):
                op(*args[:position], value, *args[position + 1 :])


def test_huge_shapes_give_a_result_or_an_error():
    one = torch.ones(1, 1, 1)
    assert OPS._channel_total(one[:0].expand(0, 2**58, 1), [2]).tolist() == [0]
    assert OPS._channel_moments(one[:0].expand(0, 2**58, 1), [0, 1])[0].shape == (0, 2**58)
    for shape, axes in [((2**58, 1, 1), [2]), ((0, 2**58, 1), [1]), ((0, 2**31, 2**31), [1, 2])]:
        with pytest.raises(RuntimeError, match="_channel_moments: out of memory"):
            OPS._channel_moments(one[: shape[0]].expand(shape), axes)


def test_a_second_term_needs_both_its_factors():
    array, vector = torch.ones(5, 3), torch.ones(3)
    for pair in (array, None), (None, vector):
        with pytest.raises(KernelValueError, match="other and weight must be given together"):
            OPS._channel_affine(array, vector, vector, vector, *pair, [1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_outputs_round_as_torch_does(dtype, kernel_device):
    ties_and_limits = torch.tensor(
        [0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, -1, 1]
    )
    bits = torch.cat([ties_and_limits, torch.randint(-(2**31), 2**31, (500,))])
    offset = bits.int().view(torch.float32).to(kernel_device)
    x = torch.zeros_like(offset, dtype=dtype)[None]
    found = tfops.batch_norm_with_global_normalization(x, x[0], x[0], offset, None, 1, False)
    assert_close(found[0], offset.to(dtype), rtol=0, atol=0, equal_nan=True)

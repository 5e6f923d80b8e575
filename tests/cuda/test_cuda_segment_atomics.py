"""The sums that integer atomics take are exact, and then rounded once."""

import math

import pytest
import torch

from tests.helpers.cuda.harness import EMULATOR, assert_same, clean_state, control, run_cuda  # noqa: F401
from tests.helpers.cuda.segment_cases import REDUCE, check, exact_data, ids_with_lengths

pytestmark = pytest.mark.kernel

ROWS = 2048  # the fewest that take atomics
LARGEST, SMALLEST = torch.finfo(torch.float32).max, 2.0**-149


@pytest.fixture(params=["wide bins", "narrow bins"] if EMULATOR else ["by size"])
def bins(request, clean_state):  # noqa: F811
    if request.param == "narrow bins":
        control("fewest_rows_for_narrow_bins").value = 0


def check_exact(data, ids, count):
    expected = [math.fsum(data[ids == segment].tolist()) for segment in range(count)]
    expected = torch.tensor(expected, dtype=torch.float64).float()
    actual = run_cuda(REDUCE, data, ids, count, "sum", None)
    assert_same(actual.view(torch.int32), expected.view(torch.int32))


def random_floats(lowest_exponents, spread):
    """Any sign and fraction. The exponents are biased, so 0 gives subnormal numbers."""
    size = lowest_exponents.shape
    exponents = (lowest_exponents + torch.randint(spread, size)).clamp(max=254)
    magnitudes = (exponents << 23 | torch.randint(2**23, size)).int().view(torch.float32)
    return torch.where(torch.rand(size) < 0.5, magnitudes, -magnitudes)


@pytest.mark.usefixtures("bins")
@pytest.mark.parametrize("spread", [1, 20, 255])
def test_floats_of_every_size(spread):
    ids = torch.randint(255, (2 * ROWS,))
    check_exact(random_floats(ids * (spread < 255), spread), ids, 255)


@pytest.mark.usefixtures("bins")
def test_huge_terms_that_cancel_leave_the_tiny_ones():
    ids = torch.randint(200, (ROWS,))
    huge, tiny = random_floats(ids, 255), random_floats(ids // 8, 3)
    check_exact(torch.cat([huge, tiny, -huge]), ids.repeat(3), 200)


@pytest.mark.usefixtures("bins")
def test_edges_of_the_range():
    cases = [
        ([LARGEST, LARGEST, -LARGEST], LARGEST),
        ([LARGEST, LARGEST], math.inf),
        ([-LARGEST, -(2.0**103)], -math.inf),
        ([LARGEST, 2.0**102], LARGEST),
        ([LARGEST, SMALLEST, -LARGEST], SMALLEST),
        ([2.0**-126, -SMALLEST], 2.0**-126 - SMALLEST),
        ([2.0**18, *[-(2.0**17 - 2.0**-7)] * 2], 2.0**-6),  # across two bins
        ([2.0**24, 1, 1], 2.0**24 + 2),
        ([math.inf, -LARGEST, -LARGEST, math.inf], math.inf),
        ([-math.inf, 1], -math.inf),
        ([math.inf, -math.inf], math.nan),
        ([-math.nan, 1], math.nan),
        ([], 0),
    ]
    terms = [term for terms, _ in cases for term in terms]
    ids = [segment for segment, (terms, _) in enumerate(cases) for _ in terms]
    data, ids = torch.tensor(terms + [math.nan] * ROWS), torch.tensor(ids + [-1] * ROWS)
    expected = torch.tensor([total for _, total in cases])
    assert_same(run_cuda(REDUCE, data, ids, len(cases), "sum", None), expected)


@pytest.mark.parametrize("width", range(1, 9))
def test_every_width(width):
    if EMULATOR:
        control("threads_to_fill_a_gpu").value = 512  # several batches for each block
    ids = torch.cat([ids_with_lengths([1500, 0, 3], dropped=7), torch.randint(3, 900, (1600,))])
    for reduction in "mean", "max":
        check(exact_data((len(ids), width), torch.float32), ids, 900, reduction)

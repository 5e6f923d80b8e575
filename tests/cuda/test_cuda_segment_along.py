"""The CUDA kernels of `scatter` against their portable forms."""

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.cuda.harness import (
    assert_same,
    clean_state,  # noqa: F401
    control,
    emulator_only,
    run_cuda,
    take_failed_assertions,
)
from tests.helpers.cuda.segment_cases import exact_data, method, use_method  # noqa: F401
from torch_tfops import scatter
from torch_tfops._core import dtypes, native
from torch_tfops.scatter._shortcuts import AddRuns, IndexSoftmax
from torch_tfops.segment._along._primitives import AddAlong, ExtremumAlong, PlaceAlong, TakeAlong

pytestmark = pytest.mark.kernel

INF, NAN = torch.inf, torch.nan
DTYPES = sorted({getattr(torch, name) for name in native.DTYPES} - dtypes.WIDE_UNSIGNED, key=str)
# The shapes of src and index, dim, and the number of segments.
LAYOUTS = {
    "rows": ((41, 8), (41,), 0, 9),
    "elements": ((301,), (301,), 0, 2),
    "shared": ((3, 17, 2), (17,), 1, 5),
    "last": ((4, 19), (4, 19), -1, 6),
    "heads": ((2, 2, 9, 2, 3, 4), (2, 1, 9, 1, 3), 2, 4),
    "sparse": ((9, 5), (9, 5), 0, 40),
    "no elements": ((2, 0, 3), (2, 0, 3), 1, 4),
    "no columns": ((5, 0), (5,), 0, 4),
}


def check(primitive, *args):
    assert_same(run_cuda(primitive.overload, *args, "test"), primitive.portable(*args, "test"))


def check_all(layout, dtype, may_drop):
    shape, index_shape, dim, size = layout
    src, index = exact_data(shape, dtype), torch.randint(-may_drop, size + may_drop, index_shape)
    table = exact_data(
        torch.Size(size if each == dim % src.ndim else n for each, n in enumerate(shape)), dtype
    )
    for is_mean in (False, True) if dtype.is_floating_point else (False,):
        check(AddAlong, src, index, dim, size, is_mean, may_drop)
        check(TakeAlong, table, index, dim, size, is_mean, may_drop)
    for largest in () if dtype.is_complex else (False, True):
        check(ExtremumAlong, src, index.int(), dim, size, largest, may_drop)
        _, winners = ExtremumAlong.portable(src, index, dim, size, largest, may_drop, "test")
        check(PlaceAlong, table, winners, dim, shape[dim], False, True)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.usefixtures("method")
def test_each_layout(layout):
    for may_drop in False, True:
        check_all(layout, torch.float32, may_drop)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_dtype(dtype):
    for name in "rows", "last":
        check_all(LAYOUTS[name], dtype, True)


@emulator_only
@pytest.mark.parametrize("name", ["last", "sparse"])
def test_beyond_32_bits(name):
    use_method("radix sort")
    control("largest_32_bit_index").value, control("runs_backwards").value = 0, 1
    check_all(LAYOUTS[name], torch.float32, True)


def test_long_segments_in_a_sparse_table():
    use_method("radix sort")
    index = (torch.rand(400, 2) ** 30 * 2000).long() - (torch.rand(400, 2) < 0.02).long() * 9999
    check(AddAlong, exact_data((400, 2, 3), torch.float32), index, 0, 2000, True, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_an_extremum_skips_nan_and_takes_the_first_of_a_tie(dtype):
    src = torch.tensor([NAN, -NAN, -0.0, 0.0, 0.0, -0.0, -INF, NAN, NAN, INF, 2, 2], dtype=dtype)
    for largest in False, True:
        args = src, torch.arange(12) // 2, 0, 7, largest, False, "test"
        best, winners = run_cuda(ExtremumAlong.overload, *args)
        assert winners.tolist() == [12, 2, 4, 6, 9, 10, 12]
        assert best.tolist() == [0, 0, 0, -INF, INF, 2, 0]
        assert best[1:3].signbit().tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.int8], ids=str)
def test_the_limits_of_integers_can_win(dtype):
    src = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    for largest in False, True:
        check(ExtremumAlong, src, torch.arange(2), 0, 3, largest, False)


def test_the_index_sets_the_size_in_any_form():
    src, index = exact_data((6, 4), torch.float32), torch.tensor([0, 4, 1, 1, 0, 2])
    for form in index, index.int(), index[:, None].expand(6, 4), index.repeat(2)[::2]:
        for x in (
            src,
            src.t().contiguous().t(),
            torch.cat([src[0, :1], src.flatten()])[1:].view(6, 4),
        ):
            check(AddAlong, x, form, 0, None, False, False)
    check(AddAlong, src[:, :0], index, 0, None, False, False)
    check(ExtremumAlong, src[:0], index[:0], 0, None, True, False)


@emulator_only
@pytest.mark.parametrize("bad", [-1, 3, 2**32, -(2**63)])
@pytest.mark.usefixtures("method")
def test_a_bad_index_asserts_unless_it_may_be_dropped(bad):
    src, ids = torch.ones(3, 2), torch.tensor([0, bad, 2])
    for index in ids, torch.stack([ids, ids], 1):
        for primitive in AddAlong, TakeAlong, PlaceAlong, ExtremumAlong:
            check(primitive, src, index, 0, 3, False, True)
            assert take_failed_assertions() == 0
            run_cuda(primitive.overload, src, index, 0, 3, False, False, "test")
            assert take_failed_assertions() > 0
    for x, size in (src, 3), (src, 0), (src[:, :0], 3):
        run_cuda(AddAlong.overload, x, ids, 0, size, False, False, "test")
        assert take_failed_assertions() > 0
        run_cuda(IndexSoftmax.overload, x, ids, size, "test")
        assert take_failed_assertions() > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [0, 1, 8])
def test_runs(dtype, width):
    use_method("radix sort")  # whose few lanes give these rows a level of nodes
    src = exact_data((2100, width), dtype)
    for offsets in [0, 2100], [70, 70, 200, 201, 1999], [0, 64, 128, 2048, 2048], [5]:
        indptr = torch.tensor(offsets)
        check(AddRuns, src, indptr, False)
        check(AddRuns, src.t().contiguous().t(), indptr.int(), True)
    check(AddRuns, src[:0], torch.tensor([0, 0]), True)


@emulator_only
@pytest.mark.parametrize("offsets", [[-1, 4], [0, 301], [0, 200, 2, 300], [0, 2**63 - 1, 4], [-1]])
def test_bad_offsets_assert(offsets):
    use_method("radix sort")
    for width in 0, 2:
        run_cuda(AddRuns.overload, torch.ones(300, width), torch.tensor(offsets), False, "test")
        assert take_failed_assertions() > 0


@pytest.mark.usefixtures("method")
def test_softmax_has_the_nans_of_torchs():
    src = torch.tensor(
        [[-INF, -INF], [INF, 1], [INF, INF], [NAN, 1], [-INF, 3], [9e9, 9e9], [1, 2]]
    )
    ids = torch.arange(14) // 2
    found = run_cuda(IndexSoftmax.overload, src.flatten(), ids, 8, "test")
    assert_close(found, src.softmax(1).flatten(), equal_nan=True)
    assert_close(found, scatter.scatter_softmax(src.flatten(), ids), equal_nan=True)

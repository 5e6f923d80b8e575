"""Every kernel, on every instruction set, at sizes that reach each walk and each shape of row."""

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.instruction_sets import using_isa
from tests.helpers.op_info import INTEGERS
from tests.helpers.segment import reference
from tests.helpers.segment.reference import DTYPES, REDUCTIONS, function, make_data, make_ids
from torch_tfops._core import native
from torch_tfops.segment._rows import _portable

pytestmark = pytest.mark.kernel

each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)
each_reduction_and_dtype = pytest.mark.parametrize(
    ("reduction", "dtype"),
    [(name, dtype) for name in REDUCTIONS for dtype in DTYPES[name]],
    ids=str,
)

# Around each vector and tile size, for 16-, 32- and 64-byte vectors.
WIDTHS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 31, 32, 33, 64, 65, 75, 128, 131, 300)

# Large enough for several threads: kind of ids, rows, width, segments.
LARGE = {
    "blocks": ("uniform", 150_001, 1, 37),
    "blocks of far tables": ("dropped", 900_001, 1, 140_000),
    "blocks of wide rows": ("skewed dropped", 20_011, 67, 50),
    "owners": ("skewed dropped", 100_003, 3, 150_001),
    "owners of wider rows": ("uniform", 40_009, 20, 30_011),
    "sorting, with long segments": ("skewed dropped", 40_009, 35, 9_001),
    "sorting into more segments than rows": ("uniform", 1_009, 33, 30_011),
    "sorted, with long segments": ("sorted skewed dropped", 300_007, 1, 1_000),
    "sorted wide rows": ("sorted skewed", 6_007, 133, 300),
    "one segment": ("uniform", 100_003, 5, 1),
}
each_large = pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)


def all_passes(reduction, data, ids, count, tangent, upstream):
    def reduce(data):
        return function(reduction)(data, ids, count)

    out, pull_back = torch.func.vjp(reduce, data)
    return out, torch.func.jvp(reduce, (data,), (tangent,))[1], *pull_back(upstream)


def check(reduction, dtype, device, kind, rows, width, count, id_dtype=torch.int64):
    data, ids = make_data(reduction, (rows, width), dtype), make_ids(kind, rows, count)
    expected = reference.reduce(reduction, data, ids, count)
    placed = data.to(device), ids.to(device, id_dtype), count
    if dtype in INTEGERS:
        assert_close(function(reduction)(*placed).cpu(), expected)
        return
    seeds = make_data("sum", data.shape, dtype), make_data("sum", expected.shape, dtype)
    found = all_passes(reduction, *placed, *(seed.to(device) for seed in seeds))
    expected = expected, *reference.derivatives(reduction, data, ids, count, *seeds)
    assert_close(found, expected, check_device=False)


@each_reduction_and_dtype
def test_every_width(reduction, dtype, kernel_device):
    for width in WIDTHS:
        check(reduction, dtype, kernel_device, "dropped", 97, width, 5)
        check(reduction, dtype, kernel_device, "uniform", 23, width, 19, torch.int32)
        check(reduction, dtype, kernel_device, "sorted skewed dropped", 531, width, 4)


@each_large
@pytest.mark.parametrize(
    ("reduction", "dtype", "id_dtype"),
    [
        ("sum", torch.float32, torch.int32),
        ("mean", torch.bfloat16, torch.int64),
        ("mean", torch.int32, torch.int32),
        ("prod", torch.float32, torch.int64),
        ("max", torch.float32, torch.int64),
    ],
    ids=str,
)
def test_every_walk(reduction, dtype, id_dtype, case, kernel_device, set_threads):
    set_threads(3)
    check(reduction, dtype, kernel_device, *case, id_dtype)


@each_large
@pytest.mark.parametrize("reduction", ["mean", "prod", "max"])
def test_bits_repeat_for_any_thread_count_and_instruction_set(reduction, case, device, set_threads):
    kind, rows, width, count = case
    data, tangent = (1 + 0.01 * torch.randn(2, rows, width, device=device)).unbind()
    ids, upstream = make_ids(kind, rows, count).to(device), torch.randn(count, width, device=device)
    results = []
    for threads, isa in zip((1, 2, 7), native.ISAS * 3, strict=False):
        set_threads(threads)
        with using_isa(isa):
            results.append(all_passes(reduction, data, ids, count, tangent, upstream))
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_products_of_any_size_have_equal_bits_in_every_instruction_set(dtype):
    data, tangent = torch.randn(2, 600, 3, dtype=dtype).unbind()
    data[::7] *= torch.finfo(dtype).tiny ** 0.5
    data[::53] = 0
    ids, upstream = make_ids("uniform", 600, 40), torch.randn(40, 3, dtype=dtype)
    results = []
    for isa in native.ISAS:
        with using_isa(isa):
            results.append(all_passes("prod", data, ids, 40, tangent, upstream))
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)


@each_large
def test_empty_value_reaches_only_empty_segments(case, kernel_device):
    kind, rows, width, count = case
    data, ids = make_data("max", (rows, width), torch.float16), make_ids(kind, rows, count)
    expected = reference.reduce("max", data, ids, count + 1)
    expected[torch.bincount(ids[ids >= 0], minlength=count + 1) == 0] = 0.5
    found = function("max")(
        data.to(kernel_device), ids.to(kernel_device), count + 1, empty_value=0.5
    )
    assert torch.equal(found.cpu(), expected)


@each_large
@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_an_id_that_is_too_large_is_found_by_every_walk(reduction, case):
    kind, rows, width, count = case
    data = torch.ones(rows, width)
    for position, value in (0, count), (rows // 2, 2**63 - 1), (rows - 1, 2**32 + count):
        ids = make_ids(kind, rows, count)
        ids[position] = value
        with pytest.raises(IndexError, match=f"has {value} at position {position},.* = {count}"):
            function(reduction)(data, ids, count)


def test_ids_that_are_sorted_but_for_one(kernel_device, set_threads):
    set_threads(3)
    rows, count = 400_000, 5_000
    data = make_data("sum", (rows, 1), torch.float32)
    for position in 1, rows // 3, rows // 3 + 1, rows // 2 - 1, rows - 2:
        for value in -(2**63), -1, 0, count - 1:
            ids = make_ids("sorted", rows, count)
            ids[position] = value
            found = function("mean")(data.to(kernel_device), ids.to(kernel_device), count)
            assert_close(found.cpu(), reference.reduce("mean", data, ids, count))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_every_half_value_is_widened_and_rounded_like_torch(dtype, width, kernel_device):
    values = torch.arange(2**16).to(torch.int16).view(dtype)
    pairs = torch.stack([values, values[torch.randperm(2**16)]]).to(kernel_device)
    ids = torch.arange(2**16 // width, device=kernel_device).repeat(2)
    found = function("sum")(pairs.reshape(-1, width), ids, 2**16 // width).flatten()
    assert_close(found, pairs.float().sum(0).to(dtype), rtol=0, atol=0, equal_nan=True)


@each_reduction
@pytest.mark.parametrize("shape", [(70_001, 65), (9_001, 5, 3, 33)], ids=str)
def test_large_strided_inputs_give_the_same_bits(reduction, shape, device):
    data, tangent = (1 + 0.01 * torch.randn(2, *shape, device=device)).unbind()
    ids, upstream = make_ids("skewed", shape[0], 99).to(device), torch.randn_like(data[:99])
    strided = [x.transpose(0, 1).contiguous().transpose(0, 1) for x in (data, tangent, upstream)]
    found = all_passes(reduction, strided[0], ids, 99, *strided[1:])
    assert_close(found, all_passes(reduction, data, ids, 99, tangent, upstream), rtol=0, atol=0)


@each_reduction_and_dtype
def test_the_portable_form_on_ties_zeros_and_wrapping(reduction, dtype, device):
    data, ids = make_data(reduction, (97, 6), dtype), make_ids("dropped", 97, 5)
    expected = reference.reduce(reduction, data, ids, 7)
    placed = data.to(device), ids.to(device)
    result = _portable.reduce(*placed, 7, reduction, None)
    assert_close(result.cpu(), expected)
    if dtype not in INTEGERS and reduction in ("prod", "min", "max"):
        seeds = make_data("sum", data.shape, dtype), make_data("sum", result.shape, dtype)
        point = placed[0], result, placed[1], reduction
        found = (
            _portable.reduce_jvp(seeds[0].to(device), *point),
            _portable.reduce_vjp(seeds[1].to(device), *point),
        )
        expected = reference.derivatives(reduction, data, ids, 7, *seeds)
        assert_close(found, expected, check_device=False)


@pytest.mark.parametrize("kind", ["uniform", "sorted skewed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_negative_zero_is_the_smaller_zero(kind, dtype, kernel_device):
    ids = make_ids(kind, 100, 30)
    for width in 1, 3, 37:
        is_rare = torch.rand(100, width) < 0.3
        has_rare = torch.zeros(30, width).index_add_(0, ids, is_rare.float()) > 0
        for reduction, zero in ("max", 0.0), ("min", -0.0):
            data = torch.where(is_rare, zero, -zero).to(kernel_device, dtype)
            out = function(reduction)(data, ids.to(kernel_device), 30).cpu()
            expected = torch.where(has_rare, zero, -zero)
            assert torch.equal(out[ids].signbit(), expected[ids].signbit())

"""The kernels along a dimension, at sizes that reach each walk, beside their portable forms."""

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.instruction_sets import using_isa
from torch_tfops import scatter
from torch_tfops._core import native
from torch_tfops.segment._along import _portable
from torch_tfops.segment._along._primitives import AddAlong, ExtremumAlong, RunIds, TakeAlong

pytestmark = pytest.mark.kernel

# The shapes of src and index, dim, and the number of segments.
LAYOUTS = {
    "rows": ((15_000, 19), (15_000,), 0, 900),
    "elements": ((270_000,), (270_000,), 0, 5_000),
    "few large slabs": ((2, 9_000, 30), (2, 9_000), 1, 70),
    "many slabs": ((50, 1_500, 3), (1_500,), 1, 40),
    "last": ((40, 3_000), (40, 3_000), -1, 100),
    "full": ((900, 150), (900, 150), 0, 30),
    "heads": ((3, 2, 500, 5, 4, 9), (3, 1, 500, 1, 4), 2, 20),
    "long": ((200_003, 2), (200_003, 2), 0, 3),  # in three pieces, and a rest
}
SMALL = {"rows": ((40, 19), (40,), 0, 9), "full": ((3, 30, 5), (3, 30, 5), 1, 9)}


def calls(layout, dtype, is_sorted=False, may_drop=False):
    shape, index_shape, dim, size = layout
    src = (torch.randn(shape) * 3).round().clamp(-9 * dtype.is_signed).to(dtype)
    src = src * (1 + 2j) if dtype.is_complex else src
    index = torch.randint(-may_drop, size + (may_drop and not is_sorted), index_shape)
    index = index.sort(0 if index.ndim == 1 else dim).values if is_sorted else index
    table = src.narrow(dim, 0, size)
    for is_mean in (False, True) if dtype.is_floating_point or dtype.is_complex else (False,):
        yield AddAlong, (src, index, dim, size, is_mean, may_drop, "test")
        yield TakeAlong, (table, index, dim, size, is_mean, may_drop, "test")
    if dtype.is_floating_point:
        src = src.masked_fill(src == 1, torch.nan).masked_fill(src < -3, -torch.inf)
    for largest in () if dtype.is_complex else (False, True):
        yield ExtremumAlong, (src, index, dim, size, largest, may_drop, "test")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("is_sorted", "may_drop"), [(False, False), (True, True), (False, True)])
def test_each_walk(layout, is_sorted, may_drop):
    for primitive, args in calls(layout, torch.float32, is_sorted, may_drop):
        assert_close(primitive.op(*args), primitive.portable(*args))


@pytest.mark.parametrize("layout", SMALL.values(), ids=SMALL)
@pytest.mark.parametrize(
    "dtype", [name for name in native.DTYPES if name[:4] != "uint" or name == "uint8"]
)
def test_each_dtype(layout, dtype, kernel_device):
    for primitive, args in calls(layout, getattr(torch, dtype), may_drop=True):
        there = [arg.to(kernel_device) if torch.is_tensor(arg) else arg for arg in args]
        assert_close(primitive.op(*there), primitive.portable(*args), check_device=False)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_bits_are_equal_for_any_threads_and_instruction_set(layout, set_threads):
    for primitive, (src, *args) in calls(layout, torch.float32):
        src, results = src * torch.rand_like(src), []
        for threads, isa in zip((1, 3, 8), native.ISAS * 3, strict=False):
            set_threads(threads)
            with using_isa(isa):
                results.append(primitive.op(src, *args))
        set_threads(1)
        assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_walk_refuses_a_bad_id(layout):
    for primitive, (src, index, *args) in calls(layout, torch.int32):
        for bad in -1, layout[-1]:
            index.view(-1)[-2] = bad
            with pytest.raises(IndexError, match=f"test: index has {bad} at position"):
                primitive.op(src, index, *args)


def test_a_long_sum_does_not_stall():
    src = torch.ones(2, 2**17).index_fill(1, torch.tensor(0), 2**24)
    totals = scatter.scatter_sum(src, torch.zeros(2**17).long()) - 2**24
    assert (totals >= 2**16).all()


@pytest.mark.parametrize(("runs", "length"), [(0, 5), (3, 40), (50, 9), (9_000, 90_000)])
def test_run_ids(runs, length):
    indptr = torch.randint(length + 1, (2, runs + 1)).sort().values
    positions = torch.arange(length).repeat(2, 1)
    expected = torch.searchsorted(indptr, positions, right=True) - 1
    expected = expected.masked_fill(expected == runs, -1)
    for function in RunIds.op, _portable.run_ids:
        assert_close(function(indptr, length, "test"), expected)
        assert_close(function(indptr, None, "test"), expected[:, : indptr.max()])


@pytest.mark.parametrize("primitive", [AddAlong, TakeAlong, ExtremumAlong])
def test_the_bindings_check_their_arguments(primitive):
    src, index = torch.ones(2, 3), torch.zeros(2, 3).long()
    for message, args in {
        "dim must be": (src, index, 2, 3),
        "must be int32 or int64": (src, src, 1, 3),
        r"\[3, 3\] does not fit": (src, index[:1].expand(3, 3), 1, 3),
        r"\[2, 3, 1\] does not fit": (src, index[..., None], 1, 3),
        r"\[\] does not fit": (src, index[0, 0], 0, 2),
        "dim_size must": (src, index, 1, -1),
        "is not supported": (src.bool(), index, 1, 3),
        "out of memory|dim_size must": (src, index, 1, 2**62),
    }.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            primitive.op(*args, False, False, "test")

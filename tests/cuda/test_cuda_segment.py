"""The CUDA kernels against the CPU kernels: on a GPU, or run by test_cuda_emulator.py."""

import math

import pytest
import torch

from tests.helpers.cuda.harness import (
    EMULATOR,
    assert_same,
    clean_state,  # noqa: F401
    control,
    emulator_only,
    run_cuda,
    take_failed_assertions,
)
from tests.helpers.cuda.segment_cases import (
    JVP,
    KINDS,
    REDUCE,
    REDUCTIONS,
    SPREAD,
    VJP,
    calls,
    check,
    exact_data,
    ids_with_lengths,
    method,  # noqa: F401
    mixed_ids,
    use_method,
)
from torch_tfops._core import dtypes, native

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("name", native.DTYPES)
@pytest.mark.parametrize("width", [1, 2, 3, 12, 16])
def test_every_dtype_and_pack_size(name, width):
    use_method("radix sort")
    dtype, ids = getattr(torch, name), mixed_ids()
    for reduction in REDUCTIONS[:4] if dtype.is_complex else REDUCTIONS:
        check(exact_data((len(ids), width), dtype, reduction), ids, 7, reduction)


@pytest.mark.parametrize("name", native.DTYPES)
@pytest.mark.parametrize("way", ["counting sort", "atomics"])
def test_every_dtype_by_the_other_methods(name, way):
    use_method(way)
    dtype, ids = getattr(torch, name), mixed_ids()
    for reduction in REDUCTIONS[:4] if dtype.is_complex else REDUCTIONS:
        check(exact_data((len(ids), 3), dtype, reduction), ids, 7, reduction)


# A GPU has no controls, so there only a size reaches these methods.
@pytest.mark.parametrize("name", ["int32"] if EMULATOR else native.DTYPES)
@pytest.mark.parametrize(
    ("rows", "width", "count", "launches"),
    [(2048, 3, 7, 3), (2**16, 9, 7, 11), (2**16, 1, 2**22 + 1, 15)][: 2 if EMULATOR else 3],
    ids=str,
)
def test_every_dtype_at_the_sizes_of_atomics_and_the_radix_sort(name, rows, width, count, launches):
    dtype, ids = getattr(torch, name), (count * torch.rand(rows) ** 4).long() - 1
    for reduction in ["sum"] if EMULATOR else ["mean", "prod"] + ["max"] * (not dtype.is_complex):
        if EMULATOR:
            control("launches").value = 0
        check(exact_data((rows, width), dtype, reduction), ids, count, reduction)
        assert not EMULATOR or control("launches").value == launches


@pytest.mark.parametrize("rows", [0, 1, 2, 31, 33, 63, 64, 65, 127, 128, 129, 255, 257, 513])
@pytest.mark.parametrize("count", [1, 2, 255, 256, 257])
@pytest.mark.usefixtures("method")
def test_awkward_numbers_of_rows_and_segments(rows, count):
    ids = torch.randint(-(count > 1), count, (rows,))
    for reduction, width in zip(KINDS, (1, 3, 4), strict=True):
        check(exact_data((rows, width), torch.float32, reduction), ids, count, reduction)


@pytest.mark.parametrize("width", [5, 8, 31, 32, 33, 64, 75, 132, 257, 1028])
@pytest.mark.parametrize("reduction", KINDS)
def test_awkward_widths(width, reduction):
    use_method("radix sort")
    ids = mixed_ids()
    check(exact_data((len(ids), width), torch.float32, reduction), ids, 7, reduction)


@pytest.mark.parametrize("width", [1, 36])
@pytest.mark.parametrize(
    "lengths",
    [
        [63, 1, 64, 65, 63, 128, 1, 126, 1, 129],
        [1, 4094, 1, 4096, 4097],
        [4095, 4098, 62, 2],
        [8191],
        [8192],
        [65, 0, 12300, 7],
    ],
    ids=str,
)
def test_segments_that_end_beside_a_node(lengths, width):
    use_method("radix sort")
    ids = ids_with_lengths(lengths, dropped=130 * (len(lengths) > 1))
    for reduction in KINDS:
        data = exact_data((len(ids), width), torch.float32, reduction)
        check(data, ids, len(lengths), reduction)


def test_three_levels_of_nodes():
    use_method("radix sort")
    ids = ids_with_lengths([4000, 2 * 64**3 + 4200, 5], dropped=3)
    args = (exact_data((len(ids),), torch.int32), ids, 3, "sum", None)
    assert_same(run_cuda(REDUCE, *args), REDUCE(*args))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("rows", "width", "count"), [(70, 3, 0), (70, 0, 4), (70, 3, 4), (0, 3, 0)]
)
@pytest.mark.usefixtures("method")
def test_nothing_to_reduce(rows, width, count, reduction):
    check(torch.full((rows, width), math.nan), torch.full((rows,), -2), count, reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usefixtures("method")
def test_zeros_infinities_and_nans(dtype, reduction):
    ids = torch.cat([torch.randint(-1, 60, (200,)), torch.full((150,), 60)])
    values = torch.tensor([0, -0.0, math.inf, -math.inf, math.nan, *[1, -1] * 6], dtype=dtype)
    check(values[torch.randint(len(values), (len(ids), 8))], ids, 61, reduction)


@pytest.mark.parametrize("reduction", ["min", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.usefixtures("method")
def test_negative_zero_is_the_smaller_zero(dtype, reduction):
    ids = ids_with_lengths([2] * 30 + [5] * 10 + [300])
    is_negative = torch.rand(len(ids), 4) < 0.5
    out = run_cuda(REDUCE, torch.where(is_negative, -0.0, 0.0).to(dtype), ids, 41, reduction, None)
    rule = torch.all if reduction == "max" else torch.any
    assert_same(out.signbit(), torch.stack([rule(is_negative[ids == s], 0) for s in range(41)]))
    assert not out.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_products_with_zeros_in_long_segments(dtype):
    data = exact_data((300, 4), dtype, "prod")
    data[70, 1] = data[70, 2] = data[299, 2] = data[100, 3] = data[101, 3] = 0
    check(data, torch.zeros(300, dtype=torch.int32), 1, "prod")


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64], ids=str
)
@pytest.mark.parametrize("width", [1, 8])
def test_products_that_are_out_of_range(dtype, width):
    large = 2.0 ** (math.frexp(torch.finfo(dtype).max)[1] * 3 // 4)
    ids = torch.tensor([0, 0, 1, 1, 2, 2, 2, 2, *[3] * 200])
    factors = [large, -large, 3 / large, 1 / large, large, 0, large, 0]
    others = [-large, large, 1 / large, 3 / large, 0, 0, 0, 0]
    factors += [large] * 100 + [1 / large] * 100
    others += [1 / large] * 100 + [large] * 100
    data, others = torch.tensor([factors, others], dtype=dtype)[..., None].repeat(1, 1, width)
    point = data, REDUCE(data, ids, 4, "prod", None), ids, "prod"
    assert_same(run_cuda(VJP, data.new_ones(4, width), *point), others)
    firsts = torch.tensor([0, 2, 4, 8])
    tangent = torch.zeros_like(data).index_fill_(0, firsts, 1)
    assert_same(run_cuda(JVP, tangent, *point), others[firsts])


@pytest.mark.parametrize("reduction", ["min", "max"])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.int64, 2**62 + 1), (torch.int32, 5), (torch.float32, 5), (torch.float16, -0.5)],
)
@pytest.mark.usefixtures("method")
def test_empty_value(dtype, value, reduction):
    ids = mixed_ids()
    data = exact_data((len(ids), 8), dtype)
    # A segment of only these is not empty, though it holds where a max or a min starts.
    limits = (-math.inf, math.inf) if dtype.is_floating_point else dtypes.LIMITS[dtype]
    data[ids == 3, :2] = torch.tensor(limits, dtype=dtype)
    args = (data, ids, 7, reduction, torch.tensor(value, dtype=dtype))
    assert_same(run_cuda(REDUCE, *args), REDUCE(*args))


@pytest.mark.parametrize("backwards", [False, True] if EMULATOR else [False])
def test_counts_of_segments_that_share_a_slot(backwards):
    if backwards:
        control("runs_backwards").value = 1
    ids = torch.randint(-1, 3000, (9000,))  # more than there are slots
    args = (torch.ones(3000), ids, "mean")
    assert_same(run_cuda(SPREAD, *args), SPREAD(*args))


def relaid(tensor, layout):
    """The same values, with other strides or alignment."""
    if layout == "offset":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    if layout == "transposed":
        return tensor.t().contiguous().t()
    wider = torch.cat([tensor, tensor.new_zeros(len(tensor), 1 if layout == "padded" else 8)], 1)
    return wider[:, :-1] if layout == "padded" else wider[:, :-8]


@pytest.mark.parametrize("layout", ["offset", "transposed", "padded", "padded and aligned"])
@pytest.mark.parametrize(
    ("width", "way"), [(1, "radix sort"), (8, "counting sort"), (2, "atomics")]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_layout_changes_no_bit(dtype, width, way, layout):
    use_method(way)
    ids = mixed_ids()
    other_ids = torch.stack([ids, -ids], 1).int()[:, 0]
    for reduction in KINDS[:2] if dtype.is_complex else KINDS:
        data = 1 + torch.randn(len(ids), width, dtype=dtype) / 8
        for op, args in calls(data, ids, 7, reduction):
            expected = run_cuda(op, *args)
            torch.testing.assert_close(expected, op(*args), rtol=rounding(dtype), atol=1e-2)
            for index, arg in enumerate(args):
                if isinstance(arg, torch.Tensor):
                    other = other_ids if arg is ids else relaid(arg, layout)
                    assert_same(run_cuda(op, *args[:index], other, *args[index + 1 :]), expected)


def rounding(dtype):
    return 2**-7 if dtype == torch.bfloat16 else 1e-4


@pytest.mark.parametrize(
    ("width", "way"), [(1, "radix sort"), (20, "radix sort"), (4, "counting sort"), (1, "atomics")]
)
def test_results_repeat_in_any_order_of_threads(width, way):
    use_method(way)
    ids = ids_with_lengths([5, 8200, 300, 0, 40], dropped=9)
    for reduction in KINDS:
        for op, args in calls(1 + torch.randn(len(ids), width) / 64, ids, 5, reduction):
            first = run_cuda(op, *args)
            if EMULATOR:
                control("runs_backwards").value ^= 1
            assert_same(run_cuda(op, *args), first)


def test_long_sums_do_not_stall():
    data = torch.ones(20_000, 32)
    data[0] = 2**24
    total = run_cuda(REDUCE, data, torch.zeros(20_000, dtype=torch.int64), 1, "sum", None)
    # Only the ones in the first row's own node can be lost.
    assert (total >= 2**24 + 20_000 - 64).all()


def test_spread_of_a_table_larger_than_the_cache():
    ids = torch.randint(-1, 50, (333,))
    check(exact_data((333, 68), torch.float32), ids, 50, "mean")


@emulator_only
@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("reduction", KINDS)
def test_64_bit_indices(width, reduction):
    use_method("radix sort")
    control("largest_32_bit_index").value = 0
    ids = mixed_ids()
    check(exact_data((len(ids), width), torch.float32, reduction), ids, 7, reduction)


@emulator_only
@pytest.mark.parametrize("bad", ["num_segments", 2**32, 2**63 - 1])
@pytest.mark.parametrize(("width", "count"), [(0, 7), (1, 7), (20, 7), (3, 0)])
@pytest.mark.parametrize("reduction", ["sum", *KINDS])
@pytest.mark.usefixtures("method")
def test_a_bad_id_asserts_and_touches_nothing(bad, width, count, reduction):
    ids = torch.randint(-1, count, (150,))
    ids[-1] = -1
    for op, args in list(
        calls(exact_data((150, width), torch.float32, "prod"), ids, count, reduction)
    ):
        ids[-1] = -1
        expected = op(*args)
        ids[-1] = count if bad == "num_segments" else bad
        assert_same(run_cuda(op, *args), expected)
        assert take_failed_assertions() > 0


@emulator_only
@pytest.mark.parametrize("reduction", KINDS)
@pytest.mark.usefixtures("method")
def test_every_launch_is_checked(reduction):
    ids, countdown = mixed_ids(), control("calls_until_error")
    for op, args in calls(torch.ones(len(ids), 4), ids, 7, reduction):
        countdown.value = -1
        run_cuda(op, *args)
        launches = -1 - countdown.value
        assert launches > 1
        for launch in range(launches):
            countdown.value = launch
            with pytest.raises(RuntimeError, match=f"unsorted_segment_{reduction}: CUDA error"):
                run_cuda(op, *args)
